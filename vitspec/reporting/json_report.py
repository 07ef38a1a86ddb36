"""Results as JSON. docs/reports.md has the schema."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from vitspec.catalogue import CLAUSES
from vitspec.results import (
    Check,
    ConfigurationCase,
    Finding,
    Location,
    NotRun,
    OptionCase,
    PartReport,
    Result,
    StageReport,
)

FORMAT = 1


def json_report(results: Sequence[Result]) -> str:
    return as_json({"format": FORMAT, "results": [_result(result) for result in results]})


def as_json(report: Mapping[str, Any]) -> str:
    return json.dumps(_finite(report), indent=2, allow_nan=False) + "\n"


def _result(result: Result) -> dict[str, Any]:
    summary = result.summary
    return {
        "impl": result.impl,
        "verdict": result.verdict,
        "cause": result.cause,
        "error": result.error,
        "max_error": result.max_error,
        "seed": result.seed,
        "case": summary.case,
        "headline": summary.headline,
        "architecture": summary.architecture,
        "variants": summary.variants,
        "parts": [_part(part) for part in summary.parts],
        "stages": [_stage(stage) for stage in summary.stages],
        "diverges": summary.diverges,
        "notes": result.notes,
        "unused_accept": list(result.unused_accepts),
        "options": [_option(option) for option in result.options],
        "tried": [_option(option) for option in result.tried],
        "configurations": [_configuration(configuration) for configuration in result.configurations],
        "not_run": [_not_run(line) for line in result.not_run],
        "checks": [_check(check) for check in result.checks],
    }


def _stage(stage: StageReport) -> dict[str, Any]:
    return {"name": stage.name, "shape": stage.shape, "error": stage.error, "location": place(stage.location)}


def _option(option: OptionCase) -> dict[str, Any]:
    return {
        "argument": option.argument,
        "value": option.value,
        "verdict": option.verdict,
        "reason": option.reason or None,
    }


def _configuration(configuration: ConfigurationCase) -> dict[str, Any]:
    return {
        "name": configuration.name,
        "alike": configuration.alike,
        "arguments": configuration.arguments,
        "location": place(configuration.location),
        "verdict": configuration.verdict,
        "reason": configuration.reason or None,
    }


def _not_run(line: NotRun) -> dict[str, Any]:
    location = line.location
    return {
        "location": place(location),
        "condition": line.condition,
        "function": location.function,
        "source": location.source,
    }


def _part(part: PartReport) -> dict[str, Any]:
    return {
        "name": part.name,
        "kind": part.kind,
        "module": part.module,
        "location": place(part.location),
        "status": part.status,
        "reason": part.reason or None,
        "accepted": part.accepted or None,
    }


def _check(check: Check) -> dict[str, Any]:
    return {
        "id": check.id,
        "level": "must" if CLAUSES[check.id].must else "should",
        "status": check.status,
        "message": check.message,
        "location": place(check.location),
        "because": check.because,
        "case": check.case,
        "sizes": check.sizes,
        "waiver": check.waiver,
        "findings": [_finding(finding) for finding in check.findings],
        "not_looked_at": [
            {"rule": omission.rule, "reason": omission.reason, "absent": omission.is_absent}
            for omission in check.not_looked_at
        ],
    }


def _finding(finding: Finding) -> dict[str, Any]:
    location = finding.location or Location("", 0)
    return {
        "seen": finding.seen,
        "expected": finding.expected,
        "location": place(finding.location),
        "function": location.function,
        "module": location.module,
        "source": location.source,
        "origin": place(finding.origin),
    }


def place(location: Location | None) -> str | None:
    return None if location is None else str(location)


def _finite(value: Any) -> Any:
    """Write each NaN or infinity as a text. JSON has neither, and null would say that nothing was measured."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
