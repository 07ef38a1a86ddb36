"""A model is read part by part. An opaque part is never a pass and never a fault, until the user vouches for it."""

import pytest

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.judging.run import SuiteRun

LINE = "\n        "
NO_SCALE = ("scores * self.size**-0.5", "scores * 1")
BRANCHES = {"blocks.0.attn", "blocks.0.mlp", "blocks.1.attn", "blocks.1.mlp"}
LAYERS = "x = self.last(self.layers(x))"
STEM = (
    "nn.Conv2d(3, dim, patch_size, patch_size)",
    "nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Softsign(), "
    "nn.Conv2d(8, dim, patch_size, patch_size))",
)


def between(step, *layers):
    made = ("self.head =", LINE.join([*layers, "self.head ="]))
    return (LAYERS, f"x = self.layers[0](x){LINE}{step}{LINE}x = self.last(self.layers[1:](x))", *made)


# name -> (the opaque part's name, then the edits)
UNKNOWN = {
    "a stem with an unknown activation": ("cut", *STEM),
    "a step on each token": ("between.*", *between("x = x + x.sin().mean(-1, keepdim=True)")),
    "a step across tokens": ("between.*", *between("x = x + x.cumsum(1) / 8")),
    "a table that scales the stream": ("between.*", *between("x = x * (1 + self.table)")),
    "a convolution between blocks": (
        "peg",
        *between("x = x + self.peg(x.mT).mT", "self.peg = nn.Conv1d(dim, dim, 3, padding=1)"),
    ),
    "a norm between blocks": ("extra", *between("x = self.extra(x)", "self.extra = nn.LayerNorm(dim)")),
    "tokens chosen by their values": (
        "between.*",
        *between("x = x.gather(1, x[..., :1].topk(3, 1).indices.expand(-1, -1, x.shape[2]))"),
        *("x[:, 0]", "x.mean(1)"),
    ),
    "tokens that are pooled in pairs": ("between.*", *between("x = F.avg_pool1d(x.mT, 2).mT"), "x[:, 0]", "x.mean(1)"),
    "a step after the last block": ("tail", LAYERS, f"x = self.layers(x){LINE}x = self.last(x + x.cumsum(1) / 8)"),
    "a step after the head": ("tail", "self.head(pooled)", "self.head(pooled).cumsum(-1)"),
    "a head that reads every block": (
        "mix",
        *(LAYERS, f"taps = [x := layer(x) for layer in self.layers]{LINE}x = sum(map(self.mix, taps)).sin()"),
        *("self.last = nn.LayerNorm(dim)", "self.mix = nn.Linear(dim, dim)"),
    ),
    "a head that adds an early block's tokens": (
        "mix",
        *(LAYERS, f"early = self.layers[0](x){LINE}x = self.layers[1:](early)[:, 1:] + self.mix(early[:, 1:]).sin()"),
        *("self.last = nn.LayerNorm(dim)", "self.mix = nn.Linear(dim, dim)"),
    ),
    "prompts that are replaced": (
        "between.*",
        *between(
            "x = torch.cat([x[:, :-1], self.prompt.expand(len(x), 1, -1)], 1)",
            "self.prompt = nn.Parameter(torch.randn(dim))",
        ),
    ),
    "a batch norm after the final norm": (
        "tail",
        *("self.head =", f"self.neck = nn.BatchNorm1d(dim){LINE}self.head =", "(pooled)", "(self.neck(pooled))"),
    ),
    "a further output": ("tail", "return self.head(pooled)", "return self.head(pooled), x.cumsum(1)"),
}


def statuses(result):
    return {check.id: check.status for check in result.checks}


def with_status(result, status):
    return [part.name for part in result.summary.parts if part.status == status]


def roots(result):
    return {check.id for check in result.checks if check.status == "failed" and not check.because}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_part_is_opaque_and_the_blocks_are_verified(name, examine, edited):
    part, *edits = UNKNOWN[name]
    result = examine(edited(*edits), {"depth": 2}, examples=1, clauses=["equivalence.forward"])
    assert with_status(result, "opaque")[0] == part
    assert set(with_status(result, "verified")) >= BRANCHES


@pytest.mark.full
@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_part_blinds_nothing_else_and_accepting_it_hides_no_fault(name, examine, edited):
    part, *edits = UNKNOWN[name]
    sound_file, faulty_file = edited(*edits), edited(*edits, *NO_SCALE)
    sound = examine(sound_file, {"depth": 2})
    assert (sound.verdict, sound.max_error) == ("unverified", None)
    assert with_status(sound, "opaque")[0] == part
    assert set(with_status(sound, "verified")) >= BRANCHES
    assert statuses(sound)["scaling.attention"] == "passed"
    assert {clause for clause, status in statuses(sound).items() if status == "warned"} <= {"shape.refusal"}

    faulty = examine(faulty_file, {"depth": 2})
    assert roots(faulty) == {"scaling.attention"}
    assert with_status(faulty, "failed") == ["blocks.0.attn", "blocks.1.attn"]

    accept = dict.fromkeys(with_status(sound, "opaque"), "ours")
    result = examine(sound_file, {"depth": 2}, accept=accept)
    assert result.verdict == "pass", [check for check in result.checks if check.status in ("failed", "unverified")]
    assert set(with_status(result, "accepted")) == set(accept) and result.max_error <= 1e-9
    assert examine(faulty_file, accept=accept).cause == "scaling.attention"


@pytest.mark.full
@pytest.mark.parametrize(
    ("cause", "edits"),
    [
        ("equivalence.gradients", ("x + self.down", "x.detach() + self.down")),
        ("permutation.batch", ("self.cut(images)", "self.cut(images - images.mean(0))")),
        ("training.eval", ("self.cut(images)", "self.cut(F.dropout(images))")),
        ("structure.readout", ("x[:, 0]", "x[:, 1]")),
        ("scaling.parameters", ("range(depth)", "range(depth + 1)")),
    ],
)
def test_other_faults_show_beside_an_accepted_part(cause, edits, examine, edited):
    assert examine(edited(*STEM, *edits), accept={"*": "ours"}).cause == cause


OTHER_MLPS = {
    "experts": (
        *("self.mixer = ", f"self.router = nn.Linear(dim, 1){LINE}self.mixer = "),
        *(
            "hidden = self.up(self.second(x))",
            "hidden = self.up(self.second(x) * self.router(self.second(x)).sigmoid())",
        ),
    ),
    "an adapter beside it": (
        *(
            "self.mixer = ",
            f"self.adapter = nn.Sequential(nn.Linear(dim, 4), nn.ReLU(), nn.Linear(4, dim)){LINE}self.mixer = ",
        ),
        *("self.down(hidden)", "self.down(hidden) + 0.1 * self.adapter(x)"),
    ),
    "a depthwise convolution": (
        *(
            "self.mixer = ",
            f"self.local = nn.Conv1d(2 * dim, 2 * dim, 3, padding=1, groups=2 * dim){LINE}self.mixer = ",
        ),
        *("x + self.down(hidden)", "x + self.down(self.local(hidden.mT).mT)"),
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("name", OTHER_MLPS)
def test_an_unknown_mlp_is_no_fault(name, examine, edited):
    result = examine(edited(*OTHER_MLPS[name]), {"depth": 2})
    assert (result.verdict, statuses(result)["structure.mlp"]) == ("unverified", "unverified")
    assert {"blocks.0.attn", "blocks.1.attn"} <= set(with_status(result, "verified"))


POWER_MEAN = ("x[:, 0]", "x.clamp(min=1e-6).pow(3).mean(1).pow(1 / 3)")


@pytest.mark.full
@pytest.mark.parametrize(
    ("cause", "edits"),
    [
        ("permutation.sensitive", (*POWER_MEAN, "x = x + self.table", "pass")),
        ("structure.readout", (*POWER_MEAN, "self.head(pooled)", "self.head(pooled).softmax(-1)")),
        ("structure.readout", ("x[:, 0]", "x[:, 1]", "self.head(pooled)", "self.head(pooled.cumsum(-1))")),
        ("shape.patches", (*STEM, ".flatten(2).mT", ".reshape(len(images), -1, self.token.shape[-1])")),
    ],
)
def test_a_fault_at_the_edge_of_an_accepted_part_shows(cause, edits, examine, edited):
    assert roots(examine(edited(*edits), accept={"*": "ours"})) == {cause}


@pytest.mark.full
def test_an_ignored_argument_is_a_fault_of_its_own(examine, edited):
    result = examine(edited("Mixer(dim, heads)\n", "Mixer(dim, 1)\n", "x + self.down", "x + 0.5 * self.down"))
    assert roots(result) == {"scaling.parameters", "structure.residual"}


@pytest.mark.full
def test_a_map_for_each_class_is_a_sound_output(examine, edited):
    result = examine(edited("self.head(pooled)", "self.head(x[:, 1:]).mT[..., None]"))
    assert result.verdict == "pass"


@pytest.mark.full
def test_nothing_is_said_to_be_missing_beside_an_opaque_part(examine, judge, edited):
    no_table = examine(edited("x = x + self.table", "x = (x * self.table).sinh()"))
    assert (no_table.verdict, statuses(no_table)["permutation.sensitive"]) == ("unverified", "unverified")
    no_norm = edited("self.last(self.layers(x))", "self.layers(x).cumsum(-1)")
    assert judge(no_norm, "structure.final-norm", examples=2).status == "unverified"


def test_an_opaque_part_with_a_softmax_may_be_an_attention(judge, edited):
    mixing = "x = x + (torch.cdist(x, x).softmax(-1)[..., None] * x[:, None]).mean(2)"
    assert judge(edited(*between(mixing)), "scaling.attention", examples=2).status == "unverified"


@pytest.mark.full
def test_an_attention_with_a_fault_and_a_table_may_hold_the_positions(examine, edited):
    table = "scores + torch.arange(x.shape[1] ** 2).view(x.shape[1], -1).sin()"
    result = examine(edited("x = x + self.table", "pass", "scores.softmax(-1)", f"({table}).softmax(-2)"))
    assert roots(result) == {"scaling.softmax"}


@pytest.mark.full
@pytest.mark.parametrize("impl", ["timm:levit_128s", "transformers:MobileViTModel", "vit_pytorch.simple_vit_with_fft"])
def test_a_hybrid_of_unknown_design_raises_no_alarm(impl, examine):
    assert examine(impl, examples=1).verdict == "unverified"


@pytest.mark.full
def test_a_step_that_is_blind_to_order_cannot_hold_the_positions(examine, edited):
    assert (
        examine(edited(*UNKNOWN["a step on each token"][1:], "x = x + self.table", "pass")).cause
        == "permutation.sensitive"
    )


@pytest.mark.full
def test_an_entry_that_matches_nothing_is_reported_and_fails_a_strict_run(examine, edited):
    path = edited(
        "x = self.cut(", "assert not any(n % self.cut.stride[0] for n in images.shape[2:])\n        x = self.cut("
    )
    assert examine(path, strict=True).verdict == "pass"
    lenient, strict = (examine(path, accept={"cut": "ours"}, strict=strict) for strict in (False, True))
    assert (lenient.verdict, lenient.unused_accepts) == ("pass", {"cut": "ours"})
    assert strict.verdict == "fail"


def test_the_lock_notices_a_change_in_an_accepted_part_and_beside_it(examine, edited):
    accept = {"cut": "ours"}
    with pytest.raises(VitspecError, match="`cut`"):
        SuiteRun(edited(*STEM), Settings()).fingerprint()
    locked = SuiteRun(edited(*STEM), Settings(accept=accept)).fingerprint()

    def against(*edits):
        return SuiteRun(edited(*STEM, *edits), Settings(accept=accept, locked=locked)).check("structure.locked")

    assert against().status == "passed"
    assert against("self.cut =", f"self.spare = nn.Linear(3, 3){LINE}self.cut =").status == "passed"
    assert "The accepted part `cut` computes something else" in against("nn.ReLU()", "nn.GELU()").message
    assert "The accepted part `cut`" in against("nn.BatchNorm2d(8)", "nn.BatchNorm2d(8, eps=1e-3)").message
    assert "blocks.*.mlp.activation was gelu, and is now relu" in against("F.gelu", "F.relu").message


@pytest.mark.full
def test_res_post_norm_is_one_cause_and_exact_once_waived(examine, edited):
    path = edited(
        *("self.mixer(self.first(x))", "self.first(self.mixer(x))"),
        *("self.up(self.second(x))", "self.up(x)", "self.down(hidden)", "self.second(self.down(hidden))"),
    )
    assert roots(examine(path)) == {"structure.norm"}
    waived = examine(path, waivers={"structure.norm": "as in Swin v2"})
    assert waived.verdict == "pass" and waived.max_error <= 1e-9


@pytest.mark.full
@pytest.mark.parametrize("token_first", [False, True])
def test_a_model_that_crashes_on_one_image_is_read_on_a_batch(token_first, examine, edited):
    squeezed = ("self.cut(images).flatten(2).mT", "self.cut(images).flatten(2).mT.squeeze()")
    layout = ()
    if token_first:
        layout = ("self.up(self.second(x))", "self.up(self.second(x).transpose(0, 1)).transpose(0, 1)")
    alone = examine(edited(*squeezed, *layout))
    assert roots(alone) == {"shape.output"} and not with_status(alone, "opaque")
    assert statuses(alone)["equivalence.forward"] == "passed"
    assert roots(examine(edited(*squeezed, *layout, *NO_SCALE))) == {"shape.output", "scaling.attention"}


@pytest.mark.full
def test_a_pyramid_is_given_images_that_leave_it_several_tokens(examine, edited):
    path = edited(*between("x = F.avg_pool1d(x.mT, 16, ceil_mode=True).mT"), "x[:, 0]", "x.mean(1)")
    assert examine(path, {"depth": 2}, examples=12, accept={"between": "ours"}).verdict == "pass"
    fixed = examine(path, {"depth": 2, "image_size": 4, "patch_size": 2}, accept={"between": "ours"})
    assert (fixed.verdict, with_status(fixed, "opaque")) == ("unverified", ["layers.*.mixer"])
