"""Read a notebook's code cells as Python. Magics that may bear on a model become calls, and the rest `pass`."""

import ast
import linecache
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent
from typing import Any

from vitspec.compat import warnings_ignored
from vitspec.errors import VitspecError, one_line
from vitspec.locations import shown_path

SUFFIX = ".ipynb"
SKIP_TAG = "skip-execution"  # as `jupyter execute` knows it
IPYTHON = "_ipython"  # the global through which a translated magic reaches `running._Magics`

_IPYTHON_LINE = re.compile(r"\s*([%!?]|(pip|conda|cd|ls|mkdir|cp|mv|rm|cat)\s|[\w, ]+=\s*[%!]|[\w.*]+\?\??\s*$)")
_AROUND_PYTHON = re.compile(r"\s*%%(time|timeit|capture|prun)\b")  # other cell magics hold another language, or a file
_WRITES_FILE = re.compile(r"\s*%%(?:writefile|file) +([^-\s]\S*) *\n")
_DEFINES_A_CLASS = re.compile(r"^\s*class\s", re.MULTILINE)
_PLAIN_LINE = re.compile(r"(?!(import|from|def|class)\s)\w")


@dataclass(frozen=True)
class Cell:
    filename: str  # "/path/notebook.ipynb:cell 3", so that a location reads "notebook.ipynb:cell 3:12"
    tree: ast.Module


def read_cells(path: Path) -> list[Cell]:
    """Return the cells of a notebook, parsed. They count from 1, text cells included."""
    import nbformat

    try:
        with warnings_ignored():
            notebook = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
        sources = [_code_of(cell) for cell in notebook.cells]
    except Exception as error:  # nbformat meets odd JSON with errors of every kind, AssertionError too
        raise VitspecError(
            f"{shown_path(str(path))} is no whole notebook: {one_line(error)[:200]}. Save it again from Jupyter."
        ) from None
    cells = []
    for number, source in enumerate(sources, 1):
        filename = f"{path}:cell {number}"
        remember(filename, source)
        tree = _parse_cell(filename, source)
        if tree is not None:
            cells.append(Cell(filename, tree))
    return cells


def _code_of(cell: Any) -> str:
    if cell.cell_type not in ("code", "markdown", "raw"):
        raise ValueError(f"a cell has the type {cell.cell_type!r}")
    if cell.cell_type != "code" or SKIP_TAG in cell.get("metadata", {}).get("tags", ()):
        return ""
    return cell.source.replace("\r\n", "\n")


def remember(filename: str, source: str) -> None:
    """Keep the source of code that is in no file, for tracebacks, locations and `inspect`."""
    lines = [f"{line}\n" for line in source.split("\n")]
    changed_at = None  # so the entry is never taken to be stale
    linecache.cache[filename] = len(source), changed_at, lines, filename


def _parse_cell(filename: str, source: str) -> ast.Module | None:
    """Parse a cell, translating IPython's lines one by one. Return None for a cell in another language.

    A line is taken for IPython's only once Python has refused it, since `% 2` may go on from the line before.
    """
    written = _WRITES_FILE.match(source)
    if written:
        source = f"{IPYTHON}.writefile({written[1]!r}, {source[written.end() :]!r})"
    if source.lstrip().startswith("%%") and not _AROUND_PYTHON.match(source):
        return None
    lines = dedent(source).split("\n")
    while True:
        try:
            with warnings_ignored():
                return ast.parse("\n".join(lines), filename)
        except (RecursionError, MemoryError):
            raise VitspecError(f"{shown_path(filename)} is nested too deeply for Python. Split it up.") from None
        except (SyntaxError, ValueError) as error:
            refused = getattr(error, "lineno", None) or len(lines)
            index = _last_ipython_line(lines[:refused])  # an open quote in a shell line may be noticed only later
            if index is not None:
                _translate_in_place(lines, index)
            elif _DEFINES_A_CLASS.search(source):
                raise VitspecError(
                    f"There is a syntax error at {shown_path(filename)}:{refused}: {error.args[0]}. Correct it first."
                ) from None
            else:
                return _in_doubt(lines)


def _last_ipython_line(lines: list[str]) -> int | None:
    for index in reversed(range(len(lines))):
        if _IPYTHON_LINE.match(lines[index]):
            return index
    return None


def _translate_in_place(lines: list[str], index: int) -> None:
    """Translate a line of IPython's, and blank those that continue it after a backslash. Line numbers are kept."""
    is_continued = lines[index].endswith("\\")
    lines[index] = _translated(lines[index])
    if lines[index].endswith("\\"):  # what `%time` times is Python
        return
    while is_continued and index + 1 < len(lines):
        index += 1
        is_continued = lines[index].endswith("\\")
        lines[index] = ""


def _in_doubt(lines: list[str]) -> ast.Module:
    """Turn the plain lines of a cell that is no Python here into statements that always fail.

    The cell may have run elsewhere, so what it would have changed cannot be trusted.
    """
    body: list[ast.stmt] = []
    for index, line in enumerate(lines):
        if _PLAIN_LINE.match(line):
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings_ignored():
                tree = ast.parse(f"if {IPYTHON}.unparsed(): {line}")
                body += ast.increment_lineno(tree, index).body
    return ast.Module(body, [])


def _translated(line: str) -> str:
    """Return a line of IPython's as Python. The result is never taken for IPython's again, unless it is shorter."""
    code = line.lstrip()
    indent = line[: len(line) - len(code)]
    if timed := re.fullmatch(r"([\w, ]+=\s*)?%(?:time|timeit|prun)\s+([^-\s].*)", code):
        return f"{indent}{timed[1] or ''}{timed[2]}"
    if assigned := re.match(r"(\w[\w, ]*)=\s*[%!]", code):
        return f"{indent}{assigned[1]}= {IPYTHON}.output()"
    if script := re.match(r"%run\s+(?:-i\s+)?(\S+)", code):
        return f"{indent}{IPYTHON}.run({script[1]!r})"
    if variable := re.fullmatch(r"%(?:set_)?env\s+(\w+)\s*[= ]\s*(.*)", code):
        return f"{indent}{IPYTHON}.environ[{variable[1]!r}] = {variable[2].strip()!r}"
    if folder := re.fullmatch(r"%?cd\s+(.+)", code):
        return f"{indent}{IPYTHON}.chdir({folder[1].strip()!r})"
    return f"{indent}pass"
