"""Check the options of a run and lay them over settings, whether they come from pyproject.toml, flags or keywords.

Each source is first turned into a *table*: a mapping from keys to values, as `[tool.vitspec]` would hold them.
"""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from vitspec.config.kinds import PathTo, is_table
from vitspec.config.settings import ALL_OPTIONS, MODEL_OPTIONS, RunOption, Settings
from vitspec.errors import VitspecError, suggestion

# What argparse or typer made of each flag, by its name without `--vit-`. None stands for one that was not given.
GivenFlags = Mapping[str, Any]


def validate(table: Mapping[str, Any], where: str, options: Mapping[str, RunOption] = MODEL_OPTIONS) -> None:
    """Raise VitspecError for the first wrong key or value. `where` opens its message."""
    with _errors_from(where):
        for key, value in table.items():
            if key not in options:
                hint = suggestion(key, options) or f" The keys are {', '.join(options)}."
                raise VitspecError(f"unknown key {key!r}.{hint}")
            kind = options[key].kind
            if not kind.accepts(value):
                raise VitspecError(f"{key} must be {kind.expected}, not {value!r}.")
        for key, option in options.items():
            if key in table and option.kind.check_entry is not None:
                for name, entry in _normalised(option, table[key]).items():
                    option.kind.check_entry(name, entry)


def apply(settings: Settings, table: Mapping[str, Any]) -> Settings:
    """Lay a validated table over settings. An option that is itself a table adds to the entries already there."""
    changed: dict[str, Any] = {}
    for key, option in MODEL_OPTIONS.items():
        if key in table:
            before, value = getattr(settings, option.field_name), _normalised(option, table[key])
            changed[option.field_name] = {**before, **value} if is_table(before) else value
        elif option.belongs_to in table:
            changed[option.field_name] = getattr(Settings(), option.field_name)
    return replace(settings, **changed)


def from_command_line(assignments: Iterable[str] | None, given: GivenFlags) -> dict[str, Any]:
    """Make a validated table of the flags that concern one model.

    `assignments` are further constructor arguments, written KEY=VALUE, such as those for one side of a diff.
    """
    if assignments:
        flag = MODEL_OPTIONS["arguments"].flag
        given = {**given, flag: [*(given.get(flag) or ()), *assignments]}
    table = {}
    with _errors_from("The command line"):
        for key, option in MODEL_OPTIONS.items():
            value = given.get(option.flag)
            if value is not None:
                table[key] = value if option.kind.parse is None else option.kind.parse(value)
    validate(table, "The command line")
    return table


def as_pytest_flags(given: GivenFlags, options: Iterable[RunOption] = ALL_OPTIONS.values()) -> list[str]:
    """Spell the flags that were given as pytest takes them, in the order of `options`."""
    words = []
    for option in options:
        value = given.get(option.flag)
        if value is None or value is False:
            continue
        if option.kind.flag_type is bool:
            words.append(option.pytest_flag)
        elif option.kind.flag_type is list:
            words += [f"{option.pytest_flag}={item}" for item in value]
        else:
            words.append(f"{option.pytest_flag}={value}")
    return words


def from_keywords(function: str, keywords: Mapping[str, Any]) -> Settings:
    """Make checked settings of the options among the arguments of a function of api.py. None means not given."""
    table = {}
    for key, option in MODEL_OPTIONS.items():
        if function not in option.functions:
            continue
        value = keywords[option.keyword]
        if option.kind.path_to is PathTo.FILE and isinstance(value, os.PathLike):
            value = os.fspath(value)
        if value is not None:
            table[key] = value
    validate(table, "The options")
    settings = apply(Settings(), table)
    check_weights(settings.weights, settings.weights_key)
    return settings


def check_weights(path: str | os.PathLike[str] | None, key: str | None) -> None:
    if path is None and key is not None:
        raise VitspecError("--weights-key chooses among the weights in a checkpoint. Give one with --weights FILE.")
    if path is not None and not os.path.exists(path):
        raise VitspecError(f"There is no checkpoint {path}.")


def check_tolerance(tolerance: Any) -> None:
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise VitspecError(f"The tolerance must be a number from 0 up, such as 1e-2, not {tolerance!r}.")


def _normalised(option: RunOption, value: Any) -> Any:
    return value if option.kind.normalise is None else option.kind.normalise(value)


@contextmanager
def _errors_from(where: str) -> Iterator[None]:
    """Put the source of the options in front of the message of any VitspecError."""
    try:
        yield
    except VitspecError as error:
        raise VitspecError(f"{where}: {error}") from None
