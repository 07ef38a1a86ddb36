"""Talking heads: sound spellings pass, faults inside are found, and the weights port."""

import pytest

import vitspec
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun

LINE = "\n        "
SOFTMAX = "scores.softmax(-1)"
MIX = "torch.einsum('bhij,hg->bgij', "
LINEAR = (
    *("self.out =", f"self.before, self.after = nn.Linear(heads, heads), nn.Linear(heads, heads){LINE}self.out ="),
    *(SOFTMAX, "self.after(self.before(scores.movedim(1, 3)).softmax(2)).movedim(3, 1)"),
)
SPELLINGS = {
    "linear layers": LINEAR,
    "convolutions": (
        *("self.out =", f"self.before, self.after = (nn.Conv2d(heads, heads, 1) for _ in 'ab'){LINE}self.out ="),
        *(SOFTMAX, "self.after(self.before(scores).softmax(-1))"),
    ),
    "einsum, with no biases": (
        *("self.out =", f"self.mixing = nn.Parameter(torch.randn(2, heads, heads)){LINE}self.out ="),
        SOFTMAX,
        f"{MIX}{MIX}scores, self.mixing[0]).softmax(-1), self.mixing[1])",
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_is_a_variant(name, examine, edited):
    result = examine(edited(*SPELLINGS[name]), examples=3)
    assert result.verdict == "pass" and result.max_error <= 1e-9
    assert "talking heads" in result.summary.variants
    assert {check.id for check in result.checks if check.status == "warned"} <= {"shape.refusal"}


@pytest.mark.parametrize(
    ("cause", "old", "new"),
    [
        ("scaling.attention", "scores * self.size**-0.5", "scores"),
        ("scaling.softmax", ".softmax(2)", ".softmax(-1)"),
        ("structure.heads", "mixed.transpose(1, 2).flatten(2)", "mixed.reshape(x.shape)"),
        ("training.parameters", "self.after(self.before(", "self.before(self.before("),
    ],
)
def test_a_fault_inside_is_found(cause, old, new, examine, edited):
    assert examine(edited(*LINEAR, old, new)).cause == cause


def test_a_further_step_is_opaque(examine, edited):
    assert examine(edited(*LINEAR, "weights @ v", "weights.tanh() @ v")).verdict == "unverified"


def test_the_attentions_of_cait_are_verified(examine):
    parts = examine("timm:cait_xxs24_224", {"depth": 2}, examples=1).summary.parts
    assert [part.status for part in parts if part.name in ("blocks.0.attn", "blocks.1.attn")] == ["verified"] * 2


def test_it_ports_and_is_locked(examine, edited):
    linear, convolved, plain = edited(*LINEAR), edited(*SPELLINGS["convolutions"]), edited()
    vitspec.assert_equivalent(linear, convolved)
    assert "blocks.0.attn.mix_logits.weight" in vitspec.to_reference(linear).state_dict()
    with pytest.raises(AssertionError, match="talking heads"):
        vitspec.assert_equivalent(linear, plain)
    assert examine(linear, locked=SuiteRun(plain, Settings()).fingerprint()).cause == "structure.locked"
