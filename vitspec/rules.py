"""The rules of conformance/: how one is declared, loaded and run. Every verdict comes from them."""

import inspect
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from hypothesis.errors import HypothesisException

from vitspec import SUITE
from vitspec.catalogue import CLAUSES
from vitspec.errors import VitspecError
from vitspec.outcome import Broken, Crash, Held, NotLookedAt, Outcome, Remark, Unverified, findings_of, unreadable
from vitspec.results import Finding, Location

Test = Callable[..., Generator[Finding | Remark, None, Held | None] | Held]
Correction = Callable[[Any, Any], Any]  # from a spec and the stream that enters its part, to the spec as it should be


@dataclass(frozen=True)
class Rule:
    clause: str
    test: Test
    examples: int  # that Hypothesis draws at each size, if the test takes `data`
    needs: tuple[str, ...]  # its arguments: some of `parts`, `model`, `builds`, `likeness` and `data`
    once: bool = False  # it runs at the smallest size alone, as one that takes `builds` always does
    correction: Correction | None = None  # puts right what the test finds, for the reference

    @property
    def name(self) -> str:
        return self.test.__name__

    @property
    def is_structural(self) -> bool:
        """Whether it judges the measured parts alone, and runs nothing."""
        return self.needs == ("parts",)

    def run(self, **given: Callable[[], Any]) -> Outcome:
        """Run the rule, on the arguments that `given` makes. A counterexample stands even if it then cannot go on."""
        yielded: list[Finding | Remark] = []
        outcome: Outcome = NotLookedAt(f"The rule `{self.name}` ended without saying what it saw.")
        try:
            returned = _drain(self.test(**{name: given[name]() for name in self.needs}), yielded)
            if isinstance(returned, Held) and returned.seen:
                outcome = returned
        except Unverified as unverified:
            outcome = unverified.outcome
        except Crash as crash:
            yielded.append(crash.finding())
        except (VitspecError, HypothesisException):
            raise
        except Exception as error:
            outcome = unreadable(error)
        findings = tuple(replace(item, clause=self.clause) for item in yielded if isinstance(item, Finding))
        remarks = tuple(item for item in yielded if not isinstance(item, Finding))
        if findings:
            outcome = Broken(findings)
        return replace(outcome, remarks=remarks)


Rules = tuple[Rule, ...]


def clause(
    id: str, examples: int = 2, once: bool = False, correction: Correction | None = None
) -> Callable[[Test], Rule]:
    """Declare a rule of a clause. It yields a finding for each counterexample, or else returns `Held`."""

    def declare(test: Test) -> Rule:
        needs = tuple(inspect.signature(test).parameters)
        return Rule(CLAUSES[id].id, test, examples, needs, once or "builds" in needs, correction)

    return declare


def finding(seen: str, expected: str, location: Location | None = None, **more: Any) -> Finding:
    """Make a finding for a rule to yield. It gets its clause from the rule."""
    return Finding("", seen, expected, location, **more)


def of_the_case(case: str, steps: Generator[Finding, None, Held | None]) -> Generator[Finding, None, Held | None]:
    """Pass on what a rule's helper finds, as found in the model that this constructor call builds."""
    while True:
        try:
            yield replace(next(steps), case=case)
        except StopIteration as end:
            return end.value


@cache
def load_rules(folder: Path = SUITE) -> Rules:
    """Return the rules of every file of the specification, in order."""
    rules: list[Rule] = []
    for path in sorted(folder.glob("test_*.py")):
        rules += rules_in(path)
    return tuple(rules)


@cache
def rules_in(path: Path) -> Rules:
    # Not imported, so that it cannot clash with a user's own test_shape.py.
    module: dict[str, Any] = {"__name__": f"conformance.{path.stem}"}
    exec(compile(path.read_bytes(), path, "exec"), module)
    return tuple(value for value in module.values() if isinstance(value, Rule))


def deviations(rules: Rules, parts: object) -> list[Finding]:
    """Return all that the structural rules find in a model's parts, in the order of the forward pass."""
    outcomes = [rule.run(parts=lambda: parts) for rule in rules if rule.is_structural]
    return [found for found in findings_of(outcomes) if not found.only_warns]


def corrections(rules: Rules, clauses: Collection[str]) -> list[Correction]:
    """List the ways in which the rules of these clauses put a spec right."""
    return [rule.correction for rule in rules if rule.correction and rule.clause in clauses]


def finding_for(rules: Rules, fault: object) -> Finding | None:
    """Return what the rules make of one measurement that no spec can express, or None if none objects to it."""
    found = deviations(rules, _FaultAlone(fault))
    return found[0] if found else None


@dataclass(frozen=True)
class _FaultAlone:
    """The `parts` of a model of which one fault was measured, and nothing else."""

    fault: object

    def faults(self, *kinds: type) -> list[object]:
        return [self.fault] if isinstance(self.fault, kinds) else []

    def __getattr__(self, name: str) -> NoReturn:
        raise Unverified("Nothing else was measured.")


def _drain(steps: object, yielded: list[Finding | Remark]) -> object:
    """Run a rule to its end. What it yields is added to `yielded`, and what it returns is returned."""
    while isinstance(steps, Generator):
        try:
            yielded.append(next(steps))
        except StopIteration as end:
            return end.value
    return steps
