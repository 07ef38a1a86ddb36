"""What `diff` and `convert` show."""

import math
import shlex
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from vitspec.naming import folded
from vitspec.port_results import Comparison, Conversion, Difference, Effect, Mismatch, Place, Refusal, StageError
from vitspec.reporting.terminal import plain

_MOST_MISMATCHES = 8  # a rounding touches every tensor
_IN_A_BLOCK = ("attn.maps", "attended", "output")
_COLOURS = {"equivalent": "green", "not equivalent": "red", "unverified": "yellow"}
_HARMLESS = {
    Effect.NONE: ("HARMLESS", "cyan", ["This changes no output that they share."]),
    Effect.REWRITE: ("REWRITE", "cyan", ["The weights make up for it: these parts give the same result."]),
}


def comparison_text(comparison: Comparison) -> RenderableType:
    parts: list[Text] = []
    for difference in comparison.differences:
        label, colour, after = _HARMLESS.get(difference.effect, ("DIFFERENCE", "red", []))
        parts += _difference(label, colour, difference, after)
    parts += _parts(comparison)
    parts += _mismatches(comparison.roundings)
    parts += _stage_table(comparison)
    notes = (f"Note: {note}" for note in comparison.notes)
    parts += (plain(f"{line}\n") for line in (*comparison.unread, *comparison.doubts, *notes, *_next_step(comparison)))
    first, second = comparison.headlines
    diverges, error = comparison.diverges, comparison.output_error
    listed = {is_rewrite: dict[str, None]() for is_rewrite in (False, True)}
    for difference in comparison.differences:
        listed[difference.effect is Effect.REWRITE][difference.what] = None
    rows = {
        "A": comparison.names[0],
        "B": comparison.names[1],
        **({"Architecture": first} if first == second else {"A is": first, "B is": second}),
        "Weights": comparison.weights,
        "Rewrites": ", ".join(listed[True]),
        "Differences": ", ".join(listed[False])
        or ("none" if comparison.stages or not comparison.outputs else "not known"),
        "Diverges at": f"{_name(diverges)}, by {_error(diverges.error)}" if diverges else "",
        "Output error": ""
        if error is None
        else f"{_error(error)} in {comparison.precision} (tolerance {comparison.tolerance:.2g})",
    }
    verdict = Text(comparison.verdict.upper(), f"bold {_COLOURS[comparison.verdict]}")
    return Group(*parts, *_rows(rows), Text.assemble(f"{'Verdict':<14}", verdict))


def conversion_text(conversion: Conversion) -> RenderableType:
    parts: list[Text] = []
    for difference in conversion.warnings:
        parts += _difference("WARNING", "yellow", difference, _advice(difference, conversion.arguments.get(difference)))
    parts += (plain(f"Note: {note}\n") for note in conversion.notes)
    if conversion.is_blind:
        blind = "A returns the same for every image, as with a head of zeros, so the tokens after the last block"
        parts.append(plain(f"Note: {blind} were compared too. The error below is the larger of the two.\n"))
    matched = conversion.matched_error
    loads = "from_pretrained opens" if conversion.is_folder else "load with strict=True"
    rows = {
        "Weights": conversion.origin,
        "Wrote": f"{conversion.path}: {conversion.tensors} tensors in {conversion.dtype}, which {loads}",
        "Output error": f"{_error(conversion.error)} in float64"
        + ("" if matched is None else f" as B stands, and {_error(matched)} once it is set as above")
        + " (against A with the same changes)" * conversion.is_adapted,
    }
    return Group(*parts, *_rows(rows))


def refusal_text(refusal: Refusal) -> RenderableType:
    parts = [text for difference in refusal.obstacles for text in _difference("REFUSED", "red", difference, [])]
    closing = (
        "ERROR: B cannot express A, so nothing was written. Change B, or set its arguments with --arg-b KEY=VALUE."
    )
    return Group(*parts, *map(plain, refusal.reasons), plain(closing))


def _difference(label: str, colour: str, difference: Difference, after: Sequence[str]) -> Iterator[Text]:
    title = f"{difference.what}: {difference.a} in A, {difference.b} in B"
    yield Text.assemble(Text(label, f"bold {colour}"), " ", plain(title, "bold"))
    for place in difference.places:
        yield plain(f"  {place.part}")
        yield from _lines(place) if difference.effect is not Effect.REWRITE else ()
    yield from (plain(f"  {line}") for line in after)
    yield Text()


def _lines(place: Place) -> Iterator[Text]:
    for side, location in (("A", place.in_a), ("B", place.in_b)):
        if location:
            yield plain(f"    {side}  {location} in {location.function}")
            yield plain(f"         {location.source}", "cyan")


def _parts(comparison: Comparison) -> Iterator[Text]:
    """The first in full, with what only follows from it."""
    shown = [part for number, part in enumerate(comparison.parts) if part.mismatches or not number]
    for part in shown:
        seen = f"differs by {_error(part.error)} on the same input" if part.error < math.inf else "gives another shape"
        if part.is_bound:
            seen = "is the first whose result the other model does not compute"
        yield Text.assemble(Text("PART", "bold red"), " ", plain(f"{part.place.part} {seen}", "bold"))
        yield from _lines(part.place)
        if part is shown[0] and (later := comparison.consequences):
            span = f"`{later[0]}` differs" if len(later) == 1 else f"{len(later)} stages up to `{later[-1]}` differ"
            yield plain(f"  {span} only as a consequence.")
        yield from _mismatches(part.mismatches) if part.mismatches else [Text()]
    if others := [part.place.part for part in comparison.parts if part not in shown]:
        yield plain(f"{len(others)} more differ on the same input: {folded(others)}.\n")


def _next_step(comparison: Comparison) -> Iterator[str]:
    """A tolerance is suggested with room for other images, and only where nothing else is known to be wrong."""
    error = comparison.output_error
    explained = f"The rounding of weights to {comparison.explained_by} explains the error."
    if comparison.is_tolerance_given or error is None or math.isinf(error):
        yield from [explained] * bool(comparison.explained_by)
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
        yield plain(
            f"  It should come from {', '.join(mismatch.in_a)}." if mismatch.in_a else "  A has no tensor for it."
        )
    if len(found) > _MOST_MISMATCHES:
        yield Text(f"{len(found) - _MOST_MISMATCHES} more differ.")
    if found:
        yield Text()


def _stage_table(comparison: Comparison) -> Iterator[Text]:
    """One row for each block, but for those that differ only as a consequence."""
    rows: dict[str, list[Text]] = {}
    telling = set()
    for stage in (*comparison.stages, *comparison.outputs):
        name = _name(stage)
        inner = next((end for end in _IN_A_BLOCK if name.startswith("blocks.") and name.endswith(end)), "")
        row = name.removesuffix(f".{inner}") if inner else name
        cells = rows.setdefault(row, [])
        cells += [] if inner else [Text(" " * 12)] * (len(_IN_A_BLOCK) - 1)
        text = _error(stage.error) + (" <" if stage is comparison.diverges else "")
        cells.append(Text(f"{text:<12}", "red" if stage.error > comparison.tolerance else ""))
        telling |= set() if name in comparison.consequences or name.endswith(".maps") else {row}
    if comparison.stages or len(rows) > 1:
        width = max(map(len, rows)) + 2
        yield Text("Error".ljust(width) + "".join(f"{name:<12}" for name in _IN_A_BLOCK), "bold")
        yield from (Text.assemble(plain(row.ljust(width)), *cells) for row, cells in rows.items() if row in telling)
        yield Text()


def _name(stage: StageError) -> str:
    return f"returned `{stage.output}`" if stage.output else stage.name


def _rows(rows: dict[str, str]) -> Iterator[Text]:
    return (plain(f"{caption:<14}{text}") for caption, text in rows.items() if text)


def _error(error: float) -> str:
    return "no match" if math.isinf(error) else f"{error:.1e}" if error else "0"
