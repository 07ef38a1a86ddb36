"""A slow test that is renamed must not slip into the quick tier, nor a quick one out of it."""

from pathlib import Path

import pytest

from tests.conftest import QUICK, TESTS, TIERS, tier_of


@pytest.mark.parametrize("entry", TIERS)
def test_an_entry_of_the_table_still_matches_a_test(entry):
    name, _, test = entry.partition("::")
    path = TESTS / name
    files = list(path.glob("test_*.py")) if path.is_dir() else [path]
    definition = f"\ndef {test}(" if test else "\ndef test_"
    assert any(file.exists() and definition in file.read_text(encoding="utf-8") for file in files)


def test_each_entry_decides_for_itself_and_a_new_test_is_quick():
    for entry, tier in TIERS.items():
        name, _, test = entry.partition("::")
        file = Path(name) if name.endswith(".py") else Path(name, "test_new.py")
        assert tier_of(file, test or "test_new") == tier, entry
    assert tier_of(Path("new/test_new.py"), "test_new") == QUICK
