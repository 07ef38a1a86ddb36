"""Accepting a part vouches for what it computes, and hides no lack of positions."""

import pytest

CUT, ADDED = "nn.Conv2d(3, dim, patch_size, patch_size)", "x = x + self.table"
STEMS = {
    "scaled tokens": (".flatten(2).mT", ".flatten(2).mT.sinh()"),
    "padded convolutions": (
        CUT,
        f"nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Softsign(), {CUT.replace('3', '8')})",
    ),
}
ENDS = {"a class token": (), "all the tokens": ("return self.head(pooled)", "return x")}
ACCEPT = {"*": "ours"}


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("stem", STEMS)
def test_a_model_without_positions_fails_behind_an_accepted_stem(stem, end, edited, judge):
    check = judge(edited(*STEMS[stem], *ENDS[end], ADDED, "pass"), "permutation.sensitive", accept=ACCEPT)
    assert check.status == "failed" and "cannot see where a patch lies" in check.message and check.location


@pytest.mark.full
@pytest.mark.parametrize("stem", STEMS)
def test_one_with_positions_passes(stem, edited, examine):
    result = examine(edited(*STEMS[stem]), examples=1, accept=ACCEPT)
    assert result.verdict == "pass" and "accepted" in {part.status for part in result.summary.parts}


@pytest.mark.full
def test_positions_may_lie_inside_the_accepted_part(edited, examine):
    result = examine(edited(ADDED, "x = (x * self.table).sinh()"), examples=1, accept=ACCEPT)
    assert result.verdict == "pass" and "accepted" in {part.status for part in result.summary.parts}
