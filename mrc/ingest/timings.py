"""A table of measured prefill and decode times, such as Splitwise's or aiconfigurator's."""

import csv
import math
import re

from mrc.errors import MrcError
from mrc.files import PathLike, read_text
from mrc.ingest.fields import plain

Row = dict[str, str | float]

#: Times are turned into seconds. `ttft` and `tpot` are taken on a server with `batch` clients.
_NUMBERS = {
    "prompt_tokens": "prompt_tokens input_tokens prompt_size isl",
    "output_tokens": "output_tokens token_size osl",
    "batch": "batch batch_size concurrency",
    "gpus": "gpus tp tp_size tensor_parallel",
    "prefill_s": "prefill_s prefill_ms prompt_time",
    "decode_s": "decode_s decode_ms token_time",
    "ttft_s": "ttft_s ttft_ms silicon_ttft_ms",
    "tpot_s": "tpot_s tpot_ms silicon_tpot_ms",
    "pipeline_stages": "pp_size",
    "attention_copies": "attention_dp_size",
}
_TEXTS = {"model": "model model_path", "gpu": "gpu hardware system", "precision": "precision", "mode": "mode"}
_FIELDS = {plain(name): (field, name) for field, names in (_NUMBERS | _TEXTS).items() for name in names.split()}
TIMES = ("prefill_s", "decode_s", "ttft_s", "tpot_s")
_MAY_BE_ZERO = ("output_tokens", "pipeline_stages", "attention_copies")
_HEADER_LINES = 30


def read_timings(path: PathLike) -> list[Row]:
    """The known fields of each row. Empty cells are left out."""
    lines = read_text(path).splitlines()
    start, delimiter, columns = _find_header(lines, path)
    reader, rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True), []
    for cells in reader:
        if "".join(cells).strip() and not cells[0].startswith("#"):
            where = f"{path}, line {start + 1 + reader.line_num}"
            if len(cells) < len(columns) or any(cell.strip() for cell in cells[len(columns) :]):
                raise MrcError(f"{where}: it has {len(cells)} cells, and the header has {len(columns)}.")
            filled = [
                (column, cell.strip()) for column, cell in zip(columns, cells, strict=False) if column and cell.strip()
            ]
            rows.append({field: _value(field, name, cell, where) for (field, name), cell in filled})
    if not rows:
        raise MrcError(f"{path}: there are no rows below the header.")
    return rows


def _find_header(lines: list[str], path: PathLike) -> tuple[int, str, list[tuple[str, str] | None]]:
    for start, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in ",;\t|":
            names = [name.strip(' "') for name in line.rstrip(delimiter + " ").split(delimiter)]
            columns = [_FIELDS.get(plain(name)) for name in names]
            fields = [column[0] for column in columns if column]
            if "prompt_tokens" in fields and set(fields) & set(TIMES):
                if twice := [field for field in fields if fields.count(field) > 1]:
                    raise MrcError(f"{path}: two columns both give {twice[0]}. Remove one.")
                return start, delimiter, columns
    raise MrcError(
        f"{path}: found no header with prompt_tokens and a time: prefill_ms or decode_ms of a batch, or ttft_ms or "
        "tpot_ms of a server. Optional columns are batch, output_tokens, gpus, gpu, model and precision."
    )


def _value(field: str, name: str, cell: str, where: str) -> str | float:
    if field in _TEXTS:
        return cell
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}([,. \u00a0\u202f]\d{3})+", cell)
    if is_grouped and field in TIMES and "," in cell:
        raise MrcError(f"{where}: {name} {cell!r} may have a decimal comma or a thousands mark. Write it with neither.")
    try:
        number = float(re.sub(r"\D", "", cell) if is_grouped and field not in TIMES else cell.replace(",", "."))
    except ValueError:
        number = math.nan
    if not (0 <= number < math.inf and (number or field in _MAY_BE_ZERO)):
        raise MrcError(f"{where}: {name} is {cell!r}, which is not a number above zero.")
    return number / 1000 if field in TIMES and not name.endswith("_s") else number
