"""`mrc cost --calibrate`: the timing model fitted to a table of measurements."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from mrc.catalog import Catalog, Engine, Gpu, Model
from mrc.errors import MrcError
from mrc.files import PathLike, atomic_output
from mrc.ingest.timings import TIMES, Row, read_timings
from mrc.pricing.calibration import FITTED, Measurement, fit, median_errors
from mrc.pricing.node import Node
from mrc.warnings import ResultWarning

_WEIGHT_BITS = {"bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "fp4": 4, "nvfp4": 4, "mxfp4": 4, "int4": 4}
#: With more clients, the time to the first token is mostly that of queueing.
_MOST_CLIENTS_FOR_TTFT = 4
_HELD_OUT_EVERY, _LEAST_SETTINGS = 3, 6


def read_measurements(
    path: PathLike, catalog: Catalog, node: Node, *, only_model: bool = False, only_gpu: bool = False
) -> tuple[dict[Gpu, list[Measurement]], list[ResultWarning]]:
    """The rows by GPU, and warnings. `node` stands in for columns that the table lacks."""
    by_gpu: dict[Gpu, list[Measurement]] = defaultdict(list)
    skipped: Counter[str] = Counter()
    for row in read_timings(path):
        model = _model_named(str(row["model"]), catalog, node) if "model" in row else node.model
        gpu = _gpu_named(str(row["gpu"]), catalog) if "gpu" in row else node.gpu
        precision = str(row.get("precision", "")).lower()
        if (only_model and (model and model.name) != node.model.name) or (
            only_gpu and (gpu and gpu.name) != node.gpu.name
        ):
            continue
        if model is None or gpu is None:
            skipped[f"of {row['model'] if model is None else row['gpu']}, which is not in the catalog"] += 1
        elif (
            row.get("mode", "agg") != "agg"
            or float(row.get("pipeline_stages", 1)) > 1
            or float(row.get("attention_copies", 1)) > 1
        ):
            skipped["with more than tensor parallelism"] += 1
        elif "prompt_tokens" not in row or not set(row) & set(TIMES) or precision not in ("", *_WEIGHT_BITS):
            skipped["without a prompt length, a time or a known precision"] += 1
        else:
            model = replace(model, weight_bits=_WEIGHT_BITS[precision]) if precision else model
            by_gpu[gpu].append(_measurement(row, model, node.gpu_count))
    reasons = [f"{count:,} {reason}" for reason, count in skipped.most_common(5)]
    if not by_gpu:
        raise MrcError(f"{path}: no row can be used: {'; '.join(reasons) or 'none is of this --model and --gpu'}.")
    text = f"{skipped.total():,} rows of {Path(path).name} are left out: {'; '.join(reasons)}."
    return dict(by_gpu), [ResultWarning("measurements-left-out", text)] if skipped else []


def _squeezed(name: str) -> str:
    return re.sub(r"meta-|-instruct|-fp8|[^a-z0-9]", "", name.lower().rpartition("/")[2])


def _model_named(name: str, catalog: Catalog, node: Node) -> Model | None:
    return {_squeezed(model.name): model for model in (*catalog.models.values(), node.model)}.get(_squeezed(name))


def _gpu_named(label: str, catalog: Catalog) -> Gpu | None:
    """A variant such as h100-80gb-pcap is fitted apart, under its own name."""
    words = [
        word for word in re.split(r"[^a-z0-9]+", label.lower()) if not re.fullmatch(r"nvidia|amd|sxm\d?|\d+gb", word)
    ]
    known = catalog.gpus.get(label.lower()) or catalog.gpus.get("-".join(words))
    like = catalog.gpus.get(words[0]) if words else None
    return known or (like and replace(like, name="-".join(words)))


def _measurement(row: Row, model: Model, gpus: int) -> Measurement:
    batch, is_served = max(1, int(row.get("batch", 1))), not {"prefill_s", "decode_s"} & set(row)
    prefill_s, decode_s = (float(row.get(field, math.nan)) for field in (TIMES[2:] if is_served else TIMES[:2]))
    prefill_s = math.nan if is_served and batch > _MOST_CLIENTS_FOR_TTFT else prefill_s
    lengths = float(row["prompt_tokens"]), float(row.get("output_tokens", 0))
    if is_served and not lengths[1] and batch > 1:
        decode_s = math.nan
    return Measurement(model, max(1, int(row.get("gpus", gpus))), batch, *lengths, prefill_s, decode_s, is_served)


def split(rows: list[Measurement]) -> tuple[list[Measurement], list[Measurement]]:
    """Those to fit and those to check on. Repeats of one setting stay together."""
    settings = list(dict.fromkeys(row[:5] for row in rows))
    held_out = set(settings[1::_HELD_OUT_EVERY]) if len(settings) >= _LEAST_SETTINGS else set()
    return [row for row in rows if row[:5] not in held_out], [row for row in rows if row[:5] in held_out]


def calibrate(by_gpu: dict[Gpu, list[Measurement]], origin: str) -> tuple[list[Gpu], list[dict[str, Any]]]:
    """Each GPU fitted on all its rows, and the errors of a fit on two thirds of them on the last third."""
    fitted, described = [], []
    for gpu, rows in by_gpu.items():
        training, held_out = split(rows)
        whole = replace(fit(gpu, rows), source=f"efficiencies: fitted to {origin}; else {gpu.source}")
        errors = {"default": median_errors(gpu, rows), "fitted": median_errors(whole, rows)}
        errors["held_out"] = median_errors(fit(gpu, training), held_out) if held_out else (None, None)
        fitted.append(whole)
        described.append(
            {"gpu": gpu.name, "rows": len(rows), "held_out_rows": len(held_out)}
            | {key: getattr(whole, key) for key in FITTED}
            | {
                f"{name}_{phase}_error": pair[at]
                for name, pair in errors.items()
                for at, phase in enumerate(("prefill", "decode"))
            }
        )
    return fitted, described


def write_catalog(entries: Sequence[Gpu | Engine], output: PathLike, inputs: list[PathLike]) -> None:
    import tomlkit

    sections: dict[str, dict[str, Any]] = defaultdict(dict)
    for entry in entries:
        keys = {key: value for key, value in msgspec.to_builtins(entry).items() if value is not None and key != "name"}
        sections["gpus" if isinstance(entry, Gpu) else "engines"][entry.name] = keys
    with atomic_output(output, inputs) as scratch:
        scratch.write_text(tomlkit.dumps(dict(sections)), "utf-8")
