"""The pytest side of the conformance suite. It is loaded only when the suite is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vitspec.catalogue import CLAUSES

Test = Callable[[Any], None]  # asserts a clause of one specimen


@dataclass(frozen=True)
class ClauseTest:
    id: str
    test: Test


def clause(id: str) -> Callable[[Test], ClauseTest]:
    """Declare the test of a clause. Hypothesis draws its `specimen`: the model, built at one size."""
    return lambda test: ClauseTest(CLAUSES[id].id, test)
