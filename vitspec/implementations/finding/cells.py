"""Read a notebook's code cells as Python, without IPython's own syntax."""

import ast
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

from vitspec.compat import warnings_ignored
from vitspec.errors import VitspecError, one_line
from vitspec.locations import shown_path

SUFFIX = ".ipynb"

_IPYTHON = re.compile(r"\s*([%!?]|(pip|conda|cd|ls)\s|[\w, ]+=\s*[%!]|[\w.*]+\?\??\s*$)")
_AROUND_PYTHON = re.compile(r"\s*%%(time|capture|prun)\b")  # other cell magics hold another language, or a file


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
        sources = [cell.source if cell.cell_type == "code" else "" for cell in notebook.cells]
    except (OSError, ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise VitspecError(
            f"{shown_path(str(path))} is no whole notebook: {one_line(error)[:200]}. Save it again from Jupyter."
        ) from None
    return [cell for number, source in enumerate(sources, 1) for cell in _parsed(f"{path}:cell {number}", source)]


def remember(filename: str, source: str) -> None:
    """For tracebacks, locations and `inspect`. With no time of change, the entry is never taken to be stale."""
    linecache.cache[filename] = len(source), None, [f"{line}\n" for line in source.split("\n")], filename


def _parsed(filename: str, source: str) -> Iterator[Cell]:
    """A line is taken for IPython's only once Python has refused it, since `% 2` may go on from the line before."""
    source = source.replace("\r\n", "\n")
    remember(filename, source)
    if source.lstrip().startswith("%%") and not _AROUND_PYTHON.match(source):
        return
    lines = dedent(source).split("\n")
    while True:
        try:
            with warnings_ignored():
                yield Cell(filename, ast.parse("\n".join(lines), filename))
            return
        except (SyntaxError, ValueError) as error:
            # An open quote in a shell line may be noticed only later.
            refused = getattr(error, "lineno", None) or len(lines)
            place = next((n for n in reversed(range(min(refused, len(lines)))) if _IPYTHON.match(lines[n])), None)
            if place is None and re.search(r"^\s*class\s", source, re.MULTILINE):
                raise VitspecError(
                    f"There is a syntax error at {shown_path(filename)}:{refused}: {error.args[0]}. Correct it first."
                ) from None
            if place is None:
                return  # it cannot have run in Jupyter either
            goes_on, lines[place] = lines[place].endswith("\\"), re.sub(r"\S.*", "pass", lines[place], count=1)
            while goes_on and (place := place + 1) < len(lines):
                goes_on, lines[place] = lines[place].endswith("\\"), ""
