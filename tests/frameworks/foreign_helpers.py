from importlib.util import find_spec
from pathlib import Path

import pytest

from vitspec.config.settings import Settings
from vitspec.implementations.finding.importing import resolve
from vitspec.judging.run import SuiteRun

MODELS = Path(__file__).parents[1] / "models" / "foreign"


def needs(*packages):
    return pytest.mark.skipif(not all(map(find_spec, packages)), reason=f"needs {', '.join(packages)}")


def edited(folder, name, *pairs, append=""):
    """A copy of a model's file, with each old text replaced by the next."""
    source = (MODELS / f"{name}.py").read_text()
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (path := folder / f"{name}.py").write_text(source + append)
    return str(path)


def imported(path):
    return resolve(path, Settings()).found


def judged(impl, *clauses, **settings):
    """At one size, on these clauses or on all."""
    run = SuiteRun(impl, Settings(**{"examples": 1} | settings))
    for clause in clauses:
        run.check(clause)
    return run.result() if clauses else run.run()


def check_of(result, clause):
    assert result.error is None
    return next(check for check in result.checks if check.id == clause)


def troubles(result):
    bad = {check.id: check.message for check in result.checks if check.status in ("failed", "unverified")}
    return result.error or bad
