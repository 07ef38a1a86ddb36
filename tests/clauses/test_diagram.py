"""The page draws green only what its list of parts calls verified."""

import re

import pytest

from vitspec.reporting.diagram import diagram
from vitspec.reporting.html import html_report

EDITS = {
    "failed with no stage": ("mixed.transpose(1, 2).flatten(2)", "mixed.reshape(x.shape)"),
    "failed with stages": ("scores * self.size**-0.5", "scores"),
    "opaque": ("weights @ v", "(weights @ v).sinh()"),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_block_whose_attention_is_not_verified_is_not_green(name, edited, examine):
    result = examine(edited(*EDITS[name]), examples=1)
    groups = diagram(result.summary)
    looks = [box.look for group in groups for box in group.boxes if re.search("attn|attended|mixer", box.name)]
    assert len(looks) >= 2 and "matches" not in looks
    assert [group.has_failed for group in groups if group.block] == [name.startswith("failed")] * 2
    assert ('class="group block faulty"' in html_report([result])) == name.startswith("failed")


def test_a_sound_model_is_all_green(edited, examine):
    images, *others = (box for group in diagram(examine(edited(), examples=1).summary) for box in group.boxes)
    assert images.name == "images" and {box.look for box in others} == {"matches"}
