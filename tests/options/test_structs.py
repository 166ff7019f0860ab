import dataclasses
import inspect
import math
import pickle
import pydoc
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner

import mrc
from mrc.api.commands import command as api_command
from mrc.catalog.system import System
from mrc.cli import COMMANDS
from mrc.cli.commands import command as cli_command
from mrc.options import kinds
from mrc.options.commands import PlanOptions
from mrc.options.structs import ListOption, Option, Options, option


class Pacing(Options):
    pause_s: Option[float] = option(kinds.duration(), "How long to wait.", alias="pause", default=2.0)
    burst: Option[int] = option(kinds.whole(1, 9), "Requests at once.", default=1)


class Load(Pacing):
    name: Option[str] = option(kinds.text(), "What to call it.", kw_only=False, is_argument=True)
    tenants: ListOption[str] = option(kinds.listed(), "Whose traffic.", default=())
    warm: Option[bool] = option(kinds.SWITCH, "Start warm.", default=True)


@api_command(Load)
def load(options):
    """Make load."""
    return options


@cli_command("load", Load)
def load_command(options, as_json):
    """Make load."""
    click.echo(load(**options).to_dict())


def test_one_declaration_gives_the_keyword_the_flag_and_the_key():
    expected = {"name": "a", "tenants": ("x", "y"), "warm": False, "pause_s": 90.0, "burst": 1}
    by_keyword = load("a", pause="1.5m", tenants=["x", "y"], warm=False, burst=None)
    assert by_keyword.to_dict() == expected
    assert CliRunner().invoke(load_command, by_keyword.to_arguments()).output == f"{expected}\n"
    for pause in ({"Pause": "90s"}, {"pause_s": 90}):
        assert (
            Load(**Load.read_table({"name": "a", "tenants": "x, y", "warm": False} | pause, "f")).to_dict() == expected
        )


def test_and_the_help():
    assert str(inspect.signature(load)) == "(name, *, tenants=None, warm=True, pause=2.0, burst=1)"
    assert "pause: How long to wait. [default: 2]" in pydoc.render_doc(load)
    assert "How long to wait. [default: 2]" in CliRunner().invoke(load_command, "--help").output


def test_and_the_check_which_names_the_flag_or_the_file():
    with pytest.raises(mrc.MrcError, match="--burst must be a whole number from 1 to 9, not 10"):
        load("a", burst=10)
    with pytest.raises(mrc.MrcError, match=r"f\.toml: burst must be a whole number from 1 to 9, not 1\.5"):
        Load.read_table({"burst": 1.5}, "f.toml")
    with pytest.raises(mrc.MrcError, match="pause is given twice"):
        Load.read_table({"pause": 1, "pause_s": 2}, "f.toml")


@pytest.mark.parametrize("error", [TypeError, mrc.MrcError])
def test_a_misspelt_keyword_is_refused_with_the_nearest(error):
    with pytest.raises(error, match="Did you mean 'tenants'"):
        load("a", tenant="x")


def test_python_values_are_taken_as_they_come():
    options = load(Path("a"), burst=np.int64(3), tenants=(name for name in ["x,y", Path("z,w")]))
    assert (options.name, options.burst, options.tenants) == ("a", 3, ("x", "y", "z,w"))
    assert options.changed(burst=None).tenants == options.tenants


def test_a_part_has_only_what_was_given_and_a_struct_does_not_change():
    options = load("a", pause=2, warm=False)
    assert options.part(Pacing).given == {"pause": 2}
    assert options.changed_flags() == ["--name", "--warm"]
    assert options.changed(pause_s=None).given == {"name": "a", "warm": False}
    assert pickle.loads(pickle.dumps(options)) == options != options.changed(burst=2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.burst = 2


def test_a_mapping_gives_pairs_only_to_an_option_that_takes_pairs():
    options = PlanOptions("t", policy={"lru": 1, "arc": 2}, price={"dram": 2.5})
    assert (options.policy, options.price) == (("lru", "arc"), ("dram=2.5",))


def declared():
    structs = [System, *(command.struct for command in COMMANDS)]
    return {entry: struct for struct in structs for entry in struct.declared.values()}


def is_numeric(entry):
    annotation = str(entry.group.__annotations__[entry.field])
    return ("[int" in annotation or "[float" in annotation) and entry.kind is not kinds.OBJECT


@pytest.mark.parametrize("entry", list(filter(is_numeric, declared())), ids=lambda entry: entry.keyword)
def test_every_number_has_a_range(entry):
    for value in (-1, 1e30, 10**30, "1e30", math.nan, math.inf, "many", [-1]):
        with pytest.raises(mrc.MrcError):
            entry.kind.read(value, entry.flag)
    try:
        entry.kind.read(0, entry.flag)
    except mrc.MrcError:
        # What may not be zero is divided by, so it may not be next to zero either.
        with pytest.raises(mrc.MrcError):
            entry.kind.read(1e-30, entry.flag)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_a_command_and_its_function_have_the_same_options(command):
    function = getattr(mrc, {"list": "list_names"}.get(command.name, command.name.replace("-", "_")))
    keywords, flags = set(inspect.signature(function).parameters), {parameter.name for parameter in command.params}
    python_only = {"progress", "routed_model", "stop", "on_listening"} | (
        {"system"} if command.name == "plan" else set()
    )
    assert keywords - python_only == flags - {"json"}
