"""Check the options of a run, whether they come from pyproject.toml, a command line or a call."""

import ast
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, suggestion


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and 2 <= len(value) <= 4 and all(map(_is_count, value))


def is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def is_table(value: Any) -> bool:
    return isinstance(value, Mapping)


# For each key: what it accepts, and how to say so.
Rules = Mapping[str, tuple[Callable[[Any], bool], str]]
OPTIONS: Rules = {
    "arguments": (is_table, "a table of constructor arguments"),
    "call-arguments": (is_table, "a table of further arguments of forward"),
    "call": (lambda value: is_text(value) or callable(value), 'a function, such as "checks.py:call"'),
    "waive": (is_table, "a table from clause ids to reasons"),
    "accept": (is_table, "a table from the names of opaque parts to reasons"),
    "examples": (_is_count, "a whole number above 0"),
    "seed": (lambda value: type(value) is int and 0 <= value < 2**32, "a whole number from 0 to 4294967295"),
    "device": (is_text, 'the name of a device, such as "cuda"'),
    "strict": (_is_flag, "true or false"),
    "input": (_is_shape, "two to four sizes above 0, such as channels, height, width"),
    "time-limit": (_is_amount, "a number of seconds above 0"),
    "memory-limit": (_is_amount, "a number of GB above 0"),
    "in-process": (_is_flag, "true or false"),
    "like": (is_text, 'the name of a model, such as "solution.py"'),
    "options": (_is_flag, "true or false"),
    "weights": (is_text, "the name of a checkpoint"),
    "weights-key": (is_text, 'a key in the checkpoint, such as "model_ema"'),
}


def validate(table: Mapping[str, Any], where: str, rules: Rules = OPTIONS) -> None:
    for key, value in table.items():
        if key not in rules:
            hint = suggestion(key, rules) or f" The keys are {', '.join(rules)}."
            raise VitspecError(f"{where}: unknown key {key!r}.{hint}")
        accepts, expected = rules[key]
        if not accepts(value):
            raise VitspecError(f"{where}: {key} must be {expected}, not {value!r}.")
    for clause, reason in _reasons(table.get("waive", {})).items():
        if clause not in CLAUSES:
            hint = suggestion(clause, CLAUSES) or f" The clauses are {', '.join(CLAUSES)}."
            raise VitspecError(f"{where}: cannot waive {clause!r}, which is not a clause.{hint}")
        if not is_text(reason):
            raise VitspecError(f'{where}: a waiver needs a reason, as in "{clause}" = "the weights were trained so".')
    for path, reason in _reasons(table.get("accept", {})).items():
        if not (is_text(path) and is_text(reason)):
            raise VitspecError(
                f'{where}: accepting a part needs its name and a reason, as in "stem" = "tested elsewhere".'
            )


def check_weights(path: str | os.PathLike[str] | None, key: str | None) -> None:
    if path is None and key is not None:
        raise VitspecError("--weights-key chooses among the weights in a checkpoint. Give one with --weights FILE.")
    if path is not None and not os.path.exists(path):
        raise VitspecError(f"There is no checkpoint {path}.")


def check_tolerance(tolerance: Any) -> None:
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise VitspecError(f"The tolerance must be a number from 0 up, such as 1e-2, not {tolerance!r}.")


def apply(settings: Settings, table: Mapping[str, Any]) -> Settings:
    """Lay validated options over settings. Arguments, waivers and accepted parts add to those already there."""
    return replace(
        settings,
        arguments={**settings.arguments, **table.get("arguments", {})},
        call_arguments={**settings.call_arguments, **table.get("call-arguments", {})},
        call=table.get("call", settings.call),
        waivers={**settings.waivers, **_reasons(table.get("waive", {}))},
        accept={**settings.accept, **_reasons(table.get("accept", {}))},
        examples=table.get("examples", settings.examples),
        seed=table.get("seed", settings.seed),
        device=table.get("device", settings.device),
        strict=table.get("strict", settings.strict),
        input_shape=tuple(table["input"]) if "input" in table else settings.input_shape,
        time_limit=table.get("time-limit", settings.time_limit),
        memory_limit=table.get("memory-limit", settings.memory_limit),
        in_process=table.get("in-process", settings.in_process),
        like=table.get("like", settings.like),
        options=table.get("options", settings.options),
        weights=table.get("weights", settings.weights),
        weights_key=table.get("weights-key", None if "weights" in table else settings.weights_key),
    )


def from_command_line(assignments: Iterable[str] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Validated options from the texts of `--vit-arg` and the other flags, of which None means not given."""
    table = {key: value for key, value in given.items() if value is not None}
    if "input" in table:
        table["input"] = _literal(table["input"])
    if "accept" in table:
        table["accept"] = dict(map(_acceptance, table["accept"]))
    if "call-arg" in table:
        table["call-arguments"] = dict(map(_assignment, table.pop("call-arg")))
    table["arguments"] = dict(map(_assignment, assignments or ()))
    validate(table, "The command line")
    return table


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise VitspecError(f"The command line: an argument is written KEY=VALUE, as in depth=2, not {text!r}.")
    return key.strip(), _literal(value)


def _acceptance(text: str) -> tuple[str, str]:
    path, _, reason = text.partition("=")
    if not (path.strip() and reason.strip()):
        raise VitspecError(
            f'The command line: a part is accepted with PATH=REASON, as in "stem=tested elsewhere", not {text!r}.'
        )
    return path.strip(), reason.strip()


def _literal(text: str) -> Any:
    # As the text "false", a flag written the way pyproject.toml spells it would be true.
    if text in ("true", "false"):
        return text == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError):
        return text


def _reasons(table: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads an unquoted `scaling.attention = ...` as a table within a table."""
    reasons: dict[str, Any] = {}
    for key, value in table.items():
        nested = is_table(value) and value
        reasons |= {f"{key}.{name}": reason for name, reason in _reasons(value).items()} if nested else {key: value}
    return reasons
