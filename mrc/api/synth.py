"""`mrc.synth`."""

from mrc.api.commands import command
from mrc.generators.synthesis import Written, synthesize
from mrc.options.commands import SynthOptions
from mrc.trace import Trace


@command(SynthOptions)
def synth(options: SynthOptions) -> Trace | Written:
    """Generate the trace of a recipe, or of one that is fitted to `like`.

    Without `output` it returns the trace. With one it streams the trace to Parquet, or writes the recipe if the name
    ends in .toml.
    """
    return synthesize(options)
