"""Find the top-level statement that makes a module a script, and say how to guard it."""

import ast
import linecache
from collections.abc import Iterable

from vitspec.locations import Line, is_projects, locate, place_in_words
from vitspec.results import Location


def statement_to_guard(lines: Iterable[Line]) -> Location | None:
    """Return the top-level statement that is running, in the innermost of the project's modules being imported.

    The lines run from the inside out.
    """
    for code, line in lines:
        file = code.co_filename
        if code.co_name == "<module>" and is_projects(file):
            return locate(file, _start_of_statement(file, line), "<module>")
    return None


def _start_of_statement(file: str, line: int) -> int:
    """Return the first line of the top-level statement that holds this line."""
    try:
        statements = ast.parse("".join(linecache.getlines(file))).body
    except SyntaxError:  # the file has changed since it ran
        return line
    starts = [statement.lineno for statement in statements if statement.lineno <= line]
    return max(starts, default=line)


def guard_advice(statement: Location | None) -> str:
    if statement is None:
        return 'Put script code under `if __name__ == "__main__":`.'
    place = place_in_words(statement)
    return f'Put the statement{place}, and the script code around it, under `if __name__ == "__main__":`.'
