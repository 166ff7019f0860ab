"""Bring corrections.toml up to date after a change to the timing model: `python -m tests.release.correct`.

It rewrites only the figures that the file lists. Others that moved are printed, to be mended or added with a reason.
"""

import contextlib
import json
import math
import sys
import tempfile
import tomllib
from pathlib import Path

import tomlkit

from tests.release import surface

PATH = surface.HERE.resolve() / "corrections.toml"


def read_corrections():
    return tomllib.loads(PATH.read_text(), parse_float=lambda text: None if text == "nan" else float(text))


def as_toml(value):
    return math.nan if value is None else float(f"{value:.11g}") if isinstance(value, float) else value


def moved_figures(release, corrections):
    """(case, path, today's values) of those that are neither as recorded nor as corrected."""
    runs = json.loads((release / "runs.json").read_text())
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(surface.copy_files(release, Path(scratch))):
        for case, words in surface.command_lines(release).items():
            if figures := runs[case].get("figures", {}) | corrections.get(case, {}):
                for path, values in surface.values_at(surface.run_command(words)[1], figures).items():
                    if not surface.agree(figures[path], values):
                        yield case, path, list(map(as_toml, values))


def correct():
    document, unexplained = tomlkit.parse(PATH.read_text()), []
    for release in surface.releases():
        corrections = read_corrections().get(release.name, {})
        for case, path, values in moved_figures(release.resolve(), corrections):
            if path in corrections.get(case, {}):
                document[release.name][case][path] = values
            else:
                unexplained.append(f"{case}.{json.dumps(path)} = {tomlkit.item(values).as_string()}")
    PATH.write_text(tomlkit.dumps(document))
    return "\n".join(unexplained) or None


if __name__ == "__main__":
    sys.exit(correct())
