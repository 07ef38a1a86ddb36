"""A case of a table is judged twice: on the clauses that bear on it in the quick tier, and on all in the full one."""

import pytest

from vitspec.catalogue import CLAUSES

# These build or run the model many more times, and take three quarters of an examination.
COSTLY = {
    "shape.output",
    "permutation.batch",
    "structure.options",
    "equivalence.paths",
    "equivalence.precision",
    "training.dropout",
    "training.state",
}
CHEAP = CLAUSES.keys() - COSTLY


def in_both_tiers(names, always_all=()):
    """Parametrise a test by `name`, and by the `all_clauses` that `examine_sound` and `examine_fault` read.

    The cases in `always_all` run once, on all clauses and in the quick tier.
    """
    assert set(always_all) <= set(names)
    cases = []
    for name in names:
        if name in always_all:
            cases.append(pytest.param(name, True, id=f"all-{name}"))
        else:
            cases.append(pytest.param(name, False, id=f"bearing-{name}"))
            cases.append(pytest.param(name, True, id=f"all-{name}", marks=pytest.mark.full))
    return pytest.mark.parametrize(("name", "all_clauses"), cases)
