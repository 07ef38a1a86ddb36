from dataclasses import replace
from pathlib import Path

import pytest

from tests.clauses.tiers import CHEAP
from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun

MODELS = Path(__file__).parents[1] / "models"


@pytest.fixture(scope="session")
def examine():
    def run(target, arguments=None, examples=2, clauses=CLAUSES, **settings):
        suite_run = SuiteRun(target, Settings(arguments or {}, examples, **settings))
        for clause in CLAUSES:
            if clause in clauses:
                suite_run.check(clause)
        return suite_run.result()

    return run


@pytest.fixture(scope="session")
def judge(examine):
    def run(target, clause, arguments=None, examples=1, **settings):
        """One clause alone, which is quicker than all."""
        result = examine(target, arguments, examples, [clause], **settings)
        return next(check for check in result.checks if check.id == clause)

    return run


def narrowed(result, clauses):
    """The result with the checks of these clauses alone, so that those which did not run leave its verdict alone."""
    return replace(result, checks=tuple(check for check in result.checks if check.id in clauses))


@pytest.fixture
def examine_sound(examine, all_clauses):
    """For `in_both_tiers`. The quick tier runs the cheap clauses and those in `also`, at one size."""

    def run(target, arguments=None, examples=2, also=()):
        if all_clauses:
            return examine(target, arguments, examples)
        clauses = CHEAP.union(also)
        return narrowed(examine(target, arguments, 1, clauses), clauses)

    return run


@pytest.fixture
def examine_fault(examine, all_clauses):
    """For `in_both_tiers`. The quick tier runs only the clauses that the fault is to break."""

    def run(target, broken, arguments=None, examples=2, **settings):
        clauses = CLAUSES if all_clauses else broken
        return narrowed(examine(target, arguments, examples, clauses, **settings), clauses)

    return run


@pytest.fixture(params=["small", pytest.param("large", marks=pytest.mark.full)])
def route(request, monkeypatch):
    """With "large", a tiny model is treated as one of millions of parameters is."""
    if request.param == "large":
        monkeypatch.setattr("vitspec.measuring.case.SMALL_MODEL", 0)
        monkeypatch.setattr("vitspec.tracing.drawn_weights.LEAST_OVERLAPPING", 2**8)
        monkeypatch.setattr("vitspec.tracing.recompute.LEAST_RELEASED", 2**6)
        monkeypatch.setattr("vitspec.measuring.large_batch._QUICK_SECONDS", 0.0)
        monkeypatch.setattr("vitspec.measuring.idle_draws.MOST_IMAGES", 2)


@pytest.fixture
def edited(tmp_path):
    """An editable model as a file, with each old text replaced by the new one that follows it."""

    def write(*texts, model="editable"):
        source = (MODELS / f"{model}.py").read_text()
        for old, new in zip(texts[::2], texts[1::2], strict=True):
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        path = tmp_path / f"net_{len(list(tmp_path.glob('*.py')))}.py"
        path.write_text(source)
        return str(path)

    return write
