"""An error of vitspec's own leaves a user's model unverified, and fails a test."""

import pytest

from tests.models.editable import Net
from vitspec.config.settings import Settings
from vitspec.errors import RAISE_BUGS
from vitspec.judging.run import SuiteRun
from vitspec.recovery.parts import readout


@pytest.fixture
def broken_recogniser(monkeypatch):
    monkeypatch.setattr(readout, "recognise", lambda *_: [][0])


def test_a_bug_is_raised_under_the_tests(broken_recogniser):
    with pytest.raises(IndexError):
        SuiteRun(Net, Settings(examples=1)).check("equivalence.forward")


def test_a_bug_leaves_a_users_model_unverified(broken_recogniser, monkeypatch):
    monkeypatch.delenv(RAISE_BUGS)
    check = SuiteRun(Net, Settings(examples=1)).check("equivalence.forward")
    assert check.status == "unverified" and "internal error at" in check.message
