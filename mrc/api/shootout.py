"""`mrc.shootout`."""

import shlex

from mrc.api.commands import command
from mrc.batch.result import ShootoutResult
from mrc.batch.run import REPORT, run_shootout
from mrc.batch.storage import StoragePath, without_secrets
from mrc.options.commands import ShootoutOptions


@command(ShootoutOptions)
def shootout(options: ShootoutOptions) -> ShootoutResult:
    """Compare policies over many traces, sizes, systems and seeds.

    A cell that fails raises nothing: it is listed in `failures`, and `passed` is false.
    """
    result = run_shootout(options)

    from mrc.report.html import render
    from mrc.report.shootout_html import report
    from mrc.report.shootout_print import for_print

    # Where the cells ran changes nothing in the report.
    arguments = options.changed(scheduler=None, threads=None, figures=None).to_arguments()
    made_by = shlex.join(["mrc", "shootout", *map(without_secrets, arguments)])
    (StoragePath.at(options.out) / REPORT).write(render(report(result), made_by))
    if options.figures is not None:
        for name, content in for_print(result):
            (StoragePath.at(options.figures) / name).write(content)
    return result
