"""What a result has to tell, in the order that a reader needs it. Every format tells this same story."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from textwrap import shorten

from vitspec.catalogue import CLAUSES
from vitspec.naming import some
from vitspec.results import Check, Finding, Location, OptionCase, PartReport, Result

NOT_SELECTED = "not selected"  # the message of a clause that `-k` left out
SELECTED_HOLD = "the selected clauses hold; the others were not run"
NOT_LOOKED_AT = "Not looked at"
_NAMED = 3  # clauses in a title, or parts in a line; more are only counted
_REASON = 100  # characters, in a line of the summary
_STATUS_WORDS = {
    "failed": ("fails", "fail"),
    "opaque": ("is not recognised", "are not recognised"),
    "accepted": ("is accepted, not verified", "are accepted, not verified"),
}


@dataclass(frozen=True)
class Item:
    """One thing to tell: a fault with what follows from it, a part that was not read, a waiver."""

    label: str  # ERROR, FAIL, UNVERIFIED, WARN, WAIVED, ACCEPTED, UNUSED WAIVER or UNUSED ACCEPT
    title: str
    findings: tuple[Finding, ...]
    details: tuple[tuple[str, str], ...] = ()  # caption and text

    @property
    def is_brief(self) -> bool:
        """Whether it is a warning that changes no result at the model's own size."""
        return self.label == "WARN" and CLAUSES[self.title].is_brief


def narrate(result: Result, flags: Sequence[str] | None = ()) -> list[Item]:
    """The cause first. `flags` are the options that a replay needs; None if no command can replay it."""
    if result.error is not None:
        return [Item("ERROR", result.impl, (Finding("", result.error),))]
    checks = [check for check in result.checks if is_selected(check)]
    leaders = [check for check in checks if root_cause(result, check) is check]
    failed = sorted((check for check in leaders if check.status == "failed"), key=lambda c: c.id != result.cause)
    return [
        *(fault(result, check, flags) for check in failed),
        *_unverified(result, [check for check in leaders if check.status == "unverified"]),
        *(fault(result, check, flags) for check in leaders if check.status == "warned"),
        *_waivers(checks),
        *_accepted(result),
    ]


def fault(result: Result, check: Check, flags: Sequence[str] | None) -> Item:
    followers = [other for other in result.checks if other is not check and root_cause(result, other) is check]
    has_one_size = check.id == "structure.locked" or CLAUSES[check.id].needs_weights
    details = {
        "Case" if has_one_size else "Smallest case": check.case,
        "Replay": None if flags is None else _replay(result, check, flags),
        "Also failing because of this": ", ".join(c.id for c in followers if c.status in ("failed", "warned")),
        "Not judged because of this": _names([c for c in followers if c.status == "unverified"]),
    }
    label = "FAIL" if check.status == "failed" else "WARN"
    return Item(label, check.id, _findings(check), tuple((key, text) for key, text in details.items() if text))


def root_cause(result: Result, check: Check) -> Check:
    """The failed check at the end of the chain of `because`: the check itself if nothing reported explains it."""
    failed = {other.id: other for other in result.checks if other.status == "failed"}
    failed.pop(check.id, None)
    while check.id != result.cause and check.because in failed:
        check = failed.pop(check.because)
    return check


def is_selected(check: Check) -> bool:
    return (check.status, check.message) != ("unverified", NOT_SELECTED)


def is_blocking(check: Check) -> bool:
    """Whether this check stands in the way of exit code 0."""
    unverified = check.status == "unverified" and CLAUSES[check.id].must and is_selected(check)
    return check.status == "failed" or unverified


def is_partial(result: Result) -> bool:
    """Whether only the clauses that `-k` left out stand between this result and a pass."""
    return result.verdict == "unverified" and not any(map(is_blocking, result.checks))


def overview(result: Result) -> dict[str, str]:
    """Captioned lines about the model. The call comes first, since the architecture has its sizes."""
    summary = result.summary
    sizes = max((check.sizes for check in result.checks), default=0)
    rows = {
        "Built as": summary.case + (f", one of {sizes} cases" if summary.case and sizes > 1 else ""),
        "Architecture": summary.headline,
        "Parts": parts_in_words(summary.parts),
        "Variants": "; ".join(summary.variants) or ("none" if summary.architecture else ""),
        "Worst error": error_text(result.max_error),
        "Clauses": tally(result) if result.error is None else "",
        NOT_LOOKED_AT: not_looked_at(result),
    }
    rows |= {f"Option {n}": _option_words(one) for n, one in enumerate(result.options, 1)}
    return {caption: text for caption, text in rows.items() if text}


def not_looked_at(result: Result) -> str:
    """Why rules did not look, where the status and the message of their clause do not tell of it."""
    reasons = []
    for check in result.checks:
        if check.status in ("passed", "waived") or (check.status == "unverified" and not check.because):
            reasons += [omission.reason for omission in check.not_looked_at if omission.reason != check.message]
    return " ".join(dict.fromkeys(reasons))


def reason(result: Result) -> str:
    """A line for a table: what is wrong, or else what sets the model apart from the plain ViT."""
    if result.error is not None:
        return " ".join(result.error.split())
    if cause := next((check for check in result.checks if check.id == result.cause), None):
        return f"{cause.id} at {cause.location}" if cause.location else cause.id
    if is_partial(result):
        return SELECTED_HOLD
    if any(part.status == "opaque" for part in result.summary.parts) and len(result.summary.parts) > 1:
        return parts_in_words(result.summary.parts)
    if blocking := next(filter(is_blocking, result.checks), None):
        return " ".join(blocking.message.split())
    excused = (f"{check.status} {check.id}" for check in result.checks if check.status in ("warned", "waived"))
    accepted = (f"accepted {part.name}" for part in result.summary.parts if part.status == "accepted")
    return "; ".join([*excused, *accepted, *result.summary.variants]) or "the plain ViT"


def parts_in_words(parts: Sequence[PartReport]) -> str:
    """As in "11 of 12 parts verified; `stem` (model.py:31) is not recognised"."""
    told = [f"{sum(part.status == 'verified' for part in parts)} of {len(parts)} parts verified"] if parts else []
    for status, (one, several) in _STATUS_WORDS.items():
        if alike := [part for part in parts if part.status == status]:
            names = [f"`{part.name}`" + (f" ({file_line(part.location)})" if part.location else "") for part in alike]
            told.append(f"{some(names, most=_NAMED)} {one if len(alike) == 1 else several}")
    return "; ".join(told)


def file_line(location: Location | None) -> str:
    """Without the folders, which for a library would fill the line."""
    return "" if location is None else f"{PurePath(location.file).name}:{location.line}"


def tally(result: Result) -> str:
    counts = Counter(check.status if is_selected(check) else NOT_SELECTED for check in result.checks)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def totals(results: Sequence[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    return f"{len(results)} model{'s' * (len(results) != 1)}: " + ", ".join(
        f"{count} {verdict}" for verdict, count in counts.most_common()
    )


def error_text(error: float | None) -> str:
    return "" if error is None else f"{error:.1e}" if error else "0"


def shape_text(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _option_words(option: OptionCase) -> str:
    why = f" ({shorten(option.reason, _REASON, placeholder=' ...')})" if option.reason else ""
    return f"{option.argument}={option.value}: {option.verdict}{why}"


def _findings(check: Check) -> tuple[Finding, ...]:
    return check.findings or (Finding(check.id, check.message, location=check.location),)


def _names(checks: Sequence[Check]) -> str:
    return some([check.id for check in checks], most=_NAMED)


def _unverified(result: Result, checks: Sequence[Check]) -> Iterator[Item]:
    """Clauses that are unverified for one reason are told once."""
    groups: dict[str, list[Check]] = {}
    for check in checks:
        groups.setdefault(check.message, []).append(check)
    parts = result.summary.parts
    can_accept = any((part.kind, part.status) == ("attention", "verified") for part in parts)
    for message, group in groups.items():
        names = [
            one.name for one in parts if can_accept and one.status == "opaque" and one.location == group[0].location
        ]
        details = [("If you vouch for it", f"--vit-accept {shlex.quote(f'{name}=REASON')}") for name in names[:1]]
        finding = Finding(group[0].id, message, location=group[0].location)
        yield Item("UNVERIFIED", _names(group), (finding,), tuple(details))


def _accepted(result: Result) -> Iterator[Item]:
    for part in (part for part in result.summary.parts if part.accepted):
        finding = Finding("", f"Not verified: {part.reason}.", location=part.location)
        yield Item("ACCEPTED", part.name, (finding,), (("Reason", part.accepted),))
    for path, why in result.unused_accepts.items():
        finding = Finding("", "This entry of `accept` matches no opaque part.", "Remove it.")
        yield Item("UNUSED ACCEPT", path, (finding,), (("Reason", why),))


def _waivers(checks: Sequence[Check]) -> Iterator[Item]:
    for check in checks:
        details = (("Reason", check.waiver or ""),)
        if check.status == "waived":
            yield Item("WAIVED", check.id, _findings(check), details)
        elif check.waiver is not None and check.status in ("passed", "not-applicable"):
            finding = Finding(check.id, "This waiver is no longer needed.", "Remove it.")
            yield Item("UNUSED WAIVER", check.id, (finding,), details)


def _replay(result: Result, check: Check, flags: Sequence[str]) -> str:
    family = check.id.partition(".")[0]
    words = ["pytest", "conformance", "--impl", result.impl, "-k", family, "--vit-seed", str(result.seed), *flags]
    return shlex.join(words)
