"""Results for GitHub Actions: annotations on the faulty lines, and a step summary."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from uuid import uuid4

from vitspec.reporting.narrative import NOT_LOOKED_AT, error_text, narrate, not_looked_at, reason, totals
from vitspec.reporting.terminal import plain, render, told
from vitspec.results import Location, Result

_LEVELS = {"ERROR": "error", "FAIL": "error", "WAIVED": "notice", "ACCEPTED": "notice"}
_MARKS = {"pass": "✅", "fail": "❌", "unverified": "❔", "error": "💥"}
# GitHub's limits for one step. It drops further annotations and characters without a word, and a larger summary whole.
_MOST_ANNOTATIONS = 10  # of each level
_MOST_CHARACTERS = 4096  # of one annotation
_MOST_SUMMARY_BYTES = 2**20
_CLOSING_BYTES = 200  # kept for the line that says what was left out


@dataclass(frozen=True)
class _Annotation:
    level: str
    title: str
    message: str
    position: dict[str, str] = field(default_factory=dict)

    def command(self) -> str:
        properties = {**self.position, "title": self.title}
        written = ",".join(f"{key}={_escape_property(value)}" for key, value in properties.items())
        message = self.message
        if len(message) > _MOST_CHARACTERS:
            ending = "\n... The log has the rest."
            message = message[: _MOST_CHARACTERS - len(ending)] + ending
        return f"::{self.level} {written}::{_escape_data(message)}"


def annotations(results: Sequence[Result], workspace: Path, flags: Sequence[str] = ()) -> Iterator[str]:
    """The workflow commands. If a level has more than GitHub shows, its last annotation lists those left over."""
    by_model = [list(_annotations_of(result, workspace, flags)) for result in results]
    for level in ("error", "warning", "notice"):
        of_level = [[annotation for annotation in own if annotation.level == level] for own in by_model]
        # Each model's first finding is its cause, so it goes before any model's second.
        ranked = [annotation for rank in zip_longest(*of_level) for annotation in rank if annotation]
        if len(ranked) > _MOST_ANNOTATIONS:
            ranked, rest = ranked[: _MOST_ANNOTATIONS - 1], ranked[_MOST_ANNOTATIONS - 1 :]
            lines = [f"GitHub shows only {_MOST_ANNOTATIONS} of a kind. The log has these too:"]
            lines += [annotation.title for annotation in rest]
            ranked.append(_Annotation(level, f"vitspec has {len(rest)} more findings", "\n".join(lines)))
        for annotation in ranked:
            yield annotation.command()


def _annotations_of(result: Result, workspace: Path, flags: Sequence[str]) -> Iterator[_Annotation]:
    for item in narrate(result, flags):
        blocks = item.label == "UNVERIFIED" and result.verdict == "unverified"
        level = "error" if blocks else _LEVELS.get(item.label, "warning")
        details = [f"{caption}: {text}" for caption, text in item.details]
        title = f"{item.label} {item.title}" + (f" ({result.impl})" if result.error is None else "")
        for finding in item.findings:
            origin = f"Comes from {finding.origin}: {finding.origin.source}" if finding.origin else ""
            message = "\n".join(filter(None, [finding.seen, finding.expected, origin, *details]))
            yield _Annotation(level, title, message, _position(finding.location, workspace))


def without_commands(text: str) -> str:
    """Text for the log, in which no line is taken for a workflow command."""
    token = uuid4().hex
    return f"::stop-commands::{token}\n{text}\n::{token}::"


def step_summary(results: Sequence[Result], flags: Sequence[str] = ()) -> str:
    """Markdown that fits into what is left of the step's summary. It says what it has no room for.

    The table comes before any model's findings, and a model that does not pass before one that does.
    """
    room = _room_in_summary() - _CLOSING_BYTES
    head = "## vitspec\n\n| Model | Verdict | Worst error | Cause or variants |\n|---|---|---|---|\n"
    total = f"\n{totals(results)}\n" if len(results) > 1 else ""
    room -= _size(head + total)
    urgent = sorted(range(len(results)), key=lambda index: results[index].verdict == "pass")
    rows, stories = list(map(_row, results)), [_story(result, flags) for result in results]
    lacking = []
    for kind, texts in (("rows", rows), ("findings", stories)):
        dropped = 0
        for index in urgent:
            if not texts[index] or _size(texts[index]) <= room:
                room -= _size(texts[index])
            else:
                texts[index], dropped = "", dropped + 1
        if dropped:
            lacking.append(f"the {kind} of {dropped} of the models")
    closing = ""
    if lacking:
        closing = f"\nGitHub takes 1 MiB of summary, so this lacks {' and '.join(lacking)}. The log has them all.\n"
    summary = "".join([head, *rows, total, *stories, closing, "\n"])
    return summary if _size(summary) <= _room_in_summary() else ""


def _room_in_summary() -> int:
    """The step's earlier commands have written to the same file."""
    path = os.environ.get("GITHUB_STEP_SUMMARY", "")
    return _MOST_SUMMARY_BYTES - (os.path.getsize(path) if os.path.isfile(path) else 0)


def _size(text: str) -> int:
    return len(text.replace("\n", os.linesep).encode(errors="backslashreplace"))


def _row(result: Result) -> str:
    verdict = f"{_MARKS[result.verdict]} {result.verdict}"
    return f"| {_inline(result.impl)} | {verdict} | {error_text(result.max_error)} | {_inline(reason(result))} |\n"


def _story(result: Result, flags: Sequence[str]) -> str:
    parts = [render(part).rstrip() for part in told(result, flags)]
    if unseen := not_looked_at(result):
        parts.append(render(plain(f"{NOT_LOOKED_AT}: {unseen}")))
    story = "\n\n".join(parts)
    if not story:
        return ""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", story)), default=0))
    return f"\n### {_inline(result.impl)}\n\n{fence}text\n{story}\n{fence}\n"


def _position(location: Location | None, workspace: Path) -> dict[str, str]:
    """GitHub wants a path from the top of the repository, wherever the step runs."""
    if location is None:
        return {}
    file, in_cell = re.subn(r":cell \d+$", "", location.file)
    path, workspace = Path(file).resolve(), workspace.resolve()
    if not path.is_relative_to(workspace):
        return {}
    # The checkout may lie in a folder of the workspace.
    inside = [folder for folder in reversed(path.parents) if folder.is_relative_to(workspace)]
    top = next((folder for folder in inside if (folder / ".git").exists()), workspace)
    position = {"file": path.relative_to(top).as_posix()}
    if not in_cell:  # a line of a cell is no line of the notebook's file
        position["line"] = str(location.line)
    return position


def _escape_data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _escape_property(text: str) -> str:
    return _escape_data(text).replace(":", "%3A").replace(",", "%2C")


def _inline(text: str) -> str:
    """Markdown that shows exactly this text: any ASCII punctuation may be escaped with a backslash."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(text.split()))
