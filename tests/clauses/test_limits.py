"""Clamps and caps that drawn numbers never reach."""

from pathlib import Path

import pytest
import torch

import vitspec
from tests.clauses.conftest import narrowed
from tests.clauses.tiers import CHEAP
from vitspec.config.lock import read_lock
from vitspec.config.settings import Settings
from vitspec.implementations.loading import load
from vitspec.judging.run import SuiteRun

STORED = Path(__file__).parents[1] / "gate" / "stored"
SOFTMAX, STREAM = "scores.softmax(-1)", "x = self.last(self.layers(x))"
TEMPERATURE = (
    *("        self.out = nn.Linear", "        self.heat = nn.Parameter(torch.zeros(heads, 1, 1))\n        self.out = nn.Linear"),
    *("scores * self.size**-0.5", "scores * self.heat.clamp(max=4.6).exp()"),
)  # fmt: skip
VARIANTS = {
    "cap": ("soft-capped logits", (SOFTMAX, "(50 * torch.tanh(scores / 50)).softmax(-1)")),
    "cap in the scale": ("soft-capped logits", ("scores * self.size**-0.5", "torch.tanh(scores * (self.size**-0.5 / 30)) * 30")),
    "cap before a bare exp": ("soft-capped logits", (SOFTMAX, "F.normalize((30 * (scores / 30).tanh()).exp(), 1, -1)")),
    "clamp": ("clamped logits", (SOFTMAX, "scores.clamp(-50, 50).softmax(-1)")),
    "clamp by where": ("clamped logits", (SOFTMAX, "torch.where(scores.abs() > 20, 20 * scores.sign(), scores).softmax(-1)")),
    "ceiling": ("clamped logits", (SOFTMAX, "scores.clamp(max=80).softmax(-1)")),
    "two bounds": ("clamped logits", (SOFTMAX, "scores.clamp(min=-100).clamp(max=80).softmax(-1)")),
    "temperature": ("clamped temperature", TEMPERATURE),
    "nan_to_num": ("guard against overflow", (SOFTMAX, f"{SOFTMAX}.nan_to_num()")),
    "float16's end": ("guard against overflow", (STREAM, "x = self.last(self.layers(x).clamp(-65000, 65000))")),
}  # fmt: skip
OPAQUE = {
    "stream": (STREAM, "x = self.last(self.layers(x.clamp(-500, 500)))"),
    "values": ("weights @ v", "weights @ v.clamp(-8, 8)"),
    "hidden": ("F.gelu(hidden)", "F.gelu(hidden.masked_fill(hidden > 100, 0))"),
    "logits": ("self.head(pooled)", "self.head(pooled).clamp(max=30)"),
}


def brief(examine, model, **settings):
    return narrowed(examine(model, examples=1, clauses=CHEAP, **settings), CHEAP)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_limit_is_a_variant(name, examine, edited):
    variant, edit = VARIANTS[name]
    result = brief(examine, edited(*edit))
    assert result.verdict == "pass" and variant in result.summary.variants


@pytest.mark.parametrize("name", OPAQUE)
def test_any_other_limit_leaves_its_part_opaque_until_it_is_accepted(name, examine, edited):
    model = edited(*OPAQUE[name])
    result = brief(examine, model)
    opaque = [part for part in result.summary.parts if part.status == "opaque"]
    assert result.verdict == "unverified" and (
        "clamp" in opaque[0].location.source or "100" in opaque[0].location.source
    )
    assert brief(examine, model, accept={part.name: "meant" for part in opaque}).verdict == "pass"


def test_a_floor_under_a_norm_is_part_of_the_norm(examine, edited):
    norm = "F.normalize(x, dim=-1) * x.shape[-1] ** 0.5 * self.second.weight + self.second.bias"
    result = brief(examine, edited("self.second(x)", norm))
    assert result.verdict == "pass" and "guard against overflow" not in result.summary.variants


def test_a_clamp_that_ordinary_logits_reach_is_no_variant(judge, edited):
    assert judge(edited(SOFTMAX, "scores.clamp(-0.5, 0.5).softmax(-1)"), "structure.heads").status == "unverified"


def test_a_wrong_scale_under_a_cap_is_found(judge, edited):
    model = edited("scores * self.size**-0.5", "torch.tanh(scores * (0.1 / 30)) * 30")
    assert judge(model, "scaling.attention").status == "failed"


def test_the_reference_has_the_clamp(edited):
    model = load(edited(*VARIANTS["clamp"][1]), Settings()).own().model.eval().double()
    for layer in model.layers:
        layer.mixer.qkv.weight.data *= 30
    images = torch.randn(2, 3, 16, 16, dtype=torch.float64)
    torch.testing.assert_close(vitspec.to_reference(model, in_process=True)(images), model(images))


@pytest.mark.parametrize("name", ["clamp", "temperature"])
def test_diff_tells_a_model_with_a_limit_from_one_without(name, edited):
    edit = VARIANTS[name][1]
    without = [text.replace(".clamp(max=4.6)", "").replace(".clamp(-50, 50)", "") for text in edit]
    with pytest.raises(AssertionError, match="are not equivalent"):
        vitspec.assert_equivalent(edited(*edit), edited(*without), in_process=True)


def lock_check(model, locked):
    return SuiteRun(model, Settings(examples=1, locked=locked)).check("structure.locked")


@pytest.mark.parametrize("name", ["clamp", "nan_to_num"])
def test_a_lock_notices_a_limit_that_comes_or_goes(name, edited):
    plain, limited = edited(), edited(*VARIANTS[name][1])
    assert lock_check(limited, SuiteRun(plain, Settings()).fingerprint()).status == "failed"
    assert lock_check(plain, SuiteRun(limited, Settings()).fingerprint()).status == "failed"


def test_a_lock_notices_another_bound_on_a_temperature(edited):
    locked = SuiteRun(edited(*TEMPERATURE), Settings()).fingerprint()
    check = lock_check(edited(*[text.replace("4.6", "2.3") for text in TEMPERATURE]), locked)
    assert check.status == "failed" and "clamp(4.6)" in check.message and "2.3" in check.location.source


RELEASED = {
    "clamp": VARIANTS["clamp"][1],
    "temperature": TEMPERATURE,
    "values": OPAQUE["values"],
    "default_eps": ("nn.LayerNorm(dim), nn.LayerNorm(dim)", "nn.RMSNorm(dim), nn.RMSNorm(dim)"),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_lock_that_knew_of_no_limit_holds_until_the_model_changes(name, edited):
    locked = read_lock(STORED / "01e12f8-limits.lock")[f"{name}.py"]
    assert lock_check(edited(*RELEASED[name]), locked).status == "passed"
    assert lock_check(edited(*RELEASED[name], "F.gelu", "F.relu"), locked).status != "passed"
