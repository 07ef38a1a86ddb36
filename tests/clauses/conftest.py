from pathlib import Path

import pytest

from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun

MODELS = Path(__file__).parents[1] / "models"


@pytest.fixture(scope="session")
def examine():
    def run(target, arguments=None, examples=2, clauses=CLAUSES, **settings):
        suite_run = SuiteRun(target, Settings(arguments or {}, examples, **settings))
        for clause in (clause for clause in CLAUSES if clause in clauses):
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


@pytest.fixture(params=["small", "large"])
def route(request, monkeypatch):
    """With "large", a tiny model is treated as one of millions of parameters is."""
    if request.param == "large":
        monkeypatch.setattr("vitspec.measuring.case.SMALL_MODEL", 0)
        monkeypatch.setattr("vitspec.tracing.drawn_weights.LEAST_OVERLAPPING", 2**8)
        monkeypatch.setattr("vitspec.tracing.thrift.LEAST_RELEASED", 2**6)
        monkeypatch.setattr("vitspec.measuring.large_batch._QUICK_SECONDS", 0)
        monkeypatch.setattr("vitspec.measuring.foreign_draws.MOST_IMAGES", 2)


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
