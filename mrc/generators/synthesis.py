"""`mrc synth`: generate a trace from a recipe, which may be fitted to a real trace."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from mrc.errors import MrcError
from mrc.files import atomic_output, check_output
from mrc.generators.generate import tables, whole_table
from mrc.generators.keys import Document
from mrc.generators.overrides import Overrides
from mrc.generators.recipe import parse_recipe
from mrc.generators.sources import RecipeSource, load_document, recipe_file
from mrc.options.commands import SynthOptions
from mrc.results import Result
from mrc.trace import PrefixTrace, Provenance, Trace
from mrc.trace.parquet import write_pieces
from mrc.trace.types import TraceTotals
from mrc.warnings import ResultWarning

if TYPE_CHECKING:
    from mrc.generators.fitting.calibrate import FitErrors

_OTHER_FORMATS = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".yaml", ".yml", ".gz", ".zst")


class Written(Result):
    """What `synth` wrote."""

    output: str
    #: None where the rows are a real trace's own, with sharing laid over them.
    recipe: Document | None
    #: None if only a recipe was written.
    trace: TraceTotals | None
    #: How far a fitted recipe's trace is from the real one, before any option changed it.
    fit: "FitErrors | None"
    warnings: tuple[ResultWarning, ...]


class _Draft(NamedTuple):
    """A recipe to generate from, or else the finished rows of a prefix trace."""

    origin: str
    document: Document | None = None
    rows: pa.Table | None = None
    provenance: Provenance = Provenance(format="synth")
    fit: "FitErrors | None" = None


def synthesize(options: SynthOptions) -> Trace | Written:
    recipe, like, output, save_recipe = options.recipe, options.like, options.output, options.save_recipe
    inputs = [recipe_file(source) for source in (recipe, options.arrivals) if isinstance(source, str | os.PathLike)]
    if like is not None:
        from mrc.ingest import input_paths

        inputs += input_paths(like)
    outputs = [check_output(path, inputs).resolve() for path in (output, save_recipe) if path is not None]
    if len(outputs) == 2 and outputs[0] == outputs[1]:
        raise MrcError(f"{output}: -o and --save-recipe name the same file.")
    suffix = Path(output or "").suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise MrcError(f"{output}: synth writes a trace as .parquet or a recipe as .toml, not {suffix}.")
    wants_trace = suffix != ".toml"
    overrides = options.part(Overrides)
    if like is not None:
        draft = _fit(like, recipe, overrides, needs_recipe=not wants_trace or save_recipe is not None)
    elif recipe is not None:
        document, origin = load_document(recipe)
        draft = _Draft(origin, overrides.applied_to(document, origin))
    else:
        raise MrcError("give a preset such as chat, a TOML recipe, or --like TRACE.")

    result = _result(draft, output, inputs, wants_trace=wants_trace)
    for path in filter(None, (save_recipe, None if wants_trace else output)):
        from mrc.generators.writing import recipe_toml  # Its library is slow to import.

        with atomic_output(path, inputs) as scratch:
            scratch.write_text(recipe_toml(draft.document or {}), encoding="utf-8")
    return result


def _result(draft: _Draft, output: str | None, inputs: list[Path], *, wants_trace: bool) -> Trace | Written:
    origin, document, rows, provenance, fit = draft
    recipe = parse_recipe(document, origin) if document else None
    trace_type, totals = recipe.trace_type if recipe else PrefixTrace, None
    if output is None:
        # Generated rows are valid by construction, so they are not checked again.
        return trace_type(whole_table(recipe, origin) if recipe else rows, provenance, origin)
    if wants_trace:
        totals = TraceTotals(kind=trace_type.kind, requests=0, duration_s=None)
        pieces = _totalled(tables(recipe, origin) if recipe else [rows], totals)
        write_pieces(pieces, trace_type.kind, provenance, output, inputs)
    return Written(output=output, recipe=document, trace=totals, fit=fit, warnings=provenance.coded_warnings)


def _fit(like: Any, donor: RecipeSource | None, overrides: Overrides, *, needs_recipe: bool) -> _Draft:
    # Only a fit needs the readers, the curves and SciPy's optimisers, which are slow to import.
    from mrc.generators.fitting.like import fit_with_warnings, fittable, has_paths, has_times, with_sharing
    from mrc.ingest import load

    loaded = load(like)
    real = fittable(loaded, overrides.rate)
    if not has_times(loaded):
        overrides = overrides.changed(rate=None)
    if donor is not None or not has_paths(real):
        document, origin = load_document(donor or "chat")
        sharing = Overrides(seed=overrides.seed, set=overrides.settings).applied_to(document, origin)
        real = with_sharing(real, parse_recipe(sharing, origin), origin)
        overrides = overrides.changed(set=None, model=None)
        if not needs_recipe and overrides == Overrides(seed=overrides.seed):
            return _Draft(real.origin, rows=real.table, provenance=real.provenance)
    fitted, warnings = fit_with_warnings(real)
    origin = f"the recipe fitted to {real.origin}"
    provenance = Provenance(format="synth", estimated=real.provenance.estimated, warnings=tuple(warnings))
    return _Draft(origin, overrides.applied_to(fitted.document, origin), provenance=provenance, fit=fitted.errors)


def _totalled(pieces: Iterable[pa.Table], totals: TraceTotals) -> Iterator[pa.Table]:
    first_s = None
    for piece in pieces:
        totals["requests"] += len(piece)
        if "time_s" in piece.column_names:
            first_s = piece["time_s"][0].as_py() if first_s is None else first_s
            totals["duration_s"] = piece["time_s"][-1].as_py() - first_s
        for column in ("input_tokens", "output_tokens", "size_bytes"):
            if column in piece.column_names:
                totals[column] = (totals.get(column) or 0) + pc.sum(piece[column]).as_py()
        yield piece
