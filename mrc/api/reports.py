"""What the commands that write a report share."""

from mrc.files import atomic_output, check_output
from mrc.ingest import input_paths
from mrc.options.commands import TraceCommand
from mrc.policies.spec import parse_policies

_NAMING_FILES = ("system", "current", "model", "catalog")


def check_report(options: TraceCommand) -> None:
    """Refuse, before any long work, a report that cannot be written or would replace an input."""
    if options.html is not None:
        settings = [options.given[name] for name in _NAMING_FILES if name in options.given]
        policies = parse_policies(options.given.get("policy") or "lru")
        policy_files = [file for policy in policies for file in policy.user_files]
        check_output(options.html, [*input_paths(options.trace), *settings, *policy_files])


def write_report(path: str, html: bytes) -> None:
    with atomic_output(path) as scratch:
        scratch.write_bytes(html)
