"""Results for GitHub Actions: annotations on the faulty lines, and a step summary."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

from vitspec.reporting.narrative import NOT_LOOKED_AT, Label, error_text, narrate, not_looked_at, reason, totals
from vitspec.reporting.terminal import plain, render, told
from vitspec.results import Location, Result

_LEVELS = {Label.ERROR: "error", Label.FAIL: "error", Label.WAIVED: "notice", Label.ACCEPTED: "notice"}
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
    """Yield the workflow commands. If a level has more than GitHub shows, its last annotation lists those left over."""
    by_model = [list(_annotations_of(result, workspace, flags)) for result in results]
    for level in ("error", "warning", "notice"):
        ranked = _ranked(by_model, level)
        if len(ranked) > _MOST_ANNOTATIONS:
            ranked, rest = ranked[: _MOST_ANNOTATIONS - 1], ranked[_MOST_ANNOTATIONS - 1 :]
            lines = [f"GitHub shows only {_MOST_ANNOTATIONS} of a kind. The log has these too:"]
            lines += [annotation.title for annotation in rest]
            ranked.append(_Annotation(level, f"vitspec has {len(rest)} more findings", "\n".join(lines)))
        for annotation in ranked:
            yield annotation.command()


def _ranked(by_model: Sequence[Sequence[_Annotation]], level: str) -> list[_Annotation]:
    """Order the annotations of one level. A model's first finding is its cause, so it goes before any second one."""
    numbered: list[tuple[int, _Annotation]] = []
    for of_one_model in by_model:
        of_level = [annotation for annotation in of_one_model if annotation.level == level]
        numbered += enumerate(of_level)
    numbered.sort(key=lambda pair: pair[0])
    return [annotation for _, annotation in numbered]


def _annotations_of(result: Result, workspace: Path, flags: Sequence[str]) -> Iterator[_Annotation]:
    for item in narrate(result, flags):
        level = _LEVELS.get(item.label, "warning")
        if item.label is Label.UNVERIFIED and result.verdict == "unverified":
            level = "error"  # it is what fails the step
        title = f"{item.label.value} {item.title}"
        if result.error is None:
            title += f" ({result.impl})"
        details = [f"{caption}: {text}" for caption, text in item.details]
        for finding in item.findings:
            lines = [finding.seen, finding.expected]
            if finding.origin:
                lines.append(f"Comes from {finding.origin}: {finding.origin.source}")
            message = "\n".join(filter(None, [*lines, *details]))
            yield _Annotation(level, title, message, _position(finding.location, workspace))


def without_commands(text: str) -> str:
    """Wrap a text for the log, so that none of its lines is taken for a workflow command."""
    token = uuid4().hex
    return f"::stop-commands::{token}\n{text}\n::{token}::"


def step_summary(results: Sequence[Result], flags: Sequence[str] = ()) -> str:
    """Write Markdown that fits into what is left of the step's summary. It says what it has no room for.

    The table comes before any model's findings, and a model that does not pass before one that does.
    """
    room = _room_in_summary() - _CLOSING_BYTES
    head = "## vitspec\n\n| Model | Verdict | Worst error | Cause or variants |\n|---|---|---|---|\n"
    total = f"\n{totals(results)}\n" if len(results) > 1 else ""
    room -= _size(head + total)
    urgent = sorted(range(len(results)), key=lambda index: results[index].verdict == "pass")
    rows = [_row(result) for result in results]
    stories = [_story(result, flags) for result in results]
    lacking = []
    for kind, texts in (("rows", rows), ("findings", stories)):
        dropped = 0
        for index in urgent:
            if not texts[index] or _size(texts[index]) <= room:
                room -= _size(texts[index])
            else:
                texts[index] = ""
                dropped += 1
        if dropped:
            lacking.append(f"the {kind} of {dropped} of the models")
    closing = ""
    if lacking:
        closing = f"\nGitHub takes 1 MiB of summary, so this lacks {' and '.join(lacking)}. The log has them all.\n"
    summary = "".join([head, *rows, total, *stories, closing, "\n"])
    return summary if _size(summary) <= _room_in_summary() else ""


def _room_in_summary() -> int:
    """Count the bytes that the summary can still take. The step's earlier commands have written to the same file."""
    path = os.environ.get("GITHUB_STEP_SUMMARY", "")
    used = os.path.getsize(path) if os.path.isfile(path) else 0
    return _MOST_SUMMARY_BYTES - used


def _size(text: str) -> int:
    return len(text.replace("\n", os.linesep).encode(errors="backslashreplace"))


def _row(result: Result) -> str:
    verdict = f"{_MARKS[result.verdict]} {result.verdict}"
    return f"| {_inline(result.impl)} | {verdict} | {error_text(result.max_error)} | {_inline(reason(result))} |\n"


def _story(result: Result, flags: Sequence[str]) -> str:
    parts = [render(part).rstrip() for part in told(result, flags)]
    unseen = not_looked_at(result)
    if unseen:
        parts.append(render(plain(f"{NOT_LOOKED_AT}: {unseen}")))
    story = "\n\n".join(parts)
    if not story:
        return ""
    fence = "```"
    while fence in story:
        fence += "`"
    return f"\n### {_inline(result.impl)}\n\n{fence}text\n{story}\n{fence}\n"


def _position(location: Location | None, workspace: Path) -> dict[str, str]:
    """Give an annotation its file and line. GitHub wants a path from the top of the repository."""
    if location is None:
        return {}
    file, in_cell = re.subn(r":cell \d+$", "", location.file)
    path, workspace = Path(file).resolve(), workspace.resolve()
    if not path.is_relative_to(workspace):
        return {}
    position = {"file": path.relative_to(_checkout(path, workspace)).as_posix()}
    if not in_cell:  # a line of a cell is no line of the notebook's file
        position["line"] = str(location.line)
    return position


def _checkout(path: Path, workspace: Path) -> Path:
    """Find the outermost git checkout around a file. It may lie in a folder of the workspace."""
    for folder in reversed(path.parents):
        if folder.is_relative_to(workspace) and (folder / ".git").exists():
            return folder
    return workspace


def _escape_data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _escape_property(text: str) -> str:
    return _escape_data(text).replace(":", "%3A").replace(",", "%2C")


def _inline(text: str) -> str:
    """Write Markdown that shows exactly this text. Any ASCII punctuation may be escaped with a backslash."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(text.split()))
