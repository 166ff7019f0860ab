import re

import pytest

import mrc
from mrc.memory import LIMIT_VARIABLE, available_bytes
from mrc.policies.setup import Setup
from mrc.policies.spec import PolicySpec
from mrc.replay.footprint import threads_that_fit
from mrc.replay.scoring import Rules
from tests.analysis.large.files import saved
from tests.traffic import unshared

GIB = 2**30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


def test_the_tightest_of_the_machine_and_all_enclosing_cgroups_counts(tmp_path, monkeypatch):
    monkeypatch.delenv(LIMIT_VARIABLE, raising=False)
    write(tmp_path, {"proc/meminfo": f"MemTotal: {2**25} kB\nMemAvailable: {2**24} kB\n"})
    assert available_bytes(tmp_path) == 16 * GIB
    write(tmp_path, {"proc/self/cgroup": "4:memory:/unseen\n3:cpu:/\n0::/job/step\n"})
    write(tmp_path / "sys/fs/cgroup/job/step", {"memory.max": "max", "memory.current": GIB, "memory.stat": ""})
    page_cache = f"anon 5\nactive_file {GIB}\ninactive_file {GIB}\n"
    write(tmp_path / "sys/fs/cgroup/job", {"memory.max": 8 * GIB, "memory.current": 5 * GIB, "memory.stat": page_cache})
    assert available_bytes(tmp_path) == 5 * GIB
    old_style = {"memory.limit_in_bytes": 4 * GIB, "memory.usage_in_bytes": 3 * GIB}
    write(tmp_path / "sys/fs/cgroup/memory", old_style | {"memory.stat": f"total_inactive_file {GIB}\n"})
    assert available_bytes(tmp_path) == 2 * GIB


def test_a_trace_too_large_to_load_is_refused_with_options_that_fit(tmp_path, monkeypatch, run):
    file = saved(mrc.trace.from_table(unshared(range(4000), 64), "requests"), tmp_path)
    monkeypatch.setenv(LIMIT_VARIABLE, "1MiB")
    refusal = run("analyze", file, status=2).stderr
    assert "1 MiB is available" in refusal
    for option in ("--policy lru", re.search(r"--sample \S+%", refusal)[0]):
        assert option in refusal
        run("analyze", file, *option.split())
    assert "Leave out --no-stream" in run("analyze", file, "--policy", "lru", "--no-stream", status=2).stderr
    assert "Keep the first 800 rows" in run("simulate", file, status=2).stderr
    monkeypatch.setenv(LIMIT_VARIABLE, "100KiB")
    assert re.search("chains of.*--sample", run("analyze", file, "--policy", "lru", status=2).stderr)
    run("analyze", file, "--policy", "lru", "--sample", "1%")


def test_a_replay_of_too_many_blocks_is_refused_before_any_is_kept(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1GiB")
    trace = unshared(range(100), 10**9)
    for study in (mrc.analyze, mrc.simulate):
        with pytest.raises(mrc.MrcError, match=r"1,562,500,000 distinct blocks.*--block-size 8192"):
            study(trace, policy="fifo")


def test_a_fleet_takes_memory_for_each_node_and_tier(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "64MiB")
    trace, fleet = unshared(range(100), 64_000), {"nodes": 100, "tier": "dram=1TiB", "tipping": False}
    with pytest.raises(mrc.MrcError, match=r"through 200 caches.*fewer --nodes"):
        mrc.simulate(trace, policy="fifo", **fleet)
    # LRU keeps runs of blocks, so it needs room only for each chain.
    assert mrc.simulate(trace, **fleet).total == 100 * 64_000
    with pytest.raises(mrc.MrcError, match="so many nodes and tiers"):
        mrc.simulate(unshared(range(50_000), 64), **fleet)


def test_fewer_sizes_are_replayed_at_once_where_memory_is_short(monkeypatch):
    workload, _ = Rules().prepare(mrc.trace.from_table(unshared(range(100), 64_000), "requests"))
    _ = workload.facts
    # Two links, presence and pins make 11 bytes a block.
    for limit, threads in (("100MB", 8), ("3.5MB", 3), ("1.2MB", 1)):
        monkeypatch.setenv(LIMIT_VARIABLE, limit)
        assert threads_that_fit([(PolicySpec.parse("lru"), Setup(workload, 10))], 8, has_ttl=False) == threads


def test_a_sample_too_large_to_replay_is_refused_with_a_rate_of_the_whole_trace(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1GiB")
    with pytest.raises(mrc.MrcError, match=r"A sample of 20% .* Give --sample 0.5%"):
        mrc.analyze(unshared(range(1000), 10**8), policy="fifo", sample="20%")
