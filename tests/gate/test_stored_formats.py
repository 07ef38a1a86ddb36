"""Files that users have stored keep working. Never rewrite those in stored/: add a migration, and a newer file."""

from pathlib import Path

import pytest

from tests.models.catalogue import VARIANTS
from tests.models.variants import Variant
from vitspec.clauses.examination import Examination
from vitspec.lock import read_lock
from vitspec.settings import Settings

FORMAT_1 = read_lock(Path(__file__).parent / "stored" / "format-1.lock")


@pytest.mark.parametrize("name", ["plain", "sincos_2d", "attention_pool", "many_at_once"])
def test_a_lock_of_format_1_still_holds(name):
    examination = Examination(Variant, Settings(VARIANTS[name], examples=1, locked=FORMAT_1[name]))
    assert examination.check("structure.locked").status == "passed"
