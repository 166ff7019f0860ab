"""`mrc simulate` against every table of measurements on real GPUs.

Usage: python scripts/check_timing.py [--data FOLDER] [--only TABLE]... [--rows FILE] [--write]

Each model family is replayed under constants that fit_timing.py fitted without it. It exits 1 if a target is missed.
"""

import argparse
import sys
from functools import cache
from pathlib import Path

import measured
import numpy as np
import polars as pl
import tomlkit
from fit_timing import fit
from measuring import SHARED_DATA, print_table

import mrc.catalog
from mrc.pricing.accuracy import FleetClass, layer_kinds, parallelism_of

TABLES = ("aiconfigurator", "llmd_offload", "llmd_routing", "llmservingsim", "deepseek_day")
FIGURES = {"tpot": "TPOT", "ttft": "mean TTFT", "throughput": "throughput", "e2e": "whole latency", "nodes": "nodes"}
TARGETS = {
    "Dense": {"tpot": 0.1, "ttft": 0.35},
    "MoE": {"tpot": 0.2, "ttft": 0.35},
    "Disaggregated or DP attention": {"tpot": 0.25},
    "llm-d offload, Qwen3-32B": {"throughput": 0.1, "ttft": 0.3},
    "llm-d routing": {"throughput": 0.1, "ttft": 0.3},
    "DeepSeek's day": {"nodes": 0.3},
}
DEFAULT_CHUNK = "all at the default chunk"
#: Measured routers count as tied unless their mean TTFTs differ by this factor.
TIE = 1.25
#: A class of fewer runs says too little to be quoted.
FEWEST_ROWS = 10
#: Clients for each GPU: enough to fill every chunk of prefill, and a first guess for decoding.
PREFILL_CLIENTS, DECODE_CLIENTS = 32, 64


@cache
def held_out(data, family):
    """Replays under constants that the family had no part in."""
    return measured.Replays(fit(data, without=family))


def simulated(requests, row):
    sent_s, ttft_s, end_s, e2e_s, inputs, outputs = (
        requests[key].to_numpy() for key in ("sent_s", "ttft_s", "end_s", "e2e_s", "input_tokens", "output_tokens")
    )
    tokens = outputs.sum() + inputs.sum() * bool(row.get("total_tok_s"))
    return {
        "tpot": np.mean((e2e_s - ttft_s) / np.maximum(outputs - 1, 1)),
        "ttft": ttft_s.mean(),
        "throughput": tokens / (end_s.max() - sent_s.min()),
        "e2e": e2e_s.mean(),
    }


def observed(row):
    """The client of the routing runs saw two events a token."""
    columns = {
        "tpot": {"tpot_ms": 1e-3, "tpot_mean_s": 1, "itl_mean_s": 2},
        "ttft": {"ttft_ms": 1e-3, "ttft_mean_s": 1},
        "throughput": {"total_tok_s": 1, "output_tok_s": 1},
        "e2e": {"e2e_mean_s": 1},
    }
    return {
        key: float(row[name]) * unit for key, names in columns.items() for name, unit in names.items() if row.get(name)
    }


def group_of(run, parallelism, has_experts):
    if run.table == "llmd_offload":
        return f"llm-d offload, {run.rows[0]['model'].split('/')[1]}"
    if run.table != "aiconfigurator":
        return {"llmd_routing": "llm-d routing", "llmservingsim": "LLMServingSim"}[run.table]
    if not measured.states_its_workers(run.rows[0]):
        return "Disaggregated, workers not stated"
    return "Disaggregated or DP attention" if parallelism != "tensor-parallel" else "MoE" if has_experts else "Dense"


def compare(data, run):
    """A record for each figure of each measured row."""
    node, requests = measured.node_of(run), held_out(data, run.family).requests(run)
    parallelism = parallelism_of(node, is_disaggregated="prefill_nodes" in run.options)
    fleet = {"has_experts": bool(node.model.experts), "parallelism": parallelism, "engine": node.engine}
    fleet |= {"gpu": node.gpu.name, "layers": " ".join(sorted(layer_kinds(node.model))), "family": run.family}
    fleet |= {
        "gpus": node.gpu_count,
        "weight_bits": float(node.model.weight_bits),
        "kv_bits": float(node.model.kv_bits),
    }
    fleet |= {"group": group_of(run, parallelism, fleet["has_experts"])}
    for stage, row in enumerate(run.rows):
        own = requests.filter(pl.col("stage") == stage)
        name = row.get("id") or row.get("run") or row.get("router") or f"{row['experiment']}, offload {row['offload']}"
        label = {"row": name, "stage": stage, "prompt_tokens": round(own["input_tokens"].mean())}
        draws = [simulated(draw, row) for draw in own.partition_by("draw")]
        for figure, value in observed(row).items():
            mean = np.mean([draw[figure] for draw in draws])
            yield fleet | label | {"figure": figure, "measured": value, "simulated": mean}


def compare_closed_loop(data, run):
    """The table does not record batch limits, so a row also counts without the one that is assumed for it."""
    records = list(compare(data, run))
    if records[0]["group"] not in ("Dense", "MoE"):
        return records
    options = {key: value for key, value in run.options.items() if key != "chunk_tokens"}
    plain = records if options == run.options else compare(data, run._replace(options=options))
    return records + [record | {"group": f"{record['group']}, {DEFAULT_CHUNK}"} for record in plain]


def deepseek_day(data):
    """The nodes that the day's tokens take if prefill is saturated, and each user gets the day's speed."""
    (day,) = measured.read(data, "deepseek_day")

    def steady(role, clients_per_gpu):
        """Tokens a second of one node, and the TPOT, between the first round of the clients and their last."""
        gpus = measured.deepseek_day(data, role, 1).options["gpus"]
        clients = round(clients_per_gpu * gpus)
        run = measured.deepseek_day(data, role, clients)
        requests = held_out(data, run.family).requests(run)[clients : -2 * clients]
        tokens = requests["output_tokens" if role == "decode" else "input_tokens"].sum()
        rate = clients * tokens / requests["e2e_s"].sum() / (gpus / int(day["gpus_per_node"]))
        return rate, simulated(requests, day)["tpot"]

    tpot_s = 2 / (float(day["user_tok_s_low"]) + float(day["user_tok_s_high"]))
    points = [steady("decode", DECODE_CLIENTS * factor) for factor in (0.5, 1, 1.5, 2)]
    rates = {"prefill": steady("prefill", PREFILL_CLIENTS)[0], "decode": np.interp(tpot_s, *np.transpose(points)[::-1])}
    tokens = {"prefill": float(day["input_tokens"]), "decode": float(day["output_tokens"])}
    rows = [[role, f"{float(day[f'{role}_tok_s_per_node']):,.0f}", f"{rate:,.0f}"] for role, rate in rates.items()]
    nodes = sum(tokens[role] / 86400 / rate for role, rate in rates.items())
    print_table(
        ["DeepSeek, tokens a second per node", "Measured", "Simulated"],
        [*rows, ["nodes", day["mean_nodes"], f"{nodes:.0f}"]],
    )
    return {"group": "DeepSeek's day", "figure": "nodes", "measured": float(day["mean_nodes"]), "simulated": nodes}


def print_errors(records):
    """Returns how many targets are missed."""
    rows, missed = [], 0
    for (group, figure), own in records.group_by("group", "figure", maintain_order=True):
        median, target = own["error"].median(), TARGETS.get(group, {}).get(figure)
        verdict = "" if target is None else f"{target:.0%}" + ", missed" * (median > target)
        missed += verdict.endswith("missed")
        errors = f"{median:.1%}", f"{own['error'].quantile(0.9):.0%}", f"{own['ratio'].median():.2f}"
        rows.append([group, FIGURES[figure], f"{len(own):,}", *errors, verdict])
    headings = ["Rows", "Figure", "Count", "Median error", "p90", "Median simulated / measured", "Target"]
    print_table(headings, sorted(rows, key=lambda row: row[0]))
    return missed


def print_router_order(records):
    """By mean TTFT. Returns how many pairs of routers that are not tied in a stage come out the wrong way round."""
    ttfts = records.filter(group="llm-d routing", figure="ttft")
    pairs = ttfts.join(ttfts, on="stage").filter(pl.col("measured") * TIE < pl.col("measured_right"))
    wrong = pairs.filter(pl.col("simulated") >= pl.col("simulated_right"))
    means = ttfts.group_by("row").agg(pl.col("measured", "simulated").mean()).sort("measured")
    rows = [[name, f"{real:.2f} s", f"{modelled:.2f} s"] for name, real, modelled in means.rows()]
    print_table(["Router, mean TTFT over the stages", "Measured", "Simulated"], rows)
    print(f"Within a stage, {len(pairs) - len(wrong)} of {len(pairs)} pairs of routers are in the measured order.")
    for (quicker, slower), own in wrong.group_by("row", "row_right", maintain_order=True):
        apart = (own["simulated"] / own["simulated_right"]).max() - 1
        print(f"In {len(own)}, {quicker} was quicker than {slower}, and is simulated up to {apart:.1%} slower.")
    return len(wrong)


def write_classes(records):
    """The errors that results quote. A row that does not state its workers describes no fleet."""
    known, classes = records.filter(~pl.col("group").str.contains(f"not stated|DeepSeek|{DEFAULT_CHUNK}")), []
    for (has_experts, parallelism, engine), own in known.group_by("has_experts", "parallelism", "engine"):
        tpot, ttft = (own.filter(figure=figure)["error"] for figure in ("tpot", "ttft"))
        if len(tpot) >= FEWEST_ROWS:
            errors = [round(error.quantile(share), 3) for error in (tpot, ttft) for share in (0.5, 0.9)]
            gpus, layers = sorted(set(own["gpu"])), sorted(set(" ".join(own["layers"]).split()))
            lengths = own["prompt_tokens"].min(), own["prompt_tokens"].max()
            reach = lengths, own["gpus"].max(), round(own["weight_bits"].min(), 2), round(own["kv_bits"].min(), 2)
            classes.append(FleetClass(has_experts, parallelism, engine, len(tpot), gpus, layers, *reach, *errors))
    path = Path(mrc.catalog.__file__).with_name("accuracy.toml")
    document = tomlkit.parse(path.read_text())
    del document["classes"]
    tables = tomlkit.dumps({"classes": measured.as_toml(sorted(classes, key=lambda one: one.name))})
    path.write_text(f"{tomlkit.dumps(document).rstrip()}\n\n{tables}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=SHARED_DATA)
    parser.add_argument("--rows", type=Path, help="write every comparison to this CSV file")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", action="append", choices=TABLES)
    choice.add_argument("--write", action="store_true", help="replace the classes in mrc/catalog/accuracy.toml")
    arguments, found = parser.parse_args(), []
    for table in arguments.only or TABLES:
        if table == "deepseek_day":
            found.append(deepseek_day(arguments.data))
        else:
            records_of = compare_closed_loop if table == "aiconfigurator" else compare
            found += [
                one for run in getattr(measured, table)(arguments.data) for one in records_of(arguments.data, run)
            ]
    ratio = pl.col("simulated") / pl.col("measured")
    records = pl.DataFrame(found, infer_schema_length=None).with_columns(ratio=ratio, error=(ratio - 1).abs())
    missed = print_errors(records) + ("llm-d routing" in records["group"] and print_router_order(records))
    if arguments.rows:
        records.write_csv(arguments.rows)
    if arguments.write:
        write_classes(records)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
