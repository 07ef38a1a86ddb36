"""Results as self-contained pages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from vitspec.catalogue import CLAUSES
from vitspec.folding import by_part, fold_roles
from vitspec.reporting import figures
from vitspec.reporting.diagram import diagram
from vitspec.reporting.narrative import error_text, narrate, overview, reason, totals
from vitspec.results import ModelSummary, Result

MOST_ILLUSTRATED = 20  # models; plots for each of a sweep's hundreds would take minutes and tens of megabytes
_MARKS = {"passed": "✓", "failed": "✗", "warned": "!", "unverified": "?", "waived": "w", "not-applicable": "–"}


@dataclass(frozen=True)
class Plots:
    errors: str | None = None
    pixels: str | None = None
    attention: str | None = None
    windows: str | None = None


def html_report(results: Sequence[Result], flags: Sequence[str] = ()) -> str:
    """Make one page for these results. Of a sweep, the models that fail get plots first, and those that pass last."""
    illustrated = sorted(results, key=lambda result: (result.verdict != "fail", result.verdict == "pass"))
    plots = {result.impl: _plots(result.summary) for result in illustrated[:MOST_ILLUSTRATED]}
    stories = {result.impl: narrate(result, flags) for result in results}
    return _environment().get_template("report.html").render(results=results, stories=stories, plots=plots)


def html_index(results: Sequence[Result], pages: Mapping[str, str]) -> str:
    """Make the page that lists the models. `pages` has the address of each model's own page."""
    return _environment().get_template("index.html").render(results=results, pages=pages)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("vitspec.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = (by_part, diagram, error_text, fold_roles, overview, reason, totals)
    environment.filters |= {helper.__name__: helper for helper in helpers}
    environment.globals.update(clauses=CLAUSES, marks=_MARKS)
    return environment


def _plots(summary: ModelSummary) -> Plots:
    errors = pixels = attention = windows = None
    if any(stage.error is not None for stage in summary.stages):
        errors = figures.error_by_stage(summary.stages, summary.diverges)
    if summary.pixel_tokens:
        pixels = figures.pixels_by_token(summary.pixel_tokens)
    if summary.attention:
        attention = figures.attention_side_by_side(summary.attention)
    if summary.windows:
        windows = figures.windows_by_block(summary.windows)
    return Plots(errors, pixels, attention, windows)
