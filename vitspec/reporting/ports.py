"""What `diff` and `convert` show."""

import math
import shlex
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from vitspec.port_results import Comparison, Conversion, Difference, Effect, Mismatch, Refusal
from vitspec.reporting.terminal import plain

_MOST_MISMATCHES = 12  # two unrelated checkpoints differ in every tensor
_IN_A_BLOCK = ("attn.maps", "attended", "output")


def comparison_text(comparison: Comparison) -> RenderableType:
    parts: list[Text] = []
    for difference in comparison.differences:
        harmless = difference.effect is Effect.NONE
        after = ["This changes no output that they share."] if harmless else []
        parts += _difference("HARMLESS" if harmless else "DIFFERENCE", "cyan" if harmless else "red", difference, after)
    parts += _mismatches(comparison.mismatches)
    parts += _stage_table(comparison)
    parts += (plain(f"{line}\n") for line in (*comparison.doubts, *(f"Note: {note}" for note in comparison.notes)))
    first, second = comparison.headlines
    diverges = comparison.diverges
    rows = {
        "A": comparison.names[0],
        "B": comparison.names[1],
        **({"Architecture": first} if first == second else {"A is": first, "B is": second}),
        "Weights": comparison.weights,
        "Differences": ", ".join(dict.fromkeys(one.what for one in comparison.differences)) or "none",
        "Diverges at": f"{diverges.name}, by {_error(diverges.error)}" if diverges else "",
        "Output error": f"{_error(max(one.error for one in comparison.outputs))} in float64 "
        f"(tolerance {comparison.tolerance:g})"
        if comparison.outputs
        else "",
    }
    verdict = Text("EQUIVALENT", "bold green") if comparison.equivalent else Text("NOT EQUIVALENT", "bold red")
    return Group(*parts, *_rows(rows), Text.assemble(f"{'Verdict':<14}", verdict))


def conversion_text(conversion: Conversion) -> RenderableType:
    parts: list[Text] = []
    for difference in conversion.warnings:
        parts += _difference("WARNING", "yellow", difference, _advice(difference, conversion.arguments.get(difference)))
    parts += (plain(f"Note: {note}\n") for note in conversion.notes)
    matched = conversion.matched_error
    rows = {
        "Weights": conversion.origin,
        "Wrote": f"{conversion.path}: {conversion.tensors} tensors in {conversion.dtype}, which load with strict=True",
        "Output error": f"{_error(conversion.error)} in float64"
        + ("" if matched is None else f" as B stands, and {_error(matched)} once it is set as above"),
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
        for side, location in (("A", place.in_a), ("B", place.in_b)):
            if location:
                yield plain(f"    {side}  {location} in {location.function}")
                yield plain(f"         {location.source}", "cyan")
    yield from (plain(f"  {line}") for line in after)
    yield Text()


def _advice(difference: Difference, argument: str | None) -> list[str]:
    if difference.effect is Effect.OUTPUT:
        return ["The two models were compared on what they share."]
    lines = [f"The weights fit, but the outputs shift. Set the {difference.what} to {difference.a} in B."]
    if argument is None:
        return [*lines, "No constructor argument was found that does so: change the layers that B runs at these lines."]
    return [*lines, f"Build B with {argument}. Here, that is --arg-b {shlex.quote(argument)}"]


def _mismatches(found: Sequence[Mismatch]) -> Iterator[Text]:
    # A rounding is the least of faults, and usually touches every tensor.
    ordered = sorted(found, key=lambda mismatch: mismatch.problem.startswith("is rounded"))
    for mismatch in ordered[:_MOST_MISMATCHES]:
        title = f"{', '.join(mismatch.in_b)} ({mismatch.role}) {mismatch.problem}"
        yield Text.assemble(Text("TENSOR", "bold red"), " ", plain(title))
        yield plain(f"  It should come from {', '.join(mismatch.in_a)}." if mismatch.in_a else "  A has none.")
    if len(found) > _MOST_MISMATCHES:
        yield Text(f"{len(found) - _MOST_MISMATCHES} more differ.")
    if found:
        yield Text()


def _stage_table(comparison: Comparison) -> Iterator[Text]:
    """One row for each block."""
    rows: dict[str, list[Text]] = {}
    for stage in (*comparison.stages, *comparison.outputs):
        inner = next(
            (name for name in _IN_A_BLOCK if stage.name.startswith("blocks.") and stage.name.endswith(name)), ""
        )
        cells = rows.setdefault(stage.name.removesuffix(f".{inner}") if inner else stage.name, [])
        cells += [] if inner else [Text(" " * 12)] * (len(_IN_A_BLOCK) - 1)
        text = _error(stage.error) + (" <" if stage is comparison.diverges else "")
        cells.append(Text(f"{text:<12}", "red" if stage.error > comparison.tolerance else ""))
    if rows:
        width = max(map(len, rows)) + 2
        yield Text("Error".ljust(width) + "".join(f"{name:<12}" for name in _IN_A_BLOCK), "bold")
        yield from (Text.assemble(plain(name.ljust(width)), *cells) for name, cells in rows.items())
        yield Text()


def _rows(rows: dict[str, str]) -> Iterator[Text]:
    return (plain(f"{caption:<14}{text}") for caption, text in rows.items() if text)


def _error(error: float) -> str:
    return "no match" if math.isinf(error) else f"{error:.1e}" if error else "0"
