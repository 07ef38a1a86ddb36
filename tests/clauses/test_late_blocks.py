"""What a model does only from some late block on is judged, though the drawn models have two to four blocks."""

import pytest
from torch import nn

from tests.gate.stored.released import late_norms
from tests.models.editable import Net
from tests.models.families.pooled import Stage
from vitspec.config.settings import Settings
from vitspec.implementations.loading import load
from vitspec.judging.matching import Pattern, judged
from vitspec.judging.run import SuiteRun
from vitspec.workers.hosting import InProcess

DEEP = "depth=2, heads=4, num_classes=10):", "depth=8, heads=4, num_classes=10, late=5):"
NUMBERED = (
    "        self.last =",
    "        for number, layer in enumerate(self.layers):\n"
    "            layer.mixer.number, layer.mixer.late = number, late\n"
    "        self.last =",
)
SCALING = "        scores = scores * self.size**-0.5\n"
LATE_TOKEN = (
    "        x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1)\n        x = x + self.table\n",
    "        x = x + self.table[1:]\n",
    "        x = self.last(self.layers(x))\n",
    "        for layer in self.layers:\n"
    "            if layer.mixer.number == layer.mixer.late:\n"
    "                x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1)\n"
    "            x = layer(x)\n"
    "        x = self.last(x)\n",
)


def unscaled(condition):
    return SCALING, f"        scores = scores * (1.0 if {condition} else self.size**-0.5)\n"


@pytest.mark.parametrize(
    ("condition", "arguments", "depth"),
    [
        ("self.number >= self.late", {}, 6),
        ("self.number >= self.late", {"late": 7}, 8),
        ("self.number == 6", {}, 7),
        ("self.number in (4, 7)", {}, 5),
        ("self.number % 5 == 4", {}, 5),
    ],
)
def test_a_fault_in_a_late_block_is_found(condition, arguments, depth, edited, examine):
    result = examine(edited(*DEEP, *NUMBERED, *unscaled(condition)), arguments, 1, ["scaling.attention"])
    assert result.cause == "scaling.attention"
    assert any(f"at least {depth} blocks" in note for note in result.notes)


@pytest.mark.parametrize("faulty_stage", [1, 2, None])
def test_each_stage_of_a_pyramid_is_deep_enough(faulty_stage, examine):
    class Pyramid(nn.Module):
        def __init__(self, img_size=32, patch_size=2, dims=(8, 16, 32), depths=(2, 7, 9), heads=(2, 2, 4)):
            super().__init__()
            self.stages, side = nn.Sequential(), img_size
            for number, (dim, depth, count) in enumerate(zip(dims, depths, heads, strict=True)):
                channels, stride = (dims[number - 1], 2) if number else (3, patch_size)
                side = -(-side // stride)
                self.stages.append(stage := Stage(channels, dim, stride, side**2, depth, count, ratio=1))
                for block in stage.blocks[5:] if number == faulty_stage else ():
                    block.attn.scale = 1.0

        def forward(self, images):
            return self.stages(images).flatten(2).mean(2)

    result = examine(Pyramid, examples=10, clauses=["scaling.attention"])
    assert result.error is None
    assert result.cause == (None if faulty_stage is None else "scaling.attention")


@pytest.mark.parametrize("default", ["", "=None"])
def test_a_depth_without_a_default_is_taken_to_be_the_usual_one(default, edited):
    signature = "image_size=16, patch_size=4, dim=32, depth=2, heads=4, num_classes=10):"
    other = f"depth{default}, image_size=16, patch_size=4, dim=32, heads=4, num_classes=10, late=9):"
    model = edited(signature, other, *NUMBERED, *unscaled("self.number >= self.late"))
    assert load(model, Settings()).plan.least_depth == 10


@pytest.mark.parametrize("pooled", ["x[:, 0]", "x.mean(1)"])
def test_a_token_that_joins_late_is_neither_blamed_nor_missed(pooled, edited, examine):
    result = examine(edited(*DEEP, *NUMBERED, *LATE_TOKEN, "pooled = x[:, 0]", f"pooled = {pooled}"), examples=1)
    assert result.verdict == "unverified"
    assert not [check.id for check in result.checks if check.status == "failed"]


@pytest.mark.parametrize(
    "edit",
    [
        unscaled("self.number >= 8"),  # which the default depth does not reach either
        (SCALING, "        scores = scores * self.size**-0.5 / (self.number + 1)\n"),
        ("return self.head(pooled)", "return self.head(pooled) / len(self.layers)"),
    ],
)
def test_a_model_stays_small_if_more_blocks_show_nothing_new(edit, edited):
    implementation = load(edited(*DEEP, *NUMBERED, *edit), Settings())
    assert implementation.plan.least_depth == 0 and not implementation.notes


def test_a_depth_that_the_user_sets_is_kept(edited, examine):
    model = edited(*DEEP, *NUMBERED, *unscaled("self.number >= self.late"))
    assert examine(model, {"depth": 3}, 1, ["scaling.attention"]).cause is None


def test_late_blocks_that_no_small_model_runs_are_said_to_be_unseen(edited):
    needs_width = SCALING, f"{SCALING}        assert self.number < self.late or x.shape[-1] == 32\n"
    (note,) = load(edited(*DEEP, *NUMBERED, *needs_width), Settings()).notes
    assert "later blocks do was not looked at" in note


def test_a_lock_holds_the_late_blocks(edited):
    def with_other_eps(start):
        late_eps = f"        for layer in self.layers[{start}:]:\n            layer.second.eps = 1e-6\n"
        return edited(*DEEP, "        self.last =", f"{late_eps}        self.last =")

    locked = SuiteRun(with_other_eps(5), Settings()).fingerprint()
    for start, status in ((5, "passed"), (4, "failed"), (6, "failed"), (8, "failed")):
        suite_run = SuiteRun(with_other_eps(start), Settings(examples=1, locked=locked))
        assert suite_run.check("structure.locked").status == status


def plain(image_size=16, patch_size=4, dim=32, depth=8, heads=4, num_classes=10):
    return Net(image_size, patch_size, dim, depth, heads, num_classes)


@pytest.mark.parametrize(
    ("pattern", "model", "cause"),
    [(late_norms, late_norms, None), (plain, late_norms, "structure.locked"), (late_norms, plain, "structure.locked")],
)
def test_like_compares_the_late_blocks(pattern, model, cause):
    run = InProcess(SuiteRun(model, Settings(examples=1)))
    result = judged(run, ["structure.locked"], Pattern(pattern, Settings()))
    (check,) = (check for check in result.checks if check.id == "structure.locked")
    assert (result.cause, check.status) == (cause, "failed" if cause else "passed")
