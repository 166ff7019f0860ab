"""The `mrc` process. What is set here suits a short-lived program, and so is kept from library users."""

import atexit
import gc
import os
import signal
import sys

_ALLOCATIONS_PER_COLLECTION = 200_000
_READING_COMMANDS = {"analyze", "simulate", "plan", "diagnose", "compare", "bill", "convert", "synth"}


def main() -> None:
    # mrc does no large linear algebra, and idle BLAS threads spin while NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make many objects and no garbage, and none needs collecting at exit.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    words = {word.partition("=")[0] for word in sys.argv[1:]}
    if words & _READING_COMMANDS and not words & {"--html", "--help", "-h"}:
        _keep_arrow_from_pandas()

    # Unwind as for Ctrl-C, so that scratch files are removed.
    for name in ("SIGTERM", "SIGHUP"):
        if (number := vars(signal).get(name)) and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _terminate)

    from mrc.cli import main as command

    command(prog_name="mrc")


def _terminate(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


class _NoPandas:
    @staticmethod
    def find_spec(name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _keep_arrow_from_pandas() -> None:
    """Arrow imports pandas to ask if a value is from there, and remembers if it could not. Only figures need pandas."""
    sys.meta_path.insert(0, _NoPandas)
    try:
        import pyarrow

        pyarrow.array([0])
    finally:
        sys.meta_path.remove(_NoPandas)


if __name__ == "__main__":
    main()
