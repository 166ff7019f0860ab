"""`mrc.check_policy`."""

from mrc.analysis.policy_checks import PolicyCheckResult, run_checks
from mrc.api.commands import command
from mrc.options.commands import CheckPolicyOptions


@command(CheckPolicyOptions)
def check_policy(options: CheckPolicyOptions) -> PolicyCheckResult:
    """Check a policy against what must hold for all of them. The result's `passed` says whether every check held."""
    return run_checks(options.policy)
