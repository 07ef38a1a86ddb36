"""What `describe` shows, in a terminal or a notebook."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from vitspec.folding import by_part, fold_roles
from vitspec.reporting.narrative import error_text, file_line, overview, shape_text
from vitspec.reporting.terminal import captioned, plain, render, told
from vitspec.results import Facts, PartReport, Result

_NOTEBOOK_WIDTH = 110


@dataclass(frozen=True, repr=False)
class Description:
    result: Result

    @property
    def architecture(self) -> Facts:
        """The recovered architecture as flat facts; empty if it was not recovered."""
        return self.result.summary.architecture

    @property
    def parts(self) -> tuple[PartReport, ...]:
        """The model's parts, in the order of the forward pass. Each has a `name`, `kind`, `status`, `module` and
        `location`.
        """
        return self.result.summary.parts

    def __rich__(self) -> RenderableType:
        return Group(*self._sections())

    def __repr__(self) -> str:
        return render(self)

    def _repr_html_(self) -> str:
        console = Console(file=io.StringIO(), record=True, width=_NOTEBOOK_WIDTH, force_jupyter=False)
        console.print(self)
        return console.export_html(inline_styles=True, code_format='<pre style="line-height:1.3">{code}</pre>')

    def _sections(self) -> Iterator[RenderableType]:
        summary = self.result.summary
        yield plain(self.result.impl, "bold")
        yield from captioned(overview(self.result))
        yield Text()

        parts = []
        for part in summary.parts:
            parts.append((part.name, part.kind, part.status, part.module, file_line(part.location), part.reason))
        yield from _table(("Part", "Kind", "Status", "Module", "Line", "Why"), parts)
        yield from _table(("Of", "Architecture"), by_part(summary.architecture).items())

        stages = []
        for stage in summary.stages:
            stages.append((stage.name, shape_text(stage.shape), error_text(stage.error), file_line(stage.location)))
        yield from _table(("Stage", "Shape", "Error", "Line"), stages)
        yield from _table(("Parameter", "Role"), fold_roles(summary.roles).items())

        findings = list(told(self.result, flags=None))
        yield from findings or [Text("No findings at this size.")]


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[RenderableType]:
    """Lay out a table with a blank line after it, or nothing if it has no rows."""
    columns = [Column(header, overflow="fold", no_wrap=header == headers[0]) for header in headers]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*[plain(str(cell)) for cell in row])
    return [table, Text()] if table.row_count else []
