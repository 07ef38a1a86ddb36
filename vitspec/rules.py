"""The rules of conformance/: how one is declared, loaded and run. Every verdict comes from them."""

import inspect
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from hypothesis.errors import HypothesisException

from vitspec import SUITE
from vitspec.catalogue import CLAUSES
from vitspec.errors import VitspecError
from vitspec.outcome import Crash, Outcome, Unverified, broken, unreadable
from vitspec.results import Finding, Location

Test = Callable[..., Generator[Finding, None, str | None] | str | None]


@dataclass(frozen=True)
class Rule:
    clause: str
    test: Test
    examples: int  # that Hypothesis draws at each size, if the test takes `data`
    needs: tuple[str, ...]  # its arguments: some of `parts`, `model`, `builds` and `data`
    once: bool = False  # it runs at the smallest size alone, as one that takes `builds` always does

    @property
    def is_structural(self) -> bool:
        """Whether it judges the measured parts alone, and runs nothing."""
        return self.needs == ("parts",)

    def run(self, **given: Callable[[], Any]) -> Outcome:
        """Each of `given` makes an argument. A counterexample stands, even if the rule then cannot look further."""
        findings: list[Finding] = []
        try:
            steps = self.test(**{name: given[name]() for name in self.needs})
            outcome = Outcome("held", _drain(steps, findings) or "")
        except Unverified as unverified:
            outcome = unverified.outcome
        except Crash as crash:
            findings.append(crash.finding())
        except (VitspecError, HypothesisException):
            raise
        except Exception as error:
            outcome = unreadable(error)
        return broken(*(replace(one, clause=self.clause) for one in findings)) if findings else outcome


Rules = tuple[Rule, ...]


def clause(id: str, examples: int = 2, once: bool = False) -> Callable[[Test], Rule]:
    """Declare a rule of a clause. It yields a finding for each counterexample, and may return what it saw."""

    def declare(test: Test) -> Rule:
        needs = tuple(inspect.signature(test).parameters)
        return Rule(CLAUSES[id].id, test, examples, needs, once or "builds" in needs)

    return declare


def finding(seen: str, expected: str, location: Location | None = None, **more: Any) -> Finding:
    return Finding("", seen, expected, location, **more)


@cache
def load_rules(folder: Path = SUITE) -> Rules:
    return tuple(rule for path in sorted(folder.glob("test_*.py")) for rule in rules_in(path))


@cache
def rules_in(path: Path) -> Rules:
    # Not imported, so that it cannot clash with a user's own test_shape.py.
    module: dict[str, Any] = {"__name__": f"conformance.{path.stem}"}
    exec(compile(path.read_bytes(), path, "exec"), module)
    return tuple(value for value in module.values() if isinstance(value, Rule))


def deviations(rules: Rules, parts: object) -> list[Finding]:
    """All that the structural rules find in a model's parts, in the order of the forward pass."""
    found = (one for rule in rules if rule.is_structural for one in rule.run(parts=lambda: parts).findings)
    return sorted((one for one in found if not one.only_warns), key=lambda one: one.stage or 0)


def _drain(steps: Generator[Finding, None, str | None] | str | None, findings: list[Finding]) -> str | None:
    while isinstance(steps, Generator):
        try:
            findings.append(next(steps))
        except StopIteration as end:
            return end.value
    return steps
