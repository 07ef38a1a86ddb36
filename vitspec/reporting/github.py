"""Results for GitHub Actions: annotations on the faulty lines, and a step summary."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from uuid import uuid4

from vitspec.reporting.narrative import error_text, narrate, reason, totals
from vitspec.reporting.terminal import render, told
from vitspec.results import Location, Result

_LEVELS = {"ERROR": "error", "FAIL": "error", "WAIVED": "notice", "ACCEPTED": "notice"}
_MARKS = {"pass": "✅", "fail": "❌", "unverified": "❔", "error": "💥"}


def annotations(results: Sequence[Result], workspace: Path, flags: Sequence[str] = ()) -> Iterator[str]:
    for result in results:
        for item in narrate(result, flags):
            blocks = item.label == "UNVERIFIED" and result.verdict == "unverified"
            level = "error" if blocks else _LEVELS.get(item.label, "warning")
            details = [f"{caption}: {text}" for caption, text in item.details]
            for finding in item.findings:
                title = f"{item.label} {item.title}" + (f" ({result.impl})" if result.error is None else "")
                properties = {**_position(finding.location, workspace), "title": title}
                written = ",".join(f"{key}={_escape_property(value)}" for key, value in properties.items())
                origin = f"Comes from {finding.origin}: {finding.origin.source}" if finding.origin else ""
                message = "\n".join(filter(None, [finding.seen, finding.expected, origin, *details]))
                yield f"::{level} {written}::{_escape_data(message)}"


def without_commands(text: str) -> str:
    """Text for the log, in which no line is taken for a workflow command."""
    token = uuid4().hex
    return f"::stop-commands::{token}\n{text}\n::{token}::"


def step_summary(results: Sequence[Result], flags: Sequence[str] = ()) -> str:
    lines = [
        "## vitspec",
        "",
        "| Model | Verdict | Worst error | Cause or variants |",
        "|---|---|---|---|",
    ]
    for result in results:
        verdict = f"{_MARKS[result.verdict]} {result.verdict}"
        lines.append(
            f"| {_inline(result.impl)} | {verdict} | {error_text(result.max_error)} | {_inline(reason(result))} |"
        )
    if len(results) > 1:
        lines += ["", totals(results)]
    for result in results:
        if story := "\n\n".join(render(part).rstrip() for part in told(result, flags)):
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", story)), default=0))
            lines += ["", f"### {_inline(result.impl)}", "", f"{fence}text", story, fence]
    return "\n".join(lines) + "\n\n"


def _position(location: Location | None, workspace: Path) -> dict[str, str]:
    """GitHub wants a path from the top of the repository, wherever the step runs."""
    file, in_cell = re.subn(r":cell \d+$", "", location.file) if location else ("", 0)
    if location is None or not (path := Path(file).resolve()).is_relative_to(workspace.resolve()):
        return {}
    # A line of a cell is no line of the notebook's file.
    return {"file": path.relative_to(workspace.resolve()).as_posix()} | (
        {} if in_cell else {"line": str(location.line)}
    )


def _escape_data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _escape_property(text: str) -> str:
    return _escape_data(text).replace(":", "%3A").replace(",", "%2C")


def _inline(text: str) -> str:
    """Markdown that shows exactly this text: any ASCII punctuation may be escaped with a backslash."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(text.split()))
