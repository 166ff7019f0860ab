"""The plug-in, without vLLM."""

import abc
import gc
import logging
import random
import shutil
import subprocess
import sys
import types
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest

from mrc.plugins import vllm_hazard
from mrc.plugins.vllm_hazard import Hazard
from mrc.policies.inference.hazard import history
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Cell, Runner
from mrc.replay.scoring import Rules
from tests.plugins.manager import Chunk, Context, Manager, request
from tests.policies.scenes import agents_and_chat


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(vllm_hazard, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    return clock


@pytest.fixture
def short_memory(monkeypatch):
    for module in (vllm_hazard, history):
        monkeypatch.setattr(module, "history_limits", lambda capacity_blocks: (120, 6 * capacity_blocks))


@pytest.fixture
def unguarded(monkeypatch):
    """The model chooses, however badly it does."""
    monkeypatch.setattr(vllm_hazard._Guard, "compare", lambda *arguments: None)


def replay(workload, capacity_blocks, clock, hints=()):
    manager, blocks, hits = Manager(Hazard(capacity_blocks)), workload.steps, []
    for row, logged in enumerate(workload.trace.table.drop_columns("path").to_pylist()):
        spans = range(blocks.span_offsets[row], blocks.span_offsets[row + 1])
        numbers = [workload.span_first_keys[span] + at for span in spans for at in range(blocks.span_blocks[span])]
        facts = logged | {"stops_for_tool": logged["stop_reason"] and logged["stop_reason"] == "tool_use"}
        keys, context = request(row, numbers[:capacity_blocks], blocks.block_tokens)
        context.kv_transfer_params = {"mrc": {name: facts[name] for name in hints}}
        context.num_prompt_tokens = logged["input_tokens"]
        context.num_tokens = logged["input_tokens"] + logged["output_tokens"]
        clock.now_s = workload.time_us[row] / 1e6
        hits.append(manager.serve(keys, context, blocks.lookup_blocks[row]))
    return blocks.hit_tokens(np.array(hits)).tolist()


@pytest.mark.parametrize(
    ("policy", "hints", "forgets"),
    [
        ("vllm-hazard", [], False),
        ("vllm-hazard", [], True),
        ("vllm-hazard:hints=true", ["after_tool_result"], False),
        ("hazard", ["after_tool_result", "stops_for_tool"], False),
    ],
)
def test_mrc_predicts_the_hits_of_every_request(clock, request, caplog, policy, hints, forgets):
    if forgets:
        request.getfixturevalue("short_memory")
    workload, _ = Rules().prepare(agents_and_chat())
    predicted, lru = (Runner(workload, None, 0).run(Cell(PolicySpec.parse(name), 300)).hits for name in (policy, "lru"))
    assert replay(workload, 300, clock, hints) == predicted.tolist()
    assert (predicted != lru).sum() > 20
    assert not caplog.records


class Checked(Manager):
    """Holds every eviction to the contract."""

    refusals = 0

    def evict(self, count, protected):
        idle = {key for key, chunk in self.chunks.items() if chunk.ref_cnt == 0 and key not in protected}
        before, given = list(chain(*self.policy._orders)), set(protected)
        evicted = self.policy.evict(max(count, 0), protected)
        assert protected == given
        if len(idle) < count:
            assert evicted is None and list(chain(*self.policy._orders)) == before
            self.refusals += 1
            return False
        keys = {key for key, _ in evicted}
        assert len(evicted) == len(keys) == max(count, 0) and keys <= idle
        if any(chunk.retained for _, chunk in evicted):
            assert all(self.chunks[key].retained for key in idle - keys)
        assert all(self.chunks.pop(key) is chunk for key, chunk in evicted)
        assert all(self.policy.get(key) is self.chunks.get(key) for key in before)
        self.evicted += keys
        return True


def churn(manager, clock, seed, events):
    """Overlapping requests that fork, with transfers in flight, failed stores, leases, odd hints and resets."""
    rng, paths, running = random.Random(seed), [[]], []
    for event in range(events):
        clock.now_s += rng.choice([0, 0, 0.01, 1, 30, 4e4 * (rng.random() < 0.02)])
        action, chunks = rng.random(), list(manager.chunks.items())
        if action < 0.3 and len(running) < 5:
            base = rng.choice(paths[-12:])
            path = base[: rng.choice([len(base), rng.randint(0, len(base))])][:18]
            paths.append(path := path + [f"{event}.{depth}" for depth in range(rng.choice([0, 1, 2, 6]))])
            hints = rng.choice([None, 7, {"mrc": "yes"}, {"mrc": {"after_tool_result": rng.choice([True, "x", []])}}])
            prompt_tokens = rng.choice([None, 256 * rng.randint(0, len(path)), 256 * len(path)])
            keys, context = request(event, path, num_prompt_tokens=prompt_tokens, kv_transfer_params=hints)
            running.append((keys, context, rng.randint(0, len(keys)) * (rng.random() < 0.3)))
        elif action < 0.55 and running:
            keys, context, on_gpu = rng.choice(running)
            manager.offer(keys[on_gpu : rng.choice([None, rng.randint(0, len(keys))])], context)
        elif action < 0.75 and running:
            keys, context, on_gpu = running.pop(rng.randrange(len(running)))
            groups = rng.choice([[keys[on_gpu:]], [keys[on_gpu::2], keys[on_gpu + 1 :: 2]]])
            manager.policy.on_request_finished(groups, set(), set(), context)
        elif action < 0.93:
            for key, chunk in chunks:
                if chunk.ref_cnt < 0 and rng.random() < 0.03:
                    manager.policy.remove(key)
                    del manager.chunks[key]
                    continue
                chunk.ref_cnt = int(rng.random() < 0.05)
                if chunk.retained != (retained := rng.random() < 0.05):
                    chunk.retained = retained
                    manager.policy.on_retention_changed(key, retained)
        elif action < 0.999:
            manager.evict(rng.randint(0, 12), {key for key, _ in chunks if rng.random() < 0.3})
        else:
            manager.policy.clear()
            assert not any(map(manager.policy.get, manager.chunks))
            manager.chunks.clear()


@pytest.mark.parametrize("seed", range(8))
def test_evict_keeps_its_contract(clock, caplog, request, seed):
    for name in ["short_memory"] * (seed % 2) + ["unguarded"] * (seed % 3 > 0):
        request.getfixturevalue(name)
    manager = Checked(Hazard([3, 12, 25, 60][seed // 2]))
    churn(manager, clock, seed, 1500)
    assert len(manager.evicted) > 50 and manager.refusals
    assert not caplog.records


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (vllm_hazard, "_promises"),
        (vllm_hazard, "_prompt_keys"),
        (vllm_hazard, "_final_features"),
        (vllm_hazard._Chances, "fit_if_due"),
        (vllm_hazard._Ranking, "next_victims"),
        (vllm_hazard._Guard, "lose"),
    ],
)
def test_a_fault_in_the_model_is_logged_once_and_breaks_nothing(clock, unguarded, caplog, monkeypatch, owner, name):
    sound, calls = getattr(owner, name), iter(range(10**9))

    def faulty(*arguments):
        return 1 / 0 if next(calls) == 20 else sound(*arguments)

    monkeypatch.setattr(owner, name, faulty)
    churn(Checked(Hazard(25)), clock, 1, 800)
    (record,) = caplog.records
    assert record.levelno == logging.ERROR and record.name.startswith("vllm.") and "LRU order" in record.message
    assert record.exc_info[0] is ZeroDivisionError


@pytest.mark.parametrize("choice", [[b"0"], [b"never stored"], [b"1", b"1"], [b"1", b"2", b"3"], 5])
def test_a_model_that_chooses_wrongly_gives_way_to_lru_until_a_reset(clock, caplog, monkeypatch, choice):
    manager = Checked(Hazard(6))
    for name, numbers in enumerate([[0], [1, 2], [3, 4, 5]]):
        manager.serve(*request(name, numbers))
    manager.chunks[b"0"].ref_cnt = 1
    with monkeypatch.context() as patch:
        patch.setattr(vllm_hazard._Model, "next_victims", lambda *arguments: choice)
        manager.evict(2, set())
    assert set(manager.evicted) == {b"1", b"2"} and len(caplog.records) == 1
    manager.chunks[b"0"].ref_cnt = 0
    for name, numbers in enumerate([[6, 7], [3, 4], [0]]):
        manager.serve(*request(name, numbers))
    assert [key for key, _ in manager.policy.evict(6, set())] == [b"5", b"7", b"6", b"4", b"3", b"0"]
    manager.policy.clear()
    assert manager.policy._model


def test_a_running_request_keeps_even_the_blocks_that_it_found_on_the_gpu(clock, unguarded):
    manager = Checked(Hazard(6))
    manager.serve(*request("first", [0, 1]))
    keys, context = request("second", [0, 1, 2])
    manager.offer(keys[2:], context)[0].ref_cnt = 0
    for other in range(10, 20):
        clock.now_s += 60
        manager.serve(*request(other, [other]))
    assert all(map(manager.policy.get, keys)) and len(manager.evicted) == 7


def test_keys_that_are_never_stored_count_as_no_loss_to_lru(clock):
    """Such are most keys of a sliding window, and those of a prompt that is cut off or capped."""
    manager = Manager(Hazard(100))
    for name in range(5):
        keys, context = request(name, range(50))
        for chunk in manager.offer(keys[:2], context):
            chunk.ref_cnt = 0
        manager.policy.on_request_finished([keys[:2]], set(), set(), context)
        assert not manager.policy._model.guard.follows_lru


def test_chunks_that_are_stored_after_a_twin_request_has_ended_still_go(clock, unguarded):
    manager = Checked(Hazard(10))
    (keys, slow), (_, quick) = (request(name, range(6)) for name in ("slow", "quick"))
    manager.offer(keys[:1], slow)[0].ref_cnt = 0
    manager.serve(keys[:1], quick)
    manager.evict(1, set())
    manager.serve(keys, slow)
    for other in range(10, 30):
        clock.now_s += 1
        manager.serve(*request(other, [other]))
    assert not any(map(manager.policy.get, keys))


def test_a_fit_after_an_idle_spell_takes_a_bounded_part_of_the_waits():
    chances = vllm_hazard._Chances(2000)
    for _ in range(1000):
        chances.begin_wait([0] * len(vllm_hazard.STEPS) + [vllm_hazard.PROMPT], 0)
    assert [np.bincount(chances._passed(10**11)[1]).max(initial=0) for _ in range(5)] == [256, 256, 256, 232, 0]


def size_of(policy):
    """The bytes of all that it reaches, but for code."""
    seen, found = {}, [policy]
    while found:
        if id(item := found.pop()) not in seen and not isinstance(item, type | types.ModuleType | types.FunctionType):
            seen[id(item)] = sys.getsizeof(item)
            found += gc.get_referents(item)
    return sum(seen.values())


@pytest.mark.parametrize(("pause_s", "new_blocks", "ends"), [(1, 5, True), (0, 0, True), (1, 5, False)])
def test_memory_is_bounded(clock, short_memory, monkeypatch, pause_s, new_blocks, ends):
    """Under new keys, under one request repeated in no time, and under requests that never end."""
    monkeypatch.setattr(vllm_hazard, "_MOST_RUNNING", 30)
    manager, sizes = Manager(Hazard(40)), []
    for name in range(1, 1501):
        clock.now_s += pause_s
        keys, context = request(name, ["system", *(f"{name}.{depth}" for depth in range(new_blocks))])
        for chunk in manager.offer(keys, context):
            chunk.ref_cnt = 0
        if ends:
            manager.policy.on_request_finished([keys], set(), set(), context)
        if name % 50 == 0:
            sizes.append(size_of(manager.policy))
    assert manager.policy._model and max(sizes[20:]) < 1.05 * max(sizes[:10])


def test_it_loads_without_numba_or_the_rest_of_mrc(tmp_path):
    shutil.copy(vllm_hazard.__file__, tmp_path / "copied.py")
    listing = "print(*sorted(name for name in sys.modules if name.startswith(('mrc', 'numba', 'pyarrow', 'vllm'))))"
    code = f"import sys, copied; {listing}; import mrc.plugins.vllm_hazard; {listing}"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["", "mrc mrc.errors mrc.plugins mrc.plugins.vllm_hazard mrc.version"]


@pytest.fixture
def engine(monkeypatch):
    """Installs a stand-in for vLLM, with some of its classes changed, and loads the policy as it would."""

    def load(version="0.35.0", policy=None, chunk=Chunk, context=Context):
        names = "__init__ get insert remove clear evict on_request_access on_request_finished on_retention_changed"
        hooks = {name: getattr(Hazard, name) for name in names.split()} | (policy or {})
        base = SimpleNamespace(
            CachePolicy=type("CachePolicy", (abc.ABC,), {name: hook for name, hook in hooks.items() if hook}),
            ChunkStatus=chunk,
            ReqContext=context,
        )
        monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
        monkeypatch.setitem(sys.modules, "vllm.v1.kv_offload.cpu.policies.base", base if chunk else None)
        return vllm_hazard.HazardPolicy, base.CachePolicy

    vllm_hazard._policy_class.cache_clear()
    yield load
    vllm_hazard._policy_class.cache_clear()


@pytest.mark.parametrize(("version", "warns"), [("0.35.0", False), ("0.36.1rc2+cu130", False), ("0.37.0", True)])
def test_it_is_a_policy_of_the_engine_and_warns_of_an_untested_version(engine, caplog, version, warns):
    policy, base = engine(version)
    assert issubclass(policy, base) and policy(cache_capacity=4).evict(1, set()) is None
    assert ("tested with vLLM 0.35 and 0.36" in caplog.text) == warns


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"policy": {"insert": lambda self, key, chunk: None}}, r"its insert takes \(key, chunk\)"),
        ({"policy": {"touch": abc.abstractmethod(lambda self: None)}}, "it needs the hook touch"),
        ({"policy": {"on_request_access": None}}, "it lacks the hook on_request_access"),
        ({"chunk": type("ChunkStatus", (), {"ref_cnt": 0})}, "its ChunkStatus lacks retained"),
        ({"context": type("ReqContext", (), {})}, "its ReqContext lacks _offload_key_positions"),
        ({"chunk": None}, "policies.base"),
    ],
)
def test_it_refuses_another_interface_and_names_the_versions_that_it_supports(engine, changes, fault):
    with pytest.raises(RuntimeError, match=f"supports vLLM 0.35 and 0.36, and cannot run in 0.32.0: .*{fault}"):
        engine("0.32.0", **changes)
