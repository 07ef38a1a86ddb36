"""What `diff` and `convert` show."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from vitspec.naming import folded
from vitspec.port_results import (
    Comparison,
    Conversion,
    Difference,
    Effect,
    Mismatch,
    PartDifference,
    Place,
    Refusal,
    StageError,
)
from vitspec.reporting.narrative import error_text
from vitspec.reporting.terminal import captioned, plain, verdict_line

_MOST_MISMATCHES = 8  # a rounding touches every tensor
_IN_A_BLOCK = ("attn.maps", "attended", "output")
_COLUMN = 12  # characters, for one error in the table of stages
_COLOURS = {"equivalent": "green", "not equivalent": "red", "unverified": "yellow"}
_HARMLESS = {
    Effect.NONE: ("HARMLESS", "cyan", ["This changes no output that they share."]),
    Effect.REWRITE: ("REWRITE", "cyan", ["The weights make up for it: these parts give the same result."]),
}


def comparison_text(comparison: Comparison) -> RenderableType:
    """Lay out what `diff` found: the differences of architecture, of parts and of stages, and then the verdict."""
    texts: list[Text] = []
    for difference in comparison.differences:
        label, colour, after = _HARMLESS.get(difference.effect, ("DIFFERENCE", "red", []))
        texts += _difference(label, colour, difference, after)
    texts += _parts(comparison)
    texts += _mismatches(comparison.roundings)
    texts += _stage_table(comparison)

    remarks = [*comparison.unread, *comparison.doubts]
    remarks += [f"Note: {note}" for note in comparison.notes]
    remarks += _next_step(comparison)
    texts += [plain(f"{remark}\n") for remark in remarks]

    texts += _rows(_overview(comparison))
    verdict = Text(comparison.verdict.upper(), f"bold {_COLOURS[comparison.verdict]}")
    return Group(*texts, verdict_line(verdict))


def _overview(comparison: Comparison) -> dict[str, str]:
    rows = {"A": comparison.names[0], "B": comparison.names[1]}
    first, second = comparison.headlines
    if first == second:
        rows["Architecture"] = first
    else:
        rows["A is"], rows["B is"] = first, second
    rows["Weights"] = comparison.weights

    rewrites, others = [], []
    for difference in comparison.differences:
        if difference.effect is Effect.REWRITE:
            rewrites.append(difference.what)
        else:
            others.append(difference.what)
    rows["Rewrites"] = ", ".join(dict.fromkeys(rewrites))
    if others:
        rows["Differences"] = ", ".join(dict.fromkeys(others))
    elif comparison.outputs and not comparison.stages:
        rows["Differences"] = "not known"  # only the outputs were compared
    else:
        rows["Differences"] = "none"

    diverges, error = comparison.diverges, comparison.output_error
    if diverges:
        rows["Diverges at"] = f"{_name(diverges)}, by {_error(diverges.error)}"
    if error is not None:
        rows["Output error"] = f"{_error(error)} in {comparison.precision} (tolerance {comparison.tolerance:.2g})"
    return rows


def conversion_text(conversion: Conversion) -> RenderableType:
    """Lay out what `convert` wrote, after the warnings about what B computes differently."""
    texts: list[Text] = []
    for difference in conversion.warnings:
        texts += _difference("WARNING", "yellow", difference, _advice(difference, conversion.arguments.get(difference)))
    texts += [plain(f"Note: {note}\n") for note in conversion.notes]
    if conversion.is_blind:
        blind = "A returns the same for every image, as with a head of zeros, so the tokens after the last block"
        texts.append(plain(f"Note: {blind} were compared too. The error below is the larger of the two.\n"))

    error = f"{_error(conversion.error)} in float64"
    if conversion.matched_error is not None:
        error += f" as B stands, and {_error(conversion.matched_error)} once it is set as above"
    if conversion.is_adapted:
        error += " (against A with the same changes)"
    loads = "from_pretrained opens" if conversion.is_folder else "load with strict=True"
    rows = {
        "Weights": conversion.origin,
        "Wrote": f"{conversion.path}: {conversion.tensors} tensors in {conversion.dtype}, which {loads}",
        "Output error": error,
    }
    return Group(*texts, *_rows(rows))


def refusal_text(refusal: Refusal) -> RenderableType:
    """Lay out why `convert` wrote nothing."""
    texts: list[Text] = []
    for difference in refusal.obstacles:
        texts += _difference("REFUSED", "red", difference, [])
    texts += [plain(reason) for reason in refusal.reasons]
    closing = (
        "ERROR: B cannot express A, so nothing was written. Change B, or set its arguments with --arg-b KEY=VALUE."
    )
    return Group(*texts, plain(closing))


def _difference(label: str, colour: str, difference: Difference, after: Sequence[str]) -> Iterator[Text]:
    title = f"{difference.what}: {difference.a} in A, {difference.b} in B"
    yield Text.assemble(Text(label, f"bold {colour}"), " ", plain(title, "bold"))
    for place in difference.places:
        yield plain(f"  {place.part}")
        if difference.effect is not Effect.REWRITE:
            yield from _lines(place)
    for line in after:
        yield plain(f"  {line}")
    yield Text()


def _lines(place: Place) -> Iterator[Text]:
    for side, location in (("A", place.in_a), ("B", place.in_b)):
        if location:
            yield plain(f"    {side}  {location} in {location.function}")
            yield plain(f"         {location.source}", "cyan")


def _parts(comparison: Comparison) -> Iterator[Text]:
    """Show the first part that differs, with what follows from it, and any with wrong tensors. Name the others."""
    shown = [part for number, part in enumerate(comparison.parts) if number == 0 or part.mismatches]
    for part in shown:
        yield Text.assemble(Text("PART", "bold red"), " ", plain(f"{part.place.part} {_how_it_differs(part)}", "bold"))
        yield from _lines(part.place)
        later = comparison.consequences
        if part is shown[0] and later:
            span = f"`{later[0]}` differs" if len(later) == 1 else f"{len(later)} stages up to `{later[-1]}` differ"
            yield plain(f"  {span} only as a consequence.")
        yield from _mismatches(part.mismatches)
        if not part.mismatches:
            yield Text()
    others = [part.place.part for part in comparison.parts if part not in shown]
    if others:
        yield plain(f"{len(others)} more differ on the same input: {folded(others)}.\n")


def _how_it_differs(part: PartDifference) -> str:
    if part.is_bound:
        return "is the first whose result the other model does not compute"
    if part.error < math.inf:
        return f"differs by {_error(part.error)} on the same input"
    return "gives another shape"


def _next_step(comparison: Comparison) -> Iterator[str]:
    """Suggest a tolerance, with room for other images, but only where nothing else is known to be wrong."""
    error = comparison.output_error
    explained = f"The rounding of weights to {comparison.explained_by} explains the error."
    if comparison.is_tolerance_given or error is None or math.isinf(error):
        if comparison.explained_by:
            yield explained
        return
    flag = f"--tolerance {10.0 ** math.ceil(math.log10(max(2 * error, comparison.tolerance))):g}"
    if comparison.explained_by:
        yield f"{explained} To accept it, add {flag}."
    elif comparison.verdict == "unverified" and not comparison.is_blind:
        yield f"The outputs agree, but the parts could not be compared. To let the outputs decide, add {flag}."
    elif comparison.precision != "float64":
        yield "If a model is quantised, give the error that you accept with --tolerance X."


def _advice(difference: Difference, argument: str | None) -> list[str]:
    if difference.effect is Effect.OUTPUT:
        return ["The two models were compared on what they share."]
    lines = [f"The weights fit, but the outputs shift. Set the {difference.what} to {difference.a} in B."]
    if argument is None:
        return [*lines, "No constructor argument was found that does so: change the layers that B runs at these lines."]
    return [*lines, f"Build B with {argument}. Here, that is --arg-b {shlex.quote(argument)}"]


def _mismatches(found: Sequence[Mismatch]) -> Iterator[Text]:
    for mismatch in found[:_MOST_MISMATCHES]:
        title = f"{', '.join(mismatch.in_b) or 'a constant'} ({mismatch.role}) {mismatch.problem}"
        yield Text.assemble(Text("TENSOR", "bold red"), " ", plain(title))
        if mismatch.in_a:
            yield plain(f"  It should come from {', '.join(mismatch.in_a)}.")
        else:
            yield plain("  A has no tensor for it.")
    if len(found) > _MOST_MISMATCHES:
        yield Text(f"{len(found) - _MOST_MISMATCHES} more differ.")
    if found:
        yield Text()


def _stage_table(comparison: Comparison) -> Iterator[Text]:
    """Lay out the errors with a row for each block or other stage, but for rows that differ only as a consequence."""
    rows: dict[str, list[Text]] = {}
    telling = set()
    for stage in (*comparison.stages, *comparison.outputs):
        name = _name(stage)
        block = _block_of(name)
        row = block or name
        cells = rows.setdefault(row, [])
        if block is None:  # its one error goes in the last column
            cells += [Text(" " * _COLUMN) for _ in _IN_A_BLOCK[:-1]]
        text = _error(stage.error)
        if stage is comparison.diverges:
            text += " <"
        cells.append(Text(text.ljust(_COLUMN), "red" if stage.error > comparison.tolerance else ""))
        if name not in comparison.consequences and not name.endswith(".maps"):
            telling.add(row)
    if not comparison.stages and len(rows) <= 1:
        return
    width = max(map(len, rows)) + 2
    yield Text("Error".ljust(width) + "".join(name.ljust(_COLUMN) for name in _IN_A_BLOCK), "bold")
    for row, cells in rows.items():
        if row in telling:
            yield Text.assemble(plain(row.ljust(width)), *cells)
    yield Text()


def _block_of(stage: str) -> str | None:
    """Give the block of a stage that has a column of the table: "blocks.3" for "blocks.3.attended"."""
    for ending in _IN_A_BLOCK:
        if stage.startswith("blocks.") and stage.endswith(ending):
            return stage.removesuffix(f".{ending}")
    return None


def _name(stage: StageError) -> str:
    return f"returned `{stage.output}`" if stage.output else stage.name


def _rows(rows: Mapping[str, str]) -> list[Text]:
    return captioned({caption: text for caption, text in rows.items() if text})


def _error(error: float) -> str:
    return "no match" if math.isinf(error) else error_text(error)
