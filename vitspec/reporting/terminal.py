"""Results as text for a terminal. Users' words go in as `Text`, never as markup."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from textwrap import shorten

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from vitspec.reporting.narrative import (
    NOT_LOOKED_AT,
    SELECTED_HOLD,
    Item,
    Label,
    error_text,
    is_partial,
    narrate,
    not_looked_at,
    overview,
    reason,
    totals,
)
from vitspec.results import Location, Result

_VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "error": "bold red", "unverified": "bold yellow"}
_LABEL_STYLES = {  # the other labels are yellow
    Label.ERROR: "bold red",
    Label.FAIL: "bold red",
    Label.WAIVED: "bold cyan",
    Label.ACCEPTED: "bold cyan",
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CAPTION = 14  # columns
_PROGRESS_REASON = 100  # characters; the summary has the whole of it


def render(renderable: RenderableType, width: int = 120, colour: bool = False) -> str:
    text = io.StringIO()
    console = Console(file=text, width=width, color_system="standard" if colour else None, force_jupyter=False)
    # Soft wrapping leaves a long replay command on one line, where it can be copied.
    console.print(renderable, soft_wrap=True)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def plain(text: str, style: str = "") -> Text:
    """Make a text that cannot move the cursor or change the terminal's colours."""
    return Text(_CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text), style)


def summary(results: Sequence[Result], flags: Sequence[str] | None = (), verbose: bool = False) -> RenderableType:
    """Lay out the end of a run: all about its one model, or else each model's findings and a table of verdicts."""
    if len(results) == 1:
        (result,) = results
        rows = captioned({"Model": result.impl, **overview(result)})
        return Group(_verdict(result), Text(), *told(result, flags, verbose), *rows)
    parts: list[RenderableType] = [plain(totals(results), "bold"), Text()]
    for result in results:
        story = list(told(result, flags, verbose))
        unseen = not_looked_at(result)
        if verbose and unseen:
            story += captioned({NOT_LOOKED_AT: f"{unseen}\n"})
        if story:
            parts += [plain(f"--- {result.impl} ---", "bold"), *story]
    return Group(*parts, _sweep_table(results))


def told(result: Result, flags: Sequence[str] | None, verbose: bool = True) -> Iterator[Text]:
    """Yield a paragraph for each item of a result. Unless `verbose`, brief warnings share one, a line each."""
    brief = []
    for item in narrate(result, flags):
        if item.is_brief and not verbose:
            brief.append(_in_a_line(item))
        else:
            yield item_text(item)
    if brief:
        yield Text("\n").join([*brief, Text()])
    if result.notes:
        yield plain("".join(f"Note: {note}\n" for note in result.notes))


def item_text(item: Item) -> Text:
    lines = []
    for finding, following in zip_longest(item.findings, item.findings[1:]):
        location = finding.location
        lines.append(_heading(item, _place(location)))
        if location and location.source:
            lines.append(plain(f"    {location.source}", "cyan"))
        if finding.origin:
            lines.append(plain(f"  Comes from{_place(finding.origin)}"))
            lines.append(plain(f"    {finding.origin.source}", "cyan"))
        advice = finding.expected
        if following and following.expected == advice:
            advice = ""  # it is given once, after the last finding that it is for
        lines += [plain(f"  {line}") for line in f"{finding.seen}\n{advice}".splitlines() if line]
    lines += [plain(f"  {caption}: {text}") for caption, text in item.details]
    return Text("\n").join([*lines, Text()])


def progress(result: Result, done: int, total: int) -> Text:
    """Write the line that a sweep prints when one of its models has been judged."""
    why = ""
    if result.verdict != "pass":
        why = shorten(reason(result), _PROGRESS_REASON, placeholder=" ...")
    count = f"[{done:>{len(str(total))}}/{total}] "
    verdict = Text(f"{result.verdict:<10}", _VERDICT_STYLES[result.verdict])
    return Text.assemble(count, verdict, " ", plain(" ".join(result.impl.split())), plain(f"  {why}", "dim"))


def captioned(rows: Mapping[str, str]) -> list[Text]:
    """Write a line for each row, with the texts in a column beside the captions."""
    return [plain(f"{caption:<{_CAPTION}}{text}") for caption, text in rows.items()]


def verdict_line(verdict: Text, why: str = "") -> Text:
    return Text.assemble(f"{'Verdict':<{_CAPTION}}", verdict, why)


def _heading(item: Item, rest: str) -> Text:
    label = Text(item.label.value, _LABEL_STYLES.get(item.label, "bold yellow"))
    return Text.assemble(label, " ", plain(item.title, "bold"), plain(rest))


def _place(location: Location | None) -> str:
    if location is None:
        return ""
    function = f" in {location.function}" if location.function else ""
    module = f" ({location.module})" if location.module else ""
    return f"   {location}{function}{module}"


def _in_a_line(item: Item) -> Text:
    first = item.findings[0]
    place = f"   {first.location}" if first.location else ""
    return _heading(item, f"{place}   {' '.join(first.seen.split())}")


def _verdict(result: Result) -> Text:
    why = SELECTED_HOLD if is_partial(result) else result.cause or ""
    return verdict_line(Text(result.verdict.upper(), _VERDICT_STYLES[result.verdict]), f"  {why}")


def _sweep_table(results: Sequence[Result]) -> Table:
    table = Table(
        Column("Model", overflow="fold"),
        Column("Verdict", min_width=10),
        Column("Error", min_width=7),
        Column("Cause or variants", no_wrap=True, overflow="ellipsis", ratio=1, width=20),
        box=None,
        pad_edge=False,
        expand=True,
    )
    for result in results:
        verdict = Text(result.verdict, _VERDICT_STYLES[result.verdict])
        table.add_row(plain(result.impl), verdict, error_text(result.max_error), plain(reason(result)))
    return table
