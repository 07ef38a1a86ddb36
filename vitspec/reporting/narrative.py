"""What a result has to tell, in the order that a reader needs it. Every format tells this same story."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePath
from textwrap import shorten

from vitspec.catalogue import CLAUSES
from vitspec.naming import some
from vitspec.results import (
    NOT_SELECTED,
    Check,
    ConfigurationCase,
    Finding,
    Location,
    NotRun,
    OptionCase,
    PartReport,
    Result,
    is_blocking,
    is_selected,
)

SELECTED_HOLD = "the selected clauses hold; the others were not run"
NOT_LOOKED_AT = "Not looked at"
_NAMED = 3  # clauses in a title, or parts in a line; more are only counted
_REASON = 100  # characters, in a line of the summary
_CONDITION = 50  # characters, likewise
_STATUS_WORDS = {
    "failed": ("fails", "fail"),
    "opaque": ("is not recognised", "are not recognised"),
    "accepted": ("is accepted, not verified", "are accepted, not verified"),
}


class Label(Enum):
    """The kinds of item, each with the word that reports put before it."""

    ERROR = "ERROR"
    FAIL = "FAIL"
    UNVERIFIED = "UNVERIFIED"
    WARN = "WARN"
    WAIVED = "WAIVED"
    ACCEPTED = "ACCEPTED"
    UNUSED_WAIVER = "UNUSED WAIVER"
    UNUSED_ACCEPT = "UNUSED ACCEPT"


@dataclass(frozen=True)
class Item:
    """One thing to tell: a fault with what follows from it, a part that was not read, a waiver."""

    label: Label
    title: str
    findings: tuple[Finding, ...]
    details: tuple[tuple[str, str], ...] = ()  # caption and text
    is_brief: bool = False  # a warning that changes no result at the model's own size, and so takes one line


def narrate(result: Result, flags: Sequence[str] | None = ()) -> list[Item]:
    """List what there is to tell of a result, the cause first.

    `flags` are the options that a replay needs. They are None if no command can replay the run.
    """
    if result.error is not None:
        return [Item(Label.ERROR, result.impl, (Finding("", result.error),))]
    checks = [check for check in result.checks if is_selected(check)]
    leaders = [check for check in checks if root_cause(result, check) is check]
    failed = sorted(_with_status(leaders, "failed"), key=lambda check: check.id != result.cause)

    items = [fault(result, check, flags) for check in failed]
    items += _unverified(result, _with_status(leaders, "unverified"))
    items += [fault(result, check, flags) for check in _with_status(leaders, "warned")]
    items += _waivers(checks)
    items += _accepted(result)
    return items


def fault(result: Result, check: Check, flags: Sequence[str] | None) -> Item:
    """Tell of a clause that failed or warned: its findings, how to replay it, and the clauses that follow from it."""
    clause = CLAUSES[check.id]
    followers = [other for other in result.checks if other is not check and root_cause(result, other) is check]
    also_failing = _with_status(followers, "failed", "warned")
    not_judged = _with_status(followers, "unverified")

    details = []
    if check.case:
        has_one_size = check.id == "structure.locked" or clause.needs_weights
        details.append(("Case" if has_one_size else "Smallest case", check.case))
    if flags is not None:
        details.append(("Replay", _replay(result, check, flags)))
    if also_failing:
        details.append(("Also failing because of this", ", ".join(other.id for other in also_failing)))
    if not_judged:
        details.append(("Not judged because of this", _names(not_judged)))

    if check.status == "failed":
        return Item(Label.FAIL, check.id, _findings(check), tuple(details))
    return Item(Label.WARN, check.id, _findings(check), tuple(details), clause.is_brief)


def root_cause(result: Result, check: Check) -> Check:
    """Follow the chain of `because` to the failed check at its end. That is `check` if nothing reported explains it."""
    failed = {other.id: other for other in result.checks if other.status == "failed"}
    failed.pop(check.id, None)
    while check.id != result.cause and check.because in failed:
        check = failed.pop(check.because)
    return check


def is_partial(result: Result) -> bool:
    """Tell whether only the clauses that `-k` left out stand between this result and a pass."""
    return result.verdict == "unverified" and not any(map(is_blocking, result.checks))


def overview(result: Result) -> dict[str, str]:
    """Sum up a model in captioned lines. The call comes first, since the architecture has its sizes."""
    summary = result.summary
    built_as = summary.case
    sizes = max((check.sizes for check in result.checks), default=0)
    if built_as and sizes > 1:
        built_as += f", one of {sizes} cases"
    variants = "; ".join(summary.variants)
    if summary.architecture and not variants:
        variants = "none"
    rows = {
        "Built as": built_as,
        "Architecture": summary.headline,
        "Parts": parts_in_words(summary.parts),
        "Variants": variants,
        "Worst error": error_text(result.max_error),
        "Clauses": tally(result) if result.error is None else "",
        NOT_LOOKED_AT: not_looked_at(result),
        "Not run": not_run_in_words(result.not_run),
        "Also tried": "; ".join(map(_option_words, result.tried)),
    }
    for number, configuration in enumerate(result.configurations, 1):
        rows[f"Factory {number}"] = _configuration_words(configuration)
    for number, option in enumerate(result.options, 1):
        rows[f"Option {number}"] = _option_words(option)
    return {caption: text for caption, text in rows.items() if text}


def not_looked_at(result: Result) -> str:
    """Say why rules did not look, where the status and the message of their clause do not tell of it."""
    reasons = []
    for check in result.checks:
        if check.status in ("passed", "waived") or (check.status == "unverified" and not check.because):
            reasons += [omission.reason for omission in check.not_looked_at if omission.reason != check.message]
    return " ".join(dict.fromkeys(reasons))


def not_run_in_words(lines: Sequence[NotRun]) -> str:
    """Count the lines that never ran, and name the first under each of the first few conditions."""
    if not lines:
        return ""
    firsts: dict[str, Location] = {}
    for line in lines:
        firsts.setdefault(line.condition, line.location)
    named = [
        f"{file_line(place)} ({shorten(condition, _CONDITION, placeholder=' ...')})"
        for condition, place in firsts.items()
    ]
    return f"{len(lines)} {'line' if len(lines) == 1 else 'lines'}, from {some(named, most=_NAMED)}"


def reason(result: Result) -> str:
    """Say in a line what is wrong with a model, or else what sets it apart from the plain ViT."""
    if result.error is not None:
        return " ".join(result.error.split())
    for check in result.checks:
        if check.id == result.cause:
            return f"{check.id} at {check.location}" if check.location else check.id
    if is_partial(result):
        return SELECTED_HOLD
    parts = result.summary.parts
    if len(parts) > 1 and any(part.status == "opaque" for part in parts):
        return parts_in_words(parts)
    for check in result.checks:
        if is_blocking(check):
            return " ".join(check.message.split())
    remarks = [f"{check.status} {check.id}" for check in _with_status(result.checks, "warned", "waived")]
    remarks += dict.fromkeys(f"accepted {part.name}" for part in parts if part.status == "accepted")
    remarks += result.summary.variants
    return "; ".join(remarks) or "the plain ViT"


def parts_in_words(parts: Sequence[PartReport]) -> str:
    """Sum up a model's parts, as in "11 of 12 parts verified; `stem` (model.py:31) is not recognised"."""
    if not parts:
        return ""
    verified = sum(part.status == "verified" for part in parts)
    phrases = [f"{verified} of {len(parts)} parts verified"]
    for status, (singular, plural) in _STATUS_WORDS.items():
        names = list(dict.fromkeys(_part_words(part) for part in parts if part.status == status))
        if names:
            verb = singular if len(names) == 1 else plural
            phrases.append(f"{some(names, most=_NAMED)} {verb}")
    return "; ".join(phrases)


def file_line(location: Location | None) -> str:
    """Write a location without its folders, which for a library would fill the line."""
    return "" if location is None else f"{PurePath(location.file).name}:{location.line}"


def tally(result: Result) -> str:
    """Count a model's clauses by their status, as in "30 passed, 6 not selected"."""
    counts = Counter(check.status if is_selected(check) else NOT_SELECTED for check in result.checks)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def totals(results: Sequence[Result]) -> str:
    """Count the models of a run by their verdict, as in "3 models: 2 pass, 1 fail"."""
    counts = Counter(result.verdict for result in results)
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    noun = "model" if len(results) == 1 else "models"
    return f"{len(results)} {noun}: {verdicts}"


def error_text(error: float | None) -> str:
    if error is None:
        return ""
    return f"{error:.1e}" if error else "0"


def shape_text(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _with_status(checks: Sequence[Check], *statuses: str) -> list[Check]:
    return [check for check in checks if check.status in statuses]


def _part_words(part: PartReport) -> str:
    return f"`{part.name}` ({file_line(part.location)})" if part.location else f"`{part.name}`"


def _option_words(option: OptionCase) -> str:
    why = f" ({shorten(option.reason, _REASON, placeholder=' ...')})" if option.reason else ""
    return f"{option.argument}={option.value}: {option.verdict}{why}"


def _configuration_words(configuration: ConfigurationCase) -> str:
    names = some([configuration.name, *configuration.alike], most=_NAMED)
    why = f" ({shorten(configuration.reason, _REASON, placeholder=' ...')})" if configuration.reason else ""
    return f"{names}, with {configuration.arguments}: {configuration.verdict}{why}"


def _findings(check: Check) -> tuple[Finding, ...]:
    return check.findings or (Finding(check.id, check.message, location=check.location),)


def _names(checks: Sequence[Check]) -> str:
    return some([check.id for check in checks], most=_NAMED)


def _unverified(result: Result, checks: Sequence[Check]) -> Iterator[Item]:
    """Tell of unverified clauses, once for all that have the same reason."""
    groups: dict[str, list[Check]] = {}
    for check in checks:
        groups.setdefault(check.message, []).append(check)
    for message, group in groups.items():
        first = group[0]
        details = []
        acceptable = [part for part in result.summary.parts if part.can_be_accepted]
        if any(part.location == first.location for part in acceptable):
            entries = dict.fromkeys(f"--vit-accept {shlex.quote(f'{part.name}=REASON')}" for part in acceptable)
            details.append(("If you vouch for it" if len(entries) == 1 else "If you vouch for them", " ".join(entries)))
        finding = Finding(first.id, message, location=first.location)
        yield Item(Label.UNVERIFIED, _names(group), (finding,), tuple(details))


def _accepted(result: Result) -> Iterator[Item]:
    accepted = {(part.name, str(part.location)): part for part in result.summary.parts if part.accepted}
    for part in accepted.values():
        finding = Finding("", f"Not verified: {part.reason}.", location=part.location)
        yield Item(Label.ACCEPTED, part.name, (finding,), (("Reason", part.accepted),))
    for path, why in result.unused_accepts.items():
        finding = Finding("", "This entry of `accept` matches no opaque part.", "Remove it.")
        yield Item(Label.UNUSED_ACCEPT, path, (finding,), (("Reason", why),))


def _waivers(checks: Sequence[Check]) -> Iterator[Item]:
    for check in checks:
        details = (("Reason", check.waiver or ""),)
        if check.status == "waived":
            yield Item(Label.WAIVED, check.id, _findings(check), details)
        elif check.waiver is not None and check.status in ("passed", "not-applicable"):
            finding = Finding(check.id, "This waiver is no longer needed.", "Remove it.")
            yield Item(Label.UNUSED_WAIVER, check.id, (finding,), details)


def _replay(result: Result, check: Check, flags: Sequence[str]) -> str:
    family = check.id.partition(".")[0]
    words = ["pytest", "conformance", "--impl", result.impl, "-k", family, "--vit-seed", str(result.seed), *flags]
    return shlex.join(words)
