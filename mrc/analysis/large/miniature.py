"""Sampled rows, held in memory as a small trace that any policy can replay (Waldspurger et al., 2017)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mrc import memory
from mrc.analysis.large.chains import block_tokens
from mrc.analysis.large.method import Job
from mrc.curves.sampling import LEFT_OUT, Sample, Share
from mrc.errors import MrcError
from mrc.ingest.footprint import in_memory_bytes
from mrc.jit.arrays import Array
from mrc.policies.workload import ObjectWorkload, PrefixWorkload, Workload
from mrc.pricing.step_time import StepTime
from mrc.replay.runner import Cell, Runner
from mrc.replay.single import Outcome
from mrc.trace import PrefixTrace
from mrc.trace.accesses import group_into_steps
from mrc.trace.blocks import cut_into_blocks


class Miniature:
    def __init__(self, job: Job, sample: Sample) -> None:
        self._job, self._rate, self._row_count = job, sample.rate, 0
        self._require_room(in_memory_bytes(job.timeline.pieces) * sample.rate)
        self._tables: list[pa.Table] = []
        self._facts: list[tuple[Array, Array, Array]] = []

    def __len__(self) -> int:
        return self._row_count

    def add(self, table: pa.Table, parts: Array, steps: Array, time_us: Array) -> None:
        """Keep the sampled rows. For each row, the arrays have its part, its step's number and its time."""
        rows = np.flatnonzero(parts != LEFT_OUT)
        self._tables.append(table.take(rows))
        self._facts.append((parts[rows], steps[rows], time_us[rows]))
        self._row_count += len(rows)
        # A few hot keys can make a sample several times as long as its rate says.
        pieces = self._job.timeline.pieces
        self._require_room(in_memory_bytes(pieces) * len(self) / pieces.row_count)

    def runner(self, share: Share) -> Runner | None:
        """None if that share has nothing to score."""
        job, timeline = self._job, self._job.timeline
        parts, steps, time_us = map(np.concatenate, zip(*self._facts, strict=True))
        table = pa.concat_tables(self._tables, promote_options="default")
        if share.part is not None:
            in_share = share.holds(parts)
            table, steps, time_us = table.filter(in_share), steps[in_share], time_us[in_share]
        if not len(steps) or steps[-1] < timeline.first_scored:
            return None
        trace = timeline.stand_in.trace
        workload: Workload
        if isinstance(trace, PrefixTrace):
            trace, timing = replace(trace, table=table), StepTime.modelled(job.hardware.node)
            blocks = cut_into_blocks(trace, block_tokens(timeline), partial_block=timeline.rules.partial_block)
            workload = PrefixWorkload(trace, blocks, cost_per_depth=timing.cost_per_depth * blocks.block_tokens)
        else:
            if "step" in table.column_names:
                # Two steps with one number must not merge where the steps between them are left out.
                table = table.drop_columns("step").append_column("step", [steps])
            workload = ObjectWorkload(*group_into_steps(replace(trace, table=table)))
            steps, time_us = workload.steps.per_step(steps), workload.steps.per_step(time_us)
        first_scored = int(np.searchsorted(steps, timeline.first_scored))
        workload = replace(workload, time_us=time_us if timeline.is_timed else None, first_scored=first_scored)
        return Runner(workload, timeline.rules.ttl_us, job.options.seed, debug=job.options.debug)

    def outcomes(self, runner: Runner, cells: list[Cell]) -> Iterator[Outcome]:
        try:
            for outcome in runner.run_all(cells, self._job.options.threads):
                yield outcome.under(self._job.options.hit_rule)
        except memory.TooLargeError as error:
            # The runner takes the sample for the whole trace, and so would advise too high a rate.
            self._require_room(error.needed_bytes)
            raise

    def _require_room(self, needed_bytes: float) -> None:
        what = f"A sample of {100 * self._rate:g}% of {self._job.timeline.pieces.origin}"
        if not memory.fits(needed_bytes):
            memory.require(needed_bytes, what, f"Give {memory.sample_that_fits(needed_bytes / self._rate)}.")


def empty_sample(job: Job, sample: Sample) -> MrcError:
    return MrcError(
        f"a sample of {100 * sample.rate:g}% of {job.timeline.pieces.origin} has nothing to score. Raise --sample."
    )
