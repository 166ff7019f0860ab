"""The cells' records as one tidy table, with each row measured against its baselines."""

import json
from collections import defaultdict
from pathlib import Path

import polars as pl

from mrc.analysis.comparison import against_baselines
from mrc.batch.cells import ShootoutCell
from mrc.batch.result import NAMES, cell_id
from mrc.digests import code_version
from mrc.policies.spec import OPT, PolicySpec, describe_labels
from mrc.replay.capacities import Capacity, told_apart
from mrc.results import Row, ratio

_TEXTS = ("trace", "system", "policy", "parameters", "size_given", "size", "capacity_unit", "code_version")
_COUNTS = ("seed", "capacity", "capacity_bytes", "hits", "total")
_FIGURES = ["hit_ratio", "miss_ratio", "miss_bytes_per_token", "usd_per_mtok", "usd", "gap_closed", "usd_saved"]
_FIGURES += ["usd_saved_over_lru", "miss_reduction", "gap_to_opt", "run_s"]
#: Every table has these, in one type, even where all their values are null.
_ALWAYS = (
    dict.fromkeys(_TEXTS, pl.String)
    | dict.fromkeys(_COUNTS, pl.Int64)
    | dict.fromkeys(_FIGURES, pl.Float64)
    | {"is_offline": pl.Boolean}
)


def make_rows(cells: list[ShootoutCell], records: dict[str, Row], policies: dict[str, PolicySpec]) -> list[Row]:
    """The finished cells of `policies`, in the order of the spec. Other cells are baselines."""
    lru = next((name for name, policy in policies.items() if policy.is_plain_lru), "lru")
    opt = next((name for name, policy in policies.items() if policy.is_bound), OPT)
    labels = describe_labels(policies.values())
    found = {cell_id(cell.names): records[cell.key] for cell in cells if cell.key in records}
    rows = []
    for names, record in found.items():
        trace, system, seed, policy, size = names
        if policy in policies:
            baselines = [found.get((trace, system, seed, name, size), {}).get("row") for name in (lru, opt)]
            rows.append(
                dict(zip(NAMES, names, strict=True))
                | ({"stands_for": labels.get(policy, policy)} if labels else {})
                | {"parameters": _parameters(policies[policy]), "is_offline": policies[policy].is_offline}
                | {field: value for field, value in record["row"].items() if field != "policy"}
                | _gains(record, *baselines)
                | {"run_s": record["run_s"], "code_version": code_version()}
            )
    _tell_sizes_apart(rows)
    return rows


def _parameters(policy: PolicySpec) -> str:
    """As JSON. Those of a part carry its name."""
    prefixed = [(f"{Path(layer.name).stem}." if at else "", layer.parameters) for at, layer in enumerate(policy.layers)]
    return json.dumps({prefix + key: values[key] for prefix, values in prefixed for key in values}, default=str)


def as_frame(rows: list[Row]) -> pl.DataFrame:
    fields = dict.fromkeys(field for row in rows for field in row) | _ALWAYS
    columns = [pl.Series(field, [row.get(field) for row in rows], kind, strict=False) for field, kind in fields.items()]
    # Parquet readers stumble over a column without a type.
    return pl.DataFrame(columns).cast({pl.Null: pl.Float64})


def _gains(record: Row, lru: Row | None, opt: Row | None) -> Row:
    row = record["row"]
    if row["hits"] is None or lru is None:
        return {}
    no_cache_usd = record["no_cache_usd"]
    gains = against_baselines(row | {"usd": None} if no_cache_usd is None else row, lru, opt, {"usd": no_cache_usd})
    if row.get("elastic_usd") is not None and no_cache_usd is None:
        # Whole nodes cost the same under every policy, so what a policy saves shows in the elastic cost.
        gains["usd_saved_over_lru"] = lru["elastic_usd"] - row["elastic_usd"]
    return gains | {
        "miss_reduction": ratio(row["hits"] - lru["hits"], lru["total"] - lru["hits"]),
        "gap_to_opt": opt and ratio(opt["hits"] - row["hits"], row["total"]),
    }


def _tell_sizes_apart(rows: list[Row]) -> None:
    """As `analyze` does. A cell cannot, since it is saved without regard to the other sizes."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["trace"], row["system"], row["seed"], row.get("engine_block_bytes")].append(row)
    for group in groups.values():
        sizes = [Capacity(row["capacity"], row["capacity_unit"], row["size"], row["capacity_bytes"]) for row in group]
        for row, size in zip(group, told_apart(sizes), strict=True):
            row["size"] = size.label
