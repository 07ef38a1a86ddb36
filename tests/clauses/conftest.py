from pathlib import Path

import pytest

from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun

MODELS = Path(__file__).parents[1] / "models"


@pytest.fixture(scope="session")
def examine():
    def run(target, arguments=None, examples=2, **settings):
        return SuiteRun(target, Settings(arguments or {}, examples, **settings)).run()

    return run


@pytest.fixture(scope="session")
def judge():
    def run(target, clause, arguments=None, examples=1, **settings):
        """One clause alone, which is quicker than all."""
        suite_run = SuiteRun(target, Settings(arguments or {}, examples, **settings))
        suite_run.check(clause)
        return next(check for check in suite_run.result().checks if check.id == clause)

    return run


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
