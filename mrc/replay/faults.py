"""Turn a failure inside a user's policy into a message that names their line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from numba.core.errors import NumbaError

from mrc.errors import MrcError
from mrc.policies.lint import find_fault
from mrc.policies.sources import at_line, blame, fault, source_of
from mrc.policies.spec import PolicySpec
from mrc.replay.store import BrokenPolicyError

_WRAPPING = re.compile(
    r"Failed in nopython|Resolution failure|candidate implementation|did not match|Overload (in|of) function|"
    r"With argument|Rejected as|found for signature|^>>>|^During:|^raised from|^None$"
)


@contextmanager
def explained(policy: PolicySpec) -> Iterator[None]:
    try:
        yield
    except BrokenPolicyError as error:
        raise MrcError(f"the policy {policy.text!r} broke the rules: {error}.") from error
    except Exception as error:
        if isinstance(error, MrcError) or not (files := policy.user_files):
            raise
        # Numba's own report runs to pages, so it is not chained.
        if found := find_fault(policy.user_functions, str(error)):
            raise fault(_at_line(*found)) from None
        if isinstance(error, NumbaError) or "numba" in type(error).__module__:
            raise fault(_compile_error(str(error), files)) from None
        raise fault(blame(error, files, ". Run it with --debug (in Python, debug=True) to find the line.")) from error


def _compile_error(report: str, files: list[str]) -> str:
    """Numba reports a fault once for each caller. The innermost cause and the user's line come first."""
    report = re.sub(r"\x1b\[[\d;]*m", "", report)
    lines = [line.strip() for line in report.splitlines()]
    cause = next((line for line in lines if line and not _WRAPPING.search(line)), "see --debug")
    if cause.startswith("No match"):
        cause = "no such operation in compiled code: " + [line for line in lines if line.startswith(">>>")][-1][4:]
    if "NRT required" in cause:
        cause = "a hook cannot make lists or arrays. Make them in `create`"
    elif unmarked := re.search(r"Untyped global name '(\w+)'.*<class '(\w+)'>", cause):
        advice = "Put @helper above it" if unmarked[2] == "function" else "Use a number, a tuple or an array"
        cause = f"compiled code cannot use the {unmarked[2]} {unmarked[1]!r}. {advice}"
    elif re.search(r"\bnone\b", cause):
        cause += ". Does every path through evict, admit, surplus and prefetch return a value?"
    cause = re.sub(r"(of type \w+)\(.*", r"\1", cause)[:300]
    cause = cause.partition(". Raised from")[0]
    for match in re.finditer(r'(?:File "|Raised from )(.+?)(?:", line | \()(\d+)', report):
        for file in files:
            if Path(match[1]).name == Path(file).name and Path(match[1]).resolve() == Path(file).resolve():
                return _at_line(file, int(match[2]), cause)
    return f"{source_of(files[0]).name}: does not compile: {cause}"


def _at_line(file: str, line: int, cause: str) -> str:
    return at_line(file, line, f"does not compile: {cause}")
