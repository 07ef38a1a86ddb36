"""One layer is given tokens. What lies outside it is neither passed nor failed."""

import pytest

import vitspec
from tests.models.editable import Mixer

OUTSIDE = {"shape.patches", "shape.refusal", "permutation.sensitive", "structure.readout", "structure.final-norm"}


def having(result, status):
    return {check.id for check in result.checks if check.status == status}


@pytest.mark.parametrize(
    ("name", "absent", "parts"),
    [
        ("Mixer", {"structure.norm", "structure.residual", "structure.mlp"}, ["blocks.0.attn"]),
        ("Layer", set(), ["blocks.0.attn", "blocks.0.mlp"]),
    ],
)
def test_a_sound_layer_passes_the_clauses_that_are_about_it(name, absent, parts, examine, edited):
    result = examine(f"{edited()}:{name}")
    assert result.verdict == "pass" and result.max_error <= 1e-9
    assert OUTSIDE | absent <= having(result, "not-applicable")
    assert {"scaling.attention", "structure.norm", "equivalence.gradients"} - absent <= having(result, "passed")
    assert [part.name for part in result.summary.parts] == parts
    assert all(name.startswith("layer.") for name in result.summary.roles)


@pytest.mark.parametrize(
    ("name", "cause", "old", "new"),
    [
        ("Mixer", "structure.heads", "mixed.transpose(1, 2).flatten(2)", "mixed.reshape(x.shape)"),
        ("Mixer", "scaling.softmax", "scores.softmax(-1)", "scores.softmax(-2)"),
        ("Mixer", "structure.residual", "return self.out(", "return 2 * self.out("),
        ("Layer", "structure.residual", "return x + self.down(hidden)", "return self.down(hidden)"),
        ("Layer", "structure.norm", "self.mixer(self.first(x))", "self.mixer(x)"),
        ("Layer", "structure.mlp", "hidden = F.gelu(hidden)", "pass"),
    ],
)
def test_the_scaffold_hides_no_fault(name, cause, old, new, examine, edited):
    assert examine(f"{edited(old, new)}:{name}", examples=1, clauses=[cause]).cause == cause


@pytest.mark.parametrize(
    ("edit", "note"),
    [
        (("forward(self, x):\n        q,", "forward(self, x, keys, values):\n        q,"), "[B, T, D]"),
        (
            ("self.qkv(x)", "self.qkv(x.transpose(0, 1))", ".flatten(2))\n", ".flatten(2)).transpose(0, 1)\n"),
            "[T, B, D]",
        ),
        (
            ("self.qkv(x)", "self.qkv(x.flatten(1, 2))", ".flatten(2))\n", ".flatten(2)).view(x.shape)\n"),
            "[B, H, W, D]",
        ),
        (("self.qkv(x)", "self.qkv(F.layer_norm(x, x.shape[-1:]))", ".flatten(2))\n", ".flatten(2)), weights\n"), ""),
    ],
)
def test_other_ways_to_take_tokens(edit, note, examine, edited):
    clauses = ["permutation.batch", "structure.norm", "equivalence.forward"]
    result = examine(f"{edited(*edit)}:Mixer", examples=1, clauses=clauses)
    assert having(result, "passed") == set(clauses) - ({"structure.norm"} if note else set()), result.error
    assert note in result.notes[0]


def test_layers_are_compared_but_not_ported():
    vitspec.assert_equivalent(Mixer(16, 2), vitspec.Attention(16, 2))
    with pytest.raises(AssertionError, match="heads"):
        vitspec.assert_equivalent(Mixer(16, 2), vitspec.Attention(16, 4))
    with pytest.raises(vitspec.VitspecError, match="Mixer is one layer"):
        vitspec.to_reference(Mixer(16, 2))


@pytest.mark.full
@pytest.mark.parametrize("impl", ["timm.layers:Mlp", "timm.models.swin_transformer:SwinTransformerBlock"])
def test_layers_of_a_library(impl, examine):
    result = examine(impl, examples=1)
    assert result.verdict == "pass", result.error or result.cause
    assert ("scaling.attention" in having(result, "passed")) == ("Swin" in impl)
