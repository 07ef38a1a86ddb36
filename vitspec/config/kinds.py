"""The kinds of value that options take: what each accepts, and how it is typed on a command line."""

import ast
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from vitspec.catalogue import CLAUSES
from vitspec.errors import VitspecError, suggestion


class PathTo(Enum):
    """What a text points to. In pyproject.toml, such a path starts at the project's root."""

    CODE = auto()
    FILE = auto()


@dataclass(frozen=True)
class ValueKind:
    accepts: Callable[[Any], bool]
    expected: str  # ends the sentence "KEY must be ..."
    flag_type: type = str  # `bool` for a flag that takes no value, and `list` for one that may be repeated
    parse: Callable[[Any], Any] | None = None  # from what a flag gave to what pyproject.toml would hold
    normalise: Callable[[Any], Any] | None = None  # from an accepted value to what `Settings` holds
    check_entry: Callable[[Any, Any], None] | None = None  # raises VitspecError for a wrong entry of a table
    path_to: PathTo | None = None


def is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def is_table(value: Any) -> bool:
    return isinstance(value, Mapping)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_seed(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**32


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _is_switch(value: Any) -> bool:
    return isinstance(value, bool)


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and 2 <= len(value) <= 4 and all(map(_is_count, value))


def _is_function(value: Any) -> bool:
    return is_text(value) or callable(value)


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_text, value))


def _is_table_of_tables(value: Any) -> bool:
    return is_table(value) and all(map(is_table, value.values()))


def _parse_literal(text: str) -> Any:
    # As the text "false", a flag written the way pyproject.toml spells it would be true.
    if text in ("true", "false"):
        return text == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError):
        return text


def _parse_assignments(texts: Iterable[str]) -> dict[str, Any]:
    arguments = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key.strip() and equals):
            raise VitspecError(f"an argument is written KEY=VALUE, as in depth=2, not {text!r}.")
        arguments[key.strip()] = _parse_literal(value)
    return arguments


def _parse_accepted_parts(texts: Iterable[str]) -> dict[str, str]:
    reasons = {}
    for text in texts:
        path, _, reason = text.partition("=")
        if not (path.strip() and reason.strip()):
            raise VitspecError(f'a part is accepted with PATH=REASON, as in "stem=tested elsewhere", not {text!r}.')
        reasons[path.strip()] = reason.strip()
    return reasons


def _with_dotted_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested tables, since TOML reads an unquoted `scaling.attention = ...` as a table within a table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if is_table(value) and value:
            for inner_key, inner_value in _with_dotted_keys(value).items():
                flat[f"{key}.{inner_key}"] = inner_value
        else:
            flat[key] = value
    return flat


def _check_waiver(clause: Any, reason: Any) -> None:
    if clause not in CLAUSES:
        hint = suggestion(clause, CLAUSES) or f" The clauses are {', '.join(CLAUSES)}."
        raise VitspecError(f"cannot waive {clause!r}, which is not a clause.{hint}")
    if not is_text(reason):
        raise VitspecError(f'a waiver needs a reason, as in "{clause}" = "the weights were trained so".')


def _check_accepted_part(path: Any, reason: Any) -> None:
    if not (is_text(path) and is_text(reason)):
        raise VitspecError('accepting a part needs its name and a reason, as in "stem" = "tested elsewhere".')


def text(expected: str, path_to: PathTo | None = None) -> ValueKind:
    return ValueKind(is_text, expected, path_to=path_to)


def amount(unit: str) -> ValueKind:
    return ValueKind(_is_amount, f"a number of {unit} above 0", flag_type=float)


def assignments(expected: str) -> ValueKind:
    return ValueKind(is_table, expected, flag_type=list, parse=_parse_assignments)


SWITCH = ValueKind(_is_switch, "true or false", flag_type=bool)
COUNT = ValueKind(_is_count, "a whole number above 0", flag_type=int)
SEED = ValueKind(_is_seed, "a whole number from 0 to 4294967295", flag_type=int)
SHAPE = ValueKind(
    _is_shape, "two to four sizes above 0, such as channels, height, width", parse=_parse_literal, normalise=tuple
)
FUNCTION = ValueKind(_is_function, 'a function, such as "checks.py:call"', path_to=PathTo.CODE)
NAMES = ValueKind(_is_list_of_names, 'a list of names, such as ["mypkg.vit"]', flag_type=list)
WAIVERS = ValueKind(
    is_table, "a table from clause ids to reasons", normalise=_with_dotted_keys, check_entry=_check_waiver
)
ACCEPTED_PARTS = ValueKind(
    is_table,
    "a table from the names of opaque parts to reasons",
    flag_type=list,
    parse=_parse_accepted_parts,
    normalise=_with_dotted_keys,
    check_entry=_check_accepted_part,
)
OVERRIDES = ValueKind(
    _is_table_of_tables, 'one table for each implementation, such as [tool.vitspec.overrides."mypkg.vit"]'
)
