"""A design that needs some number of tokens is drawn with enough of them. Any other crash at a size still fails."""

import pytest

from vitspec.config.lock import BEHAVIOUR, LIMITS, SECOND_SIZE
from vitspec.config.settings import Settings
from vitspec.implementations.loading import load
from vitspec.judging.run import SuiteRun

SOFTMAX, CUT = "scores.softmax(-1)", "x = self.cut(images).flatten(2).mT"
ALL = {"*": "ours"}
LARGE_DEFAULT = "image_size=16", "image_size=32"
# Ways to keep each query's 32 best keys, or all of them where there are no more.
BEST = "scores.topk(min(32, x.shape[1]))"
CAPPED = {
    "a threshold": f"scores.masked_fill(scores < {BEST}.values[..., -1:], -math.inf).softmax(-1)",
    "a scatter": f"torch.zeros_like(scores).scatter(-1, {BEST}.indices, {BEST}.values.softmax(-1))",
    "ranks": "scores.masked_fill((-scores).argsort(-1).argsort(-1) >= 32, -math.inf).softmax(-1)",
    "a condition": (
        "(scores if x.shape[1] <= 32 else scores.where(scores >= scores.topk(32)[0][..., -1:], -math.inf)).softmax(-1)"
    ),
}


def best(count, axis=-1):
    return SOFTMAX, f"scores.masked_fill(scores < scores.topk({count}).values[..., -1:], -math.inf).softmax({axis})"


def needing(condition):
    return CUT, f"{CUT}\n        side = math.isqrt(x.shape[1])\n        assert {condition}"


def sides(path):
    implementation = load(path, Settings())
    cases = [*implementation.cases(), implementation.canonical()]
    return [min(implementation.plan.geometry(case.size).grid) for case in cases]


@pytest.mark.parametrize("count, least", [(5, 2), (6, 3), (20, 5), (100, 10)])
def test_grids_start_at_the_least_that_runs(count, least, edited):
    drawn = sides(edited(*best(count)))
    assert least <= min(drawn) <= least + 1 and len(set(drawn)) > 1


def test_the_locked_grid_stays_if_it_is_large_enough(edited):
    assert sides(edited(*best(6)))[-1] == sides(edited())[-1]


@pytest.mark.full
def test_such_a_design_passes_with_a_note(edited, examine):
    result = examine(edited(*best(20), *LARGE_DEFAULT), accept=ALL)
    assert result.verdict == "pass"
    assert "No grid below 5 x 5 was drawn, since those crash or leave a selection idle." in result.notes


def test_a_fault_in_it_is_found_on_the_larger_grids(edited, judge):
    assert judge(edited(*best(20, axis=-2)), "scaling.softmax", accept=ALL).status == "failed"


@pytest.mark.parametrize("name", CAPPED)
def test_grids_are_large_enough_for_a_selection_to_leave_keys_out(name, edited):
    assert min(sides(edited(SOFTMAX, CAPPED[name]))) == 6


def test_a_sort_that_keeps_all_needs_no_larger_grid(edited):
    assert sides(edited(SOFTMAX, f"{SOFTMAX} + 0 * scores.sort().values")) == sides(edited())


@pytest.mark.full
def test_a_capped_selection_is_no_ordinary_attention(edited, examine):
    path = edited(SOFTMAX, CAPPED["a threshold"])
    assert examine(path).verdict == "unverified"
    assert examine(path, accept=ALL).verdict == "pass"


def test_a_lock_holds_the_number_of_keys(edited, judge):
    capped = CAPPED["a threshold"]
    locked = SuiteRun(edited(SOFTMAX, capped), Settings(accept=ALL)).fingerprint()
    assert judge(edited(SOFTMAX, capped), "structure.locked", accept=ALL, locked=locked).status == "passed"
    for count in ("33", "64"):
        changed = judge(edited(SOFTMAX, capped.replace("32", count)), "structure.locked", accept=ALL, locked=locked)
        assert changed.status == "failed" and changed.location


def test_a_released_lock_holds_at_the_grid_that_it_was_written_on(edited, judge):
    plain = SuiteRun(edited(), Settings()).fingerprint()
    facts = {key: fact for key, fact in plain.items() if not key.startswith((BEHAVIOUR, SECOND_SIZE, LIMITS))}
    capped = SOFTMAX, CAPPED["a threshold"]
    check = judge(edited(*capped), "structure.locked", locked=facts)
    assert check.status == "passed", check.message
    assert judge(edited(*capped, "F.gelu", "F.relu"), "structure.locked", locked=facts).status == "failed"


def test_a_guard_for_few_tokens_keeps_the_lock(edited, judge):
    locked = SuiteRun(edited(*best(20), *LARGE_DEFAULT), Settings(accept=ALL)).fingerprint()
    guarded = edited(*best("min(20, x.shape[1])"), *LARGE_DEFAULT)
    assert judge(guarded, "structure.locked", accept=ALL, locked=locked).status == "passed"


@pytest.mark.parametrize("condition", ["side == 4", "side == 14", "side % 2", "side % 2 == 0", "side < 4"])
def test_a_grid_that_is_written_in_or_must_divide_still_fails(condition, edited, judge):
    assert judge(edited(*needing(condition)), "shape.output", examples=12).status == "failed"
