"""Run a command in the project's own environment, which is made in .venv on first use.

Usage: python3 scripts/run.py mrc analyze traces/sample.parquet
       python3 scripts/run.py pytest
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PIP = "pip", "--disable-pip-version-check"


def fails(*command):
    return subprocess.call([PYTHON, "-m", *command], stdout=sys.stderr) != 0


def installs_with_uv(project):
    """uv takes a quarter of pip's time, but ignores pip's settings. So it leaves a chosen index to pip."""
    settings = subprocess.run([PYTHON, "-m", *PIP, "config", "list"], capture_output=True, text=True).stdout
    if ".index-url=" in settings or ".no-index=" in settings or fails(*PIP, "install", "--quiet", "uv"):
        return False
    return not fails("uv", "pip", "install", "--python", PYTHON, *project)


def install(extra):
    """Install the project, unless this version of pyproject.toml is installed already."""
    wanted = hashlib.sha256(str(ROOT).encode() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = ENVIRONMENT / f"installed{extra}"
    # The interpreter is a link, which breaks when the checkout moves to another machine.
    has_python = PYTHON.exists()
    stamps = stamp, ENVIRONMENT / "installed[dev]"
    if has_python and any(done.exists() and done.read_text() == wanted for done in stamps):
        return
    print(f"Installing mrc in {ENVIRONMENT}. This takes up to a minute, once.", file=sys.stderr)
    if not has_python or not any(ENVIRONMENT.glob("installed*")):
        try:
            venv.create(ENVIRONMENT, clear=not has_python, with_pip=True, symlinks=os.name != "nt")
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"Cannot make {ENVIRONMENT}: {error}\nOn Debian and Ubuntu, this needs the python3-venv package.")
    project = ["--quiet", "--editable", f"{ROOT}{extra}"]
    # Byte-compiling every file would take half of pip's time, and Python does it on import for the few that are used.
    if not installs_with_uv(project) and fails(*PIP, "install", "--no-compile", *project):
        sys.exit("The installation failed; pip's messages are above.")
    stamp.write_text(wanted)


def main(arguments):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("mrc needs Python 3.11 or later.")
    if not arguments:
        sys.exit(__doc__)
    install("[record]" if arguments[:2] == ["mrc", "record"] else "" if arguments[0] == "mrc" else "[dev]")
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        # Every process would compile its imports again. The bytecode goes to .venv, so the sources still stay clean.
        os.environ.setdefault("PYTHONPYCACHEPREFIX", str(ENVIRONMENT / "bytecode"))
    command = [str(PYTHON), "-m", *arguments]
    if arguments[0] == "lint-imports":
        # It is a script, with no module of that name.
        command = [str(PYTHON.with_name(arguments[0])), *arguments[1:]]
    # Where it can, the command takes this process's place, so that signals reach it alone.
    return subprocess.call(command) if os.name == "nt" else os.execv(command[0], command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
