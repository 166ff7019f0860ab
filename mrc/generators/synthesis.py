"""`mrc synth`: generate a trace from a recipe, which may be fitted to a real trace."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mrc.errors import MrcError
from mrc.files import PathLike, atomic_output, check_output
from mrc.generators.generate import tables, whole_table
from mrc.generators.keys import Document
from mrc.generators.overrides import Overrides
from mrc.generators.recipe import parse_recipe
from mrc.generators.sources import RecipeSource, load_document, recipe_file
from mrc.options.commands import SynthOptions
from mrc.trace import PrefixTrace, Provenance, Trace
from mrc.trace.parquet import write_pieces

_OTHER_FORMATS = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".yaml", ".yml", ".gz", ".zst")


@dataclass(frozen=True)
class Written:
    """What `synth` wrote."""

    output: str
    #: None where the rows are a real trace's own, with sharing laid over them.
    recipe: Document | None
    #: The kind and totals of the trace. None if only a recipe was written.
    trace: dict[str, Any] | None
    #: How far a fitted recipe's trace is from the real one, before any option changed it.
    fit: dict[str, float] | None
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"warnings": list(self.warnings)}


@dataclass(frozen=True)
class _Draft:
    """A recipe to generate from, or else the finished rows of a prefix trace."""

    origin: str
    document: Document | None = None
    rows: pa.Table | None = None
    provenance: Provenance = field(default_factory=lambda: Provenance(format="synth"))
    fit: dict[str, float] | None = None

    def _pieces(self) -> tuple[type[Trace], Iterable[pa.Table]]:
        if self.document is None:
            return PrefixTrace, [self.rows]
        recipe = parse_recipe(self.document, self.origin)
        return recipe.trace_type, tables(recipe, self.origin)

    def trace(self) -> Trace:
        # Generated rows are valid by construction, so they are not checked again.
        if self.document is None:
            return PrefixTrace(self.rows, self.provenance, self.origin)
        recipe = parse_recipe(self.document, self.origin)
        return recipe.trace_type(whole_table(recipe, self.origin), self.provenance, self.origin)

    def write_trace(self, output: PathLike, inputs: list[Path]) -> dict[str, Any]:
        trace_type, pieces = self._pieces()
        totals = {"kind": trace_type.kind}
        write_pieces(_totalled(pieces, totals), trace_type.kind, self.provenance, output, inputs)
        return totals

    def write_recipe(self, output: PathLike, inputs: list[Path]) -> None:
        from mrc.generators.writing import recipe_toml  # Its library is slow to import.

        assert self.document is not None
        with atomic_output(output, inputs) as scratch:
            scratch.write_text(recipe_toml(self.document), encoding="utf-8")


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

    if output is None:
        result: Trace | Written = draft.trace()
    else:
        totals = draft.write_trace(output, inputs) if wants_trace else None
        result = Written(str(output), draft.document, totals, draft.fit, draft.provenance.warnings)
    for path in (save_recipe, None if wants_trace else output):
        if path is not None:
            draft.write_recipe(path, inputs)
    return result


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


def _totalled(pieces: Iterable[pa.Table], totals: dict[str, Any]) -> Iterator[pa.Table]:
    first_s = None
    for piece in pieces:
        totals["requests"] = totals.get("requests", 0) + len(piece)
        totals["duration_s"] = None
        if "time_s" in piece.column_names:
            first_s = piece["time_s"][0].as_py() if first_s is None else first_s
            totals["duration_s"] = piece["time_s"][-1].as_py() - first_s
        for column in ("input_tokens", "output_tokens", "size_bytes"):
            if column in piece.column_names:
                totals[column] = totals.get(column, 0) + pc.sum(piece[column]).as_py()
        yield piece
