"""Find the top-level statement that makes a module a script, and say how to guard it."""

import ast
import linecache
from collections.abc import Iterable

from vitspec.locations import Line, is_installed, is_users, locate, place_in_words
from vitspec.results import Location


def statement_to_guard(lines: Iterable[Line]) -> Location | None:
    """The top-level statement that is running, in the innermost of the project's modules that is being imported.

    The lines run from the inside out.
    """
    for code, line in lines:
        file = code.co_filename
        if code.co_name == "<module>" and is_users(file) and not is_installed(file):
            try:
                starts = [node.lineno for node in ast.parse("".join(linecache.getlines(file))).body]
            except SyntaxError:  # the file has changed since it ran
                starts = []
            return locate(file, max((start for start in starts if start <= line), default=line), "<module>")
    return None


def guard_advice(statement: Location | None) -> str:
    if statement is None:
        return 'Put script code under `if __name__ == "__main__":`.'
    place = place_in_words(statement)
    return f'Put the statement{place}, and the script code around it, under `if __name__ == "__main__":`.'
