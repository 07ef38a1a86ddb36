"""An option is declared once, and reaches the settings from every place that its declaration names."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest
import tomli_w
from typer import Typer
from typer.main import get_command

import vitspec
from vitspec import api
from vitspec.cli import app
from vitspec.cli.common import with_options
from vitspec.config import settings as declarations
from vitspec.config.options import apply, as_pytest_flags, from_command_line, from_keywords
from vitspec.config.project import load_project
from vitspec.config.settings import ALL_OPTIONS, MODEL_OPTIONS, Settings

FUNCTIONS = [name for name in vitspec.__all__ if name in vars(api) and inspect.isfunction(vars(api)[name])]
# These keywords have the name of an option, but the function takes them for itself: a model, or a checkpoint to load.
OWN_KEYWORDS = {
    "assert_conforms": {"like"},
    "to_reference": {"weights", "weights_key"},
    "from_pretrained": {"weights", "weights_key"},
}


def keywords_of(function):
    parameters = inspect.signature(getattr(api, function)).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def offered_in(function):
    return [option for option in MODEL_OPTIONS.values() if function in option.functions]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_signature_has_exactly_the_options_that_name_its_function(function):
    every = {option.keyword for option in ALL_OPTIONS.values()}
    spelt_out = (keywords_of(function).keys() & every) - OWN_KEYWORDS.get(function, set())
    assert spelt_out == {option.keyword for option in offered_in(function)}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_signature_has_no_defaults_of_its_own(function):
    assert from_keywords(function, keywords_of(function)) == Settings()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_refuses_a_wrong_value_for_each_of_its_options(function):
    models = ["unloaded.py"] * (2 if function == "assert_equivalent" else 1)
    for option in offered_in(function):
        with pytest.raises(vitspec.VitspecError, match=re.escape(f"The options: {option.key} must be ")):
            getattr(api, function)(*models, **{option.keyword: object()})


def test_declarations_name_only_what_exists():
    commands = get_command(app).commands
    for option in ALL_OPTIONS.values():
        assert set(option.functions) <= set(FUNCTIONS) and set(option.commands) <= set(commands), option.key
        assert option.help is not None or not option.commands, option.key
        assert option.belongs_to in (None, *MODEL_OPTIONS), option.key
    for name, order in vars(declarations).items():
        if name.endswith("_ORDER"):
            assert set(order.split()) <= set(ALL_OPTIONS), name


def test_the_docs_have_a_row_for_each_option():
    page = (Path(__file__).parents[2] / "docs/gate.md").read_text(encoding="utf-8")
    table = page.partition("| `[tool.vitspec]` | flag |")[2].partition("\n\n")[0]
    rows = dict(re.findall(r"^\| `([a-z-]+)[^|]*\| *(?:`([a-z-]+))?", table, re.MULTILINE))
    flags = {key: option.pytest_flag if option.help else "" for key, option in ALL_OPTIONS.items()}
    del flags["overrides"]  # it has a section of its own
    assert rows == flags | {"implementations": "--impl"}


def test_flags_pyproject_and_keywords_give_the_same_settings(repo, pytestconfig):
    (repo / "w.pt").touch()
    typed = """
        --arg depth=2 --vit-arg pool=mean --call-arg mode=1 --call c.py:f --accept stem=ours --examples 3 --seed 0
        --device meta --strict --options --input 3,8,8 --time-limit 30 --vit-memory-limit 1.5 --in-process
        --weights w.pt --weights-key ema --like other.py
    """
    table = {
        "arguments": {"depth": 2, "pool": "mean"},
        "call-arguments": {"mode": 1},
        "call": "c.py:f",
        "accept": {"stem": "ours"},
        "examples": 3,
        "seed": 0,
        "device": "meta",
        "strict": True,
        "options": True,
        "input": [3, 8, 8],
        "time-limit": 30,
        "memory-limit": 1.5,
        "in-process": True,
        "weights": "w.pt",
        "weights-key": "ema",
        "like": "other.py",
    }
    (repo / "pyproject.toml").write_text(tomli_w.dumps({"tool": {"vitspec": table}}))
    expected = load_project().settings("any", {})
    unchanged = {field.name for field in fields(Settings) if getattr(expected, field.name) == field.default}
    assert unchanged & {MODEL_OPTIONS[key].field_name for key in table} == {"seed"}

    given = flags_given_to_check(typed.split())
    assert apply(Settings(seed=7), from_command_line(None, given)) == expected

    parsed = pytestconfig._parser.parse_known_args(as_pytest_flags(given))
    again = {flag: getattr(parsed, f"vit_{flag.replace('-', '_')}") for flag in given}
    assert apply(Settings(seed=7), from_command_line(None, again)) == expected

    keywords = {MODEL_OPTIONS[key].keyword: value for key, value in table.items()} | {"weights": Path("w.pt")}
    in_python = from_keywords("assert_conforms", keywords_of("assert_conforms") | keywords)
    assert apply(in_python, {"like": "other.py"}) == expected


def test_a_flag_that_was_left_out_changes_nothing():
    assert from_command_line(None, flags_given_to_check([])) == {}


def test_other_weights_do_not_keep_the_key_of_the_earlier_ones():
    shared = Settings(weights="a.pt", weights_key="ema")
    assert apply(shared, {"seed": 1}).weights_key == "ema"
    assert apply(shared, {"weights": "b.pt"}).weights_key is None
    assert apply(shared, {"weights": "b.pt", "weights-key": "model"}).weights_key == "model"


def flags_given_to_check(words):
    received = {}

    def check(given):
        received.update(given)

    command = Typer(add_completion=False)
    command.command()(with_options(check))
    command(words, standalone_mode=False)
    return received
