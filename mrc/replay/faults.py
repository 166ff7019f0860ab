"""Turn a failure inside a user's policy into a message that names their line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from numba.core.errors import NumbaError

from mrc.errors import MrcError
from mrc.policies.lint import find_fault
from mrc.policies.registry import blame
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
        if not policy.user_files or isinstance(error, MrcError):
            raise
        for file in policy.user_files:
            if fault := find_fault(file, str(error)):
                raise MrcError(_at_line(file, *fault)) from error
        if isinstance(error, NumbaError) or "numba" in type(error).__module__:
            raise MrcError(_compile_error(str(error), policy.user_files)) from error
        raise MrcError(f"{blame(error, policy.user_files[0])}. Run it with --debug to find the line.") from error


def _compile_error(report: str, files: list[str]) -> str:
    """Numba reports a fault once for each caller. The innermost cause and the user's line come first."""
    report = re.sub(r"\x1b\[[\d;]*m", "", report)
    lines = [line.strip() for line in report.splitlines()]
    cause = next((line for line in lines if line and not _WRAPPING.search(line)), "see --debug")
    if cause.startswith("No match"):
        cause = "no such operation in compiled code: " + [line for line in lines if line.startswith(">>>")][-1][4:]
    if "NRT required" in cause:
        cause = "a hook cannot make lists or arrays. Make them in `create`"
    elif re.search(r"\bnone\b", cause):
        cause += ". Does every path through evict, admit, surplus and prefetch return a value?"
    cause = re.sub(r"(of type \w+)\(.*", r"\1", cause)[:300]
    for match in re.finditer(r'File "(.+?)", line (\d+)', report):
        for file in files:
            if Path(match[1]).name == Path(file).name and Path(match[1]).resolve() == Path(file).resolve():
                return _at_line(file, int(match[2]), cause)
    return f"{files[0]}: does not compile: {cause}"


def _at_line(file: str, line: int, cause: str) -> str:
    code = Path(file).read_bytes().splitlines()[line - 1].decode(errors="replace").strip()
    return f"{file}, line {line}: does not compile: {cause}\n    {code}"
