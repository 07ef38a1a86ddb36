"""A comparison as JSON. docs/porting.md has the schema."""

import math
from typing import Any

from vitspec.port_results import Comparison, Difference, Mismatch, PartDifference, Place
from vitspec.reporting.json_report import as_json, place

FORMAT = 1


def comparison_json(comparison: Comparison, error: str | None = None) -> str:
    """Write a comparison as JSON. `error` says why the models could not be compared."""
    output_error = comparison.output_error
    if output_error is not None and not math.isfinite(output_error):
        output_error = None
    return as_json(
        {
            "format": FORMAT,
            "equivalent": comparison.equivalent,
            "verdict": comparison.verdict if error is None else "error",
            "output_error": output_error,
            "diverges": comparison.diverges.name if comparison.diverges else None,
            "tolerance": comparison.tolerance,
            "precision": comparison.precision,
            "explained_by": comparison.explained_by,
            "a": comparison.names[0],
            "b": comparison.names[1],
            "weights": comparison.weights,
            "differences": [_difference(difference) for difference in comparison.differences],
            "parts": [_part(part) for part in comparison.parts],
            "consequences": comparison.consequences,
            "stages": [{"name": stage.name, "error": stage.error} for stage in comparison.stages],
            "outputs": [{"name": stage.output, "error": stage.error} for stage in comparison.outputs],
            "notes": [*comparison.unread, *comparison.doubts, *comparison.notes],
            "error": error,
        }
    )


def _difference(difference: Difference) -> dict[str, Any]:
    return {
        "what": difference.what,
        "a": difference.a,
        "b": difference.b,
        "effect": difference.effect.name.lower(),
        "places": [_place(where) for where in difference.places],
    }


def _part(part: PartDifference) -> dict[str, Any]:
    tensors = [_tensor(mismatch) for mismatch in part.mismatches]
    return _place(part.place) | {"stage": part.stage, "error": part.error, "tensors": tensors}


def _place(where: Place) -> dict[str, Any]:
    return {"part": where.part, "a": place(where.in_a), "b": place(where.in_b)}


def _tensor(mismatch: Mismatch) -> dict[str, Any]:
    return {"role": mismatch.role, "a": mismatch.in_a, "b": mismatch.in_b, "problem": mismatch.problem}
