"""Read a notebook's code cells as Python. Magics that may bear on a model become calls, and the rest `pass`."""

import ast
import linecache
import re
from collections.abc import Iterator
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

_IPYTHON = re.compile(r"\s*([%!?]|(pip|conda|cd|ls|mkdir|cp|mv|rm|cat)\s|[\w, ]+=\s*[%!]|[\w.*]+\?\??\s*$)")
_AROUND_PYTHON = re.compile(r"\s*%%(time|timeit|capture|prun)\b")  # other cell magics hold another language, or a file
_WRITES_FILE = re.compile(r"\s*%%(?:writefile|file) +([^-\s]\S*) *\n")


@dataclass(frozen=True)
class Cell:
    filename: str  # "/path/notebook.ipynb:cell 3", so that a location reads "notebook.ipynb:cell 3:12"
    tree: ast.Module


def read_cells(path: Path) -> list[Cell]:
    """Cells count from 1, text cells included."""
    import nbformat

    try:
        with warnings_ignored():
            notebook = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
        sources = [_code_of(cell) for cell in notebook.cells]
    except Exception as error:  # nbformat meets odd JSON with errors of every kind, AssertionError too
        raise VitspecError(
            f"{shown_path(str(path))} is no whole notebook: {one_line(error)[:200]}. Save it again from Jupyter."
        ) from None
    return [cell for number, source in enumerate(sources, 1) for cell in _parsed(f"{path}:cell {number}", source)]


def _code_of(cell: Any) -> str:
    if cell.cell_type not in ("code", "markdown", "raw"):
        raise ValueError(f"a cell has the type {cell.cell_type!r}")
    is_skipped = cell.cell_type != "code" or SKIP_TAG in cell.get("metadata", {}).get("tags", ())
    return "" if is_skipped else cell.source.replace("\r\n", "\n")


def remember(filename: str, source: str) -> None:
    """For tracebacks, locations and `inspect`. With no time of change, the entry is never taken to be stale."""
    linecache.cache[filename] = len(source), None, [f"{line}\n" for line in source.split("\n")], filename


def _parsed(filename: str, source: str) -> Iterator[Cell]:
    """A line is taken for IPython's only once Python has refused it, since `% 2` may go on from the line before."""
    remember(filename, source)
    if written := _WRITES_FILE.match(source):
        source = f"{IPYTHON}.writefile({written[1]!r}, {source[written.end() :]!r})"
    if source.lstrip().startswith("%%") and not _AROUND_PYTHON.match(source):
        return
    lines = dedent(source).split("\n")
    while True:
        try:
            with warnings_ignored():
                yield Cell(filename, ast.parse("\n".join(lines), filename))
            return
        except (RecursionError, MemoryError):
            raise VitspecError(f"{shown_path(filename)} is nested too deeply for Python. Split it up.") from None
        except (SyntaxError, ValueError) as error:
            # An open quote in a shell line may be noticed only later.
            refused = getattr(error, "lineno", None) or len(lines)
            place = next((n for n in reversed(range(min(refused, len(lines)))) if _IPYTHON.match(lines[n])), None)
            if place is None and re.search(r"^\s*class\s", source, re.MULTILINE):
                raise VitspecError(
                    f"There is a syntax error at {shown_path(filename)}:{refused}: {error.args[0]}. Correct it first."
                ) from None
            if place is None:
                yield Cell(filename, _in_doubt(lines))
                return
            goes_on, lines[place] = lines[place].endswith("\\"), _translated(lines[place])
            goes_on = goes_on and not lines[place].endswith("\\")  # what `%time` times is Python
            while goes_on and (place := place + 1) < len(lines):
                goes_on, lines[place] = lines[place].endswith("\\"), ""


def _in_doubt(lines: list[str]) -> ast.Module:
    """A cell that is no Python here may have run elsewhere. Its plain lines become statements that always fail."""
    body: list[ast.stmt] = []
    for number, line in enumerate(lines):
        if re.match(r"(?!(import|from|def|class)\s)\w", line):
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings_ignored():
                body += ast.increment_lineno(ast.parse(f"if {IPYTHON}.unparsed(): {line}"), number).body
    return ast.Module(body, [])


def _translated(line: str) -> str:
    """A line of IPython's as Python. The result is never taken for IPython's again, unless it is shorter."""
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
