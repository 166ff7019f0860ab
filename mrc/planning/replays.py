"""The replays of one plan: run once each, on this machine's cores or on a Dask cluster."""

import math
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from mrc.dask_client import connect
from mrc.digests import code_version
from mrc.errors import MrcError
from mrc.jit.slices import StoppablePool
from mrc.options.serving import FleetOptions
from mrc.planning.targets import Latencies, Service
from mrc.planning.trials import Replayer, Trial
from mrc.replay.runner import usable_cores
from mrc.trace import PrefixTrace


class Job(NamedTuple):
    """The arguments of `Replayer.run`. Without a margin, the replay runs to its end."""

    trial: Trial
    limits: Latencies = {}  # noqa: RUF012
    margin: float | None = None


class Replays:
    def __init__(self, replayer: Replayer, threads: int | None, scheduler: Any, on_replay: Callable[[], None]) -> None:
        self.replayer, self.on_replay, self.count = replayer, on_replay, 0
        self.done: dict[Trial, Service] = {}
        self._workers = _Threads(replayer, threads) if scheduler is None else _Cluster(replayer, scheduler)

    def known(self, job: Job) -> Service | None:
        """A replay that was ended early answers only a job that would have ended it as soon."""
        found = self.done.get(job.trial)
        if found and found.duration_s is None:
            return found if found.miss_factor(job.limits) > (math.inf if job.margin is None else job.margin) else None
        return found

    def run(self, jobs: Sequence[Job]) -> list[Service]:
        """Jobs of one trial share a replay, to the widest of their margins."""
        by_margin = sorted(jobs, key=lambda job: math.inf if job.margin is None else job.margin)
        missing = list({job.trial: job for job in by_margin if not self.known(job)}.values())
        for job, service in zip(missing, self._workers.map(missing), strict=True):
            self.done[job.trial] = service
            self.count += 1
            self.on_replay()
        return [self.done[job.trial] for job in jobs]

    def close(self) -> None:
        self._workers.close()


class _Threads:
    def __init__(self, replayer: Replayer, threads: int | None) -> None:
        self._replayer, self._pool = replayer, StoppablePool(threads or usable_cores())

    def map(self, jobs: list[Job]) -> Iterable[Service]:
        return self._pool.map(lambda job: self._replayer.run(*job), jobs)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class _Cluster:
    def __init__(self, replayer: Replayer, scheduler: Any) -> None:
        self._client, self._is_borrowed = connect(scheduler)
        self._run = partial(_run_on_worker, secrets.token_hex(8), code_version())
        self._inputs = _Inputs(replayer.setup.options, replayer.bounds.workload.trace)
        self._on_workers = None

    def map(self, jobs: list[Job]) -> Iterable[Service]:
        # As a task, and not scattered, the trace outlives the workers that hold it.
        self._on_workers = self._on_workers or self._client.submit(self._inputs.itself, pure=False)
        # Dask would walk through a job's fields if it were an argument.
        futures = [self._client.submit(partial(self._run, job), self._on_workers, pure=False) for job in jobs]
        for future in futures:
            try:
                yield future.result()
            except MrcError:
                raise
            except Exception as error:
                raise MrcError(f"a replay failed on the Dask cluster: {error!r}.") from error

    def close(self) -> None:
        self._on_workers = None
        if not self._is_borrowed:
            self._client.close()


class _Inputs:
    def __init__(self, options: FleetOptions, trace: PrefixTrace) -> None:
        self.options, self.trace = options, trace

    def itself(self) -> "_Inputs":
        return self


@lru_cache(maxsize=2)
def _replayers_of(_plan_id: str) -> list[Replayer]:
    return []


def _run_on_worker(plan_id: str, version: str, job: Job, inputs: _Inputs) -> Service:
    if version != code_version():
        raise MrcError(f"a worker runs mrc {code_version()}, and this plan {version}.")
    if not (made := _replayers_of(plan_id)):
        made.append(Replayer.of(inputs.options, inputs.trace))
    return made[0].run(*job)
