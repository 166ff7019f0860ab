import json
import os
import re
import shutil
import subprocess
from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path

import pytest

from mrc.catalog import Catalog
from mrc.fleet.setup import FleetSetup
from mrc.ingest import load
from mrc.options.serving import ENGINES, FleetOptions
from mrc.planning import offered
from mrc.planning.engines import settings_for
from tests.naive.commands import address, hbm_tokens, outer_tokens, started
from tests.traffic import by_name, conversations

LATENT, EXPERTS = {"model": "deepseek-v3", "gpu": "h200"}, {"model": "qwen3-30b-a3b", "gpus": 4}
NODES = {
    "dense": {"model": "llama-3.1-70b"},
    "dense in fp8, three a server": {"model": "llama-3.1-8b", "gpus": 2, "kv_dtype": "fp8"},
    "dense ranks": {"model": "llama-3.1-8b", "gpus": 4, "attention_dp": 2},
    "dense over two servers": {"model": "llama-3.1-70b", "gpus": 16},
    "copied heads": {"model": "qwen3-235b-a22b", "gpu": "h200"},
    "ranks": EXPERTS | {"attention_dp": 4, "expert_parallel": 4},
    "latent": LATENT,
    "latent over two servers": LATENT | {"gpus": 16},
    "latent in a rack": LATENT | {"gpu": "gb200"},
    "latent ranks over two servers": LATENT | {"gpus": 16, "attention_dp": 16, "expert_parallel": 16},
    "a rank a server": LATENT | {"gpus": 16, "attention_dp": 2, "expert_parallel": 16},
    "ranks that span servers": LATENT | {"gpus": 32, "attention_dp": 2, "expert_parallel": 32},
    "windows": {"model": "gpt-oss-120b", "gpus": 4},
    "recurrent": {"model": "qwen3.5-35b-a3b", "gpus": 4, "block_size": None},
    "prefill nodes": EXPERTS | {"attention_dp": 4, "prefill_nodes": 2, "prefill_gpus": 2},
    "given room": {"model": "llama-3.1-70b", "kv_tokens": 64_000},
}
SIZES = {"dram": "2TiB", "nvme": "7.68TB", "pool": "4TiB"}
STORAGES = [(), ("dram",), ("dram", "nvme"), ("pool",), ("dram", "pool"), ("nvme",)]


@cache
def trace():
    return load(conversations(4, 2))


def laid_out(*tiers, **options):
    flags = [f"{tier}={SIZES[tier]}" if tier in SIZES else tier for tier in tiers]
    setup = FleetSetup(FleetOptions(**{"block_size": 256, "nodes": 3, "router": "kv-aware", "tier": flags} | options))
    return setup.prepare(trace()).lay_out(setup.system)


def first_row(*tiers, **options):
    return settings_for(laid_out(*tiers, **options))[0]


def programs(row):
    return Counter(each.program for each in started(row))


def offered_fleets(engine, node):
    for tiers in STORAGES:
        if writes := offered.writes(engine, tiers):
            yield laid_out(*tiers, engine=engine, write=writes[0], **NODES[node])


@pytest.mark.parametrize(("engine", "node"), list(product(ENGINES, NODES)))
def test_the_room_worked_back_from_the_flags_is_what_was_simulated(engine, node):
    model = NODES[node]["model"]
    for layout in offered_fleets(engine, node):
        rows, block_tokens = settings_for(layout), layout.workload.steps.block_tokens
        if "attention ranks of several GPUs" in rows[0]["lacks"]:
            assert engine == "trtllm" and layout.node.attention_ranks == 2
            continue
        simulated = {tier.name: tier.params.capacity * tier.caches * block_tokens for tier in layout.tiers}
        front = (layout.prefill or layout.decode).node
        workers = [each for each in started(rows[0]) if each.engine]
        parts = front.room.memory_bytes, front.room.weight_bytes, front.room.activation_bytes, front.room.runtime_bytes
        in_hbm = hbm_tokens(workers[0], model, *(part / front.gpu_count for part in parts))
        assert in_hbm == pytest.approx(layout.tiers[0].params.capacity * block_tokens, abs=1.01 * block_tokens)
        assert {worker.engine for worker in workers} == {engine}
        assert not [text for text in rows[0]["lacks"] if "room" in text]
        for row in rows[:-1]:
            found = outer_tokens(started(row), model)
            for name in set(simulated) - {"hbm"}:
                said = re.search(rf"over (\d+)% of the simulated room in {name}", " ".join(row["lacks"]))
                share = found[name] / simulated[name]
                if said:
                    assert share == pytest.approx(int(said[1]) / 100, abs=0.011)
                elif row is rows[0]:
                    # SGLang takes each GPU's host memory in whole GB.
                    rounded = front.gpu_count * 1e9 / 2**41 * (engine == "sglang" and name == "dram")
                    assert share == pytest.approx(1, abs=0.002 + rounded)
                else:
                    assert share > 0.95 or (name == "nvme" and "a size limit for nvme" in row["lacks"])


@pytest.mark.parametrize(("engine", "node"), list(product(ENGINES, NODES)))
def test_every_gpu_is_used_once_and_no_port_twice(engine, node):
    layout = laid_out(*["dram", "nvme"][: 2 - (engine == "trtllm")], engine=engine, **NODES[node])
    gpus, ports = Counter(), Counter()
    for each in started(settings_for(layout)[0]):
        ports.update((each.server, port) for port in re.findall(r"(?:port |\*:)(\d+)", " ".join(each.words)))
        ports.update((each.server, value) for name, value in each.variables.items() if name.endswith("PORT"))
        if each.engine:
            count, _, servers = each.layout
            devices = each.variables.get("CUDA_VISIBLE_DEVICES")
            own = list(map(int, devices.split(","))) if devices else range(count // servers)
            gpus.update(product(range(each.server, each.server + (servers if engine == "trtllm" else 1)), own))
    assert len(gpus) == sum(side.nodes * side.node.gpu_count for side in (layout.prefill, layout.decode) if side)
    assert max(gpus.values()) == max(ports.values(), default=1) == 1
    assert max(gpu for _, gpu in gpus) < (4 if layout.node.gpu.name == "gb200" else 8)


@pytest.mark.parametrize("engine", ENGINES)
def test_what_is_offered_is_started_without_a_lack(engine):
    for ranks, prefill_nodes, tiers in product((1, 4), (0, 1), STORAGES):
        kind = {"attention_ranks": ranks, "is_disaggregated": bool(prefill_nodes)}
        fleet = EXPERTS | {"engine": engine, "attention_dp": ranks, "prefill_nodes": prefill_nodes}
        for write in offered.writes(engine, tiers):
            assert first_row(*tiers, **fleet, write=write, router="sticky")["lacks"] == []
        for router in offered.ROUTERS * (not tiers):
            assert bool(first_row(**fleet, router=router)["lacks"]) != (router in offered.routers(engine, **kind))
    assert offered.writes(engine, ["cxl"]) == ()


@pytest.mark.parametrize("engine", ENGINES)
def test_dynamo_gets_workers_that_it_can_find_and_hear(engine):
    rows = settings_for(laid_out("dram", engine=engine))
    etcd, *workers, frontend = started(rows[0])
    assert [worker.program for worker in workers] == [f"dynamo.{engine}"] * 3
    assert {each.variables["ETCD_ENDPOINTS"] for each in (*workers, frontend)} == {etcd.value("--listen-client-urls")}
    assert (frontend.value("--router-mode"), frontend.value("--router-host-cache-hit-weight")) == ("kv", "0.75")
    assert {"--kv-events-config", "--publish-kv-events"} & set(workers[0].words)
    assert engine != "vllm" or workers[0].connectors["OffloadingConnector"]["self_describing_kv_events"]
    assert (rows[-1]["engine"], rows[-1]["commands"]) == ("Router", rows[0]["commands"][-1:])


def test_a_small_fleet_needs_no_more_than_it_must():
    assert programs(first_row(nodes=1)) == {"vllm": 1}
    assert [row["engine"] for row in settings_for(laid_out(nodes=1))] == ["vLLM", "SGLang HiCache"]
    row = first_row(model="llama-3.1-8b", gpus=1)
    assert programs(row) == {"dynamo.vllm": 3, "dynamo.frontend": 1} and "$" not in "".join(row["commands"])
    assert first_row(model="llama-3.1-8b", gpus=4, nodes=5)["servers"] == ["1", "1-3", "1-2", "1"]


def test_the_cache_aware_router_is_given_every_attention_rank_and_its_rule():
    *workers, router = started(first_row(**NODES["ranks"], router="cache-aware:match_share=0.5"))
    ports = [(each.server, each.number("--port") + rank) for each in workers for rank in range(4)]
    urls = router.words[router.words.index("--worker-urls") + 1 :]
    assert sorted(urls) == sorted(f"http://{address(server)}:{port}" for server, port in ports) and len(urls) == 12
    assert router.value("--cache-threshold") == "0.5" and {each.program for each in workers} == {"vllm"}


def test_nodes_that_only_prefill_have_the_tiers_and_a_router_that_pairs_them():
    fleet = NODES["prefill nodes"] | {"max_context": 9000, "prefill_router": "kv-aware", "router": "round-robin"}
    _, prefill, *_, decode, frontend = started(first_row("dram", **fleet))
    assert list(prefill.connectors) == ["NixlConnector", "OffloadingConnector"] and prefill.layout == (2, 1, 1)
    assert list(decode.connectors) == ["NixlConnector"] and decode.layout == (4, 4, 1)
    assert [each.value("--disaggregation-mode") for each in (prefill, decode)] == ["prefill", "decode"]
    assert [each.value("--router-mode") for each in (frontend, decode)] == ["kv", "round-robin"]
    assert decode.value("--max-model-len") == "9000"
    prefill, decode, router = started(first_row(engine="sglang", nodes=1, prefill_nodes=1, router="cache-aware"))
    paired = router.words[router.words.index("--prefill") + 1 :]
    urls = [f"http://{each.value('--host')}:{each.value('--port')}" for each in (prefill, decode)]
    assert paired == [urls[0], prefill.value("--disaggregation-bootstrap-port"), "--decode", urls[1]]


def test_a_selective_write_counts_as_was_simulated():
    worker = started(first_row("dram=1TiB,selective_uses=3", engine="vllm", write="selective"))[1]
    extra = worker.connectors["OffloadingConnector"]
    assert (extra["store_threshold"], extra["max_tracker_size"] * worker.number("--block-size")) == (3, 64_000 * 16)
    assert extra["offload_prompt_only"]
    # Without an engine's rules, every block is remembered and replies are stored.
    extra = started(first_row("dram", write="selective"))[1].connectors["OffloadingConnector"]
    assert extra["max_tracker_size"] * 64 == 4 * 2 * 2048 and not extra["offload_prompt_only"]


@pytest.mark.parametrize(("simulated", "expected"), [(16, 16), (48, 16), (64, 64), (512, 64)])
def test_a_block_divides_the_simulated_one(simulated, expected):
    vllm, sglang, _ = (started(row)[-2:][0] for row in settings_for(laid_out(block_size=simulated)))
    assert vllm.number("--block-size") == sglang.number("--page-size") == expected


@pytest.mark.parametrize(
    ("tiers", "options", "lack"),
    [
        (["dram=1TiB,policy=arc"], {}, "arc for dram"),
        ([], {"policy": "hazard"}, "hazard for hbm"),
        ([], {"policy": "vllm-hazard"}, "vllm-hazard for hbm"),
        (["dram=1TiB,policy=hazard"], {}, "hazard for dram"),
        (["dram=1TiB,policy=vllm-hazard+second-sight"], {}, "vllm-hazard+second-sight for dram"),
        (["dram=1TiB,ttl=5m"], {}, "a TTL on dram"),
        (["dram"], {"write": "write-back"}, "write-back for dram"),
        (["dram", "nvme=4TB,write=selective"], {"engine": "sglang", "router": "sticky"}, "selective for nvme"),
        (["dram", "nvme", "pool"], {"engine": "sglang", "router": "sticky"}, "both nvme and pool"),
        (["dram", "nvme"], {}, "the router's credit for blocks in nvme"),
        (["pool"], {"engine": "trtllm", "write": "write-back"}, "the pool tier"),
        (["cxl=1TiB"], {}, "the cxl tier"),
        ([], LATENT | {"block_size": 16}, "blocks of 16 tokens (its kernels need 64)"),
        ([], EXPERTS | {"expert_parallel": 2}, "experts in 2 groups (it deals them out to all 4 GPUs)"),
        ([], {"router": "llm-d"}, "llm-d routing here (kv-aware stands in)"),
        ([], {"gpus": 6}, "tensor parallelism over 6 GPUs (the heads do not split evenly)"),
        ([], {"kv_dtype": "fp4"}, "KV of 4 bits"),
        ([], {"prefetch_lead_s": 1.0}, "a prefetch before a conversation returns"),
    ],
)
def test_what_cannot_be_started_is_named(tiers, options, lack):
    rows = settings_for(laid_out(*tiers, **{"engine": "vllm"} | options))
    assert rows[0]["lacks"] == [lack]
    assert not re.search(r"\barc\b", " ".join(command for row in rows for command in row["commands"]), re.IGNORECASE)


@pytest.mark.parametrize(
    ("policy", "name"),
    [("vllm-arc", "arc"), ("vllm-hazard", "HazardPolicy"), ("vllm-hazard:hints=true", "HazardPolicy")],
)
def test_only_vllms_own_connector_has_its_further_policies(policy, name):
    own, *others = settings_for(laid_out(f"dram=1TiB,policy={policy}", engine="vllm", write="write-through"))
    assert started(own)[1].connectors["OffloadingConnector"]["eviction_policy"] == name and not own["lacks"]
    assert all(f"{policy} for dram" in row["lacks"] for row in others if row["engine"] != "Router")
    notes = " ".join(own["notes"])
    assert ("never run on a GPU" in notes, "after_tool_result" in notes) == (name != "arc", "hints" in policy)


def test_another_engine_says_how_little_the_same_memory_holds():
    lacks = by_name(settings_for(laid_out("dram", write="write-through", **LATENT)), "lacks", "engine")
    assert lacks["SGLang HiCache"] == ["over 12% of the simulated room in dram (plan with --engine sglang)"]


def test_a_tier_under_the_rules_of_lmcache_is_started_with_it():
    layout = laid_out("pool=4TiB,rules=lmcache", **NODES["copied heads"])
    row, pool = settings_for(layout)[0], layout.tiers[1].params
    assert outer_tokens(started(row), "qwen3-235b-a22b")["pool"] == pytest.approx(pool.capacity * 256, rel=0.001)
    assert (row["engine"], row["lacks"]) == ("vLLM with LMCache", [])
    assert "mooncake_master --eviction_high_watermark_ratio=0.8 --eviction_ratio=0.2" in row["commands"]


def test_a_checkpoint_is_named_where_it_is_known():
    def name(model, **options):
        return started(first_row(model=model, gpu="b300", nodes=1, **options), "unknown")[0].words[2]

    catalog = Catalog()
    assert all(catalog.model(name(each), may_download=False).name == each for each in catalog.models)
    assert name(None) == "meta-llama/Llama-3.1-70B-Instruct" and name("llama-3.1-70b", weight_bits=8) == "unknown"
    assert name("Qwen/Qwen3-30B-A3B-Instruct-2507") == "Qwen/Qwen3-30B-A3B-Instruct-2507"


@pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")
def test_a_shell_takes_a_folder_as_text_and_stops_without_a_variable(tmp_path):
    (folder := tmp_path / "it's ${HOME} `id` $(id)").mkdir()
    config = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 1024, "num_attention_heads": 8}
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 4096, "vocab_size": 1000}))

    def echoed():
        script = f'vllm() {{ printf %s "$2"; }}; {first_row(model=str(folder), nodes=1)["commands"][0]}'
        return subprocess.run([shutil.which("sh"), "-c", script], capture_output=True, text=True, env={})

    assert "MODEL" in echoed().stderr
    (folder / "model.safetensors").touch()
    assert echoed().stdout == str(folder)


@pytest.mark.skipif("MRC_ENGINE_PYTHON" not in os.environ, reason="needs the engines: see docs/deploy.md")
def test_the_engines_own_parsers_take_every_command():
    layouts = [layout for engine in ENGINES[:2] for node in NODES for layout in offered_fleets(engine, node)]
    for engine, node, router in product(ENGINES[:2], NODES, (*offered.ROUTERS, "random", "least-loaded")):
        layouts.append(laid_out("dram", engine=engine, write="selective", router=router, **NODES[node]))
    layouts += [laid_out("dram", engine=engine, nodes=1) for engine in ENGINES[:2]]
    layouts += [laid_out(engine="sglang", prefill_nodes=2, router="cache-aware")]
    layouts += [laid_out(prefill_nodes=2, router="sticky", prefill_router="kv-aware")]
    found = {}
    for each in (each for layout in layouts for row in settings_for(layout) for each in started(row)):
        if each.program not in ("etcd", "mooncake_master"):
            found.setdefault(re.sub(r"127\.0\.1\.\d+", "", str((each.words, each.variables))), each._asdict())
    # These show that a refusal would be heard.
    wrong = {each["words"][2]: each | {"words": [*each["words"], "--no-such-flag"]} for each in found.values()}
    script, given = Path(__file__).parents[2] / "scripts/parse_commands.py", [*found.values(), *wrong.values()]
    result = subprocess.run(
        [os.environ["MRC_ENGINE_PYTHON"], script],
        input=json.dumps(given),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    errors = json.loads(result.stdout)
    print(f"{len(found)} distinct commands")
    assert [(each["words"], error) for each, error in zip(found.values(), errors, strict=False) if error] == []
    assert len(errors) == len(given) and all(errors[len(found) :])
