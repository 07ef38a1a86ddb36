"""The seed alone decides what a rule is given."""

import importlib

from hypothesis import strategies as st

from vitspec.judging.clauses import for_drawn_examples
from vitspec.outcome import Held
from vitspec.scratch import scratch_storage


def drawn(seed):
    numbers = []

    def rule(data):
        numbers.append(data.draw(st.integers(0, 5000)))
        return Held("drawn")

    with scratch_storage():
        for_drawn_examples(rule, 300, seed)
    return numbers


def test_the_numbers_in_a_users_source_change_no_draw(tmp_path, monkeypatch):
    before = drawn(0)
    (tmp_path / "many_numbers.py").write_text(f"NUMBERS = {list(range(4000, 4050))}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("many_numbers")
    assert drawn(0) == before != drawn(1)
