"""The steps of attention combine with each other and with windows, pooled keys and value residuals."""

import pytest
import torch

import vitspec
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun
from vitspec.reference.parts.attention_steps import STEPS, Elementwise, Slot

LINE = "\n        "
MIXINGS = "self.before, self.after = nn.Linear(heads, heads), nn.Linear(heads, heads)"
TEMPERATURE = "self.temperature = nn.Parameter(torch.rand(heads, 1, 1) + 0.5)"
TO_EQUIVALENCE = ["equivalence.forward"]


def mixed(layer, maps):
    return f"self.{layer}(({maps}).movedim(-3, -1)).movedim(-1, -3)"


def holding(anchor, *lines):
    """An edit that puts more lines before one of a constructor's."""
    return anchor, LINE.join([*lines, anchor])


def tempered_query_bias(logits, *more):
    return (
        "families/decomposed",
        *holding("self.vertical =", TEMPERATURE),
        *("placed = q", f"t = self.temperature.repeat(count, 1, 1){LINE}placed = q"),
        *("(self.scale * q @ k.mT + bias)", f"({logits})"),
        *more,
    )


def blended(values, anchor):
    """Edits with which every attention but the first blends its values with the first one's."""
    blend = f"v = FIRST.setdefault('v', v) if 'v' not in FIRST else 0.75 * v + 0.25 * {values}"
    return (
        *("from torch import nn\n", "from torch import nn\n\nFIRST = {}\n"),
        *("def forward(self, images):", f"def forward(self, images):{LINE}FIRST.clear()"),
        *holding(anchor, blend),
    )


TALKING_IN_WINDOWS = (
    "families/shifted",
    *holding("span = 2", MIXINGS),
    *("(q * q.shape[-1] ** -0.5) @ k.mT", mixed("before", "(q * q.shape[-1] ** -0.5) @ k.mT")),
    *("logits.softmax(-1)", mixed("after", "logits.softmax(-1)")),
)
TEMPERED_QUERY_BIAS = tempered_query_bias("self.scale * q @ k.mT * t + bias")
POOLED_SCORES = 'torch.einsum("bqhd,bkhd->bhqk", q, k) * self.scale'

# The variants that each must be reported with, then its model and the edits to that.
COMBINATIONS = {
    "talking heads in windows": ({"talking heads", "shifted windows of 2x2"}, TALKING_IN_WINDOWS),
    "a temperature beside a query bias": (
        {"learned temperature", "relative bias from the queries"},
        TEMPERED_QUERY_BIAS,
    ),
    "a temperature over a query bias": (
        {"learned temperature", "relative bias from the queries"},
        tempered_query_bias("(self.scale * q @ k.mT + bias) * t"),
    ),
    "a temperature on the keys beside a query bias": (
        {"learned temperature", "relative bias from the queries"},
        tempered_query_bias("self.scale * q @ (k * t).mT + bias"),
    ),
    "a temperature on the queries that a query bias reads": (
        {"learned temperature", "relative bias from the queries"},
        tempered_query_bias("self.scale * q @ k.mT + bias", "placed = q.", f"q = q * t{LINE}placed = q."),
    ),
    "talking heads with a query bias": (
        {"talking heads", "relative bias from the queries"},
        (
            "families/decomposed",
            *holding("self.vertical =", MIXINGS),
            "(self.scale * q @ k.mT + bias).softmax(-1) @ v",
            mixed(
                "after",
                f"({mixed('before', '(self.scale * q @ k.mT).unflatten(0, (count, -1))')}"
                " + bias.unflatten(0, (count, -1))).softmax(-1)",
            )
            + ".flatten(0, 1) @ v",
        ),
    ),
    "talking heads with pooled keys": (
        {"talking heads", "pooled keys"},
        (
            "families/pooled",
            *holding("self.scale =", MIXINGS),
            f"torch.softmax({POOLED_SCORES}, dim=-1)",
            mixed("after", mixed("before", POOLED_SCORES) + ".softmax(-1)"),
        ),
    ),
    "talking heads with a temperature and value residuals": (
        {"talking heads", "learned temperature", "value residuals"},
        (
            "editable",
            *holding("self.out =", MIXINGS, TEMPERATURE),
            *("scores.softmax(-1)", mixed("after", mixed("before", "scores * self.temperature") + ".softmax(-1)")),
            *blended("FIRST['v']", "scores = q @ k.mT"),
        ),
    ),
    "value residuals in windows": (
        {"value residuals", "windows of 2x2"},
        (
            "families/shifted",
            *("i % 2 * (window_size // 2)", "0"),
            *("window_size=4, num_classes=10):", f"num_classes=10):{LINE}window_size = 2"),
            *("side % (2 * patch_size)", "side % (2 * window_size * patch_size)"),
            *("(24, 40)", "(16, 32)"),
            *("self.merge = Merger(dim)", "self.merge = nn.Identity()"),
            *("Block(2 * dim, 2 * heads,", "Block(dim, heads,"),
            *("self.norm = nn.LayerNorm(2 * dim)", "self.norm = nn.LayerNorm(dim)"),
            *("nn.Linear(2 * dim, num_classes)", "nn.Linear(dim, num_classes)"),
            *blended("FIRST['v']", "logits = (q"),
        ),
    ),
    "value residuals with pooled keys": (
        {"value residuals", "pooled keys"},
        (
            "families/pooled",
            *("depth=1", "depth=2"),
            *("            Stage(embed_dim, 2 * embed_dim, 2, count // 4, depth, 2 * num_heads, ratio=1),\n", ""),
            *("nn.Linear(2 * embed_dim, num_classes)", "nn.Linear(embed_dim, num_classes)"),
            *blended("FIRST['v']", "weights = torch"),
        ),
    ),
}


@pytest.fixture
def written(edited):
    return lambda model, *edits: edited(*edits, model=model)


@pytest.mark.parametrize("name", COMBINATIONS)
def test_a_combination_is_verified(name, examine, written):
    variants, edits = COMBINATIONS[name]
    clauses = [*TO_EQUIVALENCE, "scaling.compute"]
    result = examine(written(*edits), examples=1, clauses=clauses)
    checks = [check for check in result.checks if check.id in clauses]
    assert [check.status for check in checks] == ["passed", "passed"], [check.message for check in checks]
    assert {part.status for part in result.summary.parts} == {"verified"}
    assert result.cause is None and result.max_error <= 1e-9
    assert variants <= set(result.summary.variants)


@pytest.mark.parametrize("edits", [TALKING_IN_WINDOWS, TEMPERED_QUERY_BIAS], ids=["talking", "tempered"])
def test_a_combination_passes_and_is_locked_and_ported(edits, examine, written):
    combined, plain = written(*edits), written(edits[0])
    result = examine(combined, examples=1, locked=SuiteRun(combined, Settings()).fingerprint())
    assert result.verdict == "pass" and result.max_error <= 1e-9
    locked = SuiteRun(plain, Settings()).fingerprint()
    assert examine(combined, examples=1, clauses=["structure.locked"], locked=locked).cause == "structure.locked"
    vitspec.assert_equivalent(combined, written(*edits))
    with pytest.raises(AssertionError, match="talking heads|temperature"):
        vitspec.assert_equivalent(combined, plain)
    assert any("mix_logits" in key or "temperature" in key for key in vitspec.to_reference(combined).state_dict())


def test_a_temperature_that_moves_onto_the_query_bias_is_a_difference(written):
    over = COMBINATIONS["a temperature over a query bias"][1]
    with pytest.raises(AssertionError, match="query term without temperature"):
        vitspec.assert_equivalent(written(*TEMPERED_QUERY_BIAS), written(*over))


@pytest.mark.parametrize(
    ("cause", "edits"),
    [
        ("scaling.attention", (*TALKING_IN_WINDOWS, "(q * q.shape[-1] ** -0.5)", "q")),
        ("scaling.softmax", (*TALKING_IN_WINDOWS, "logits.softmax(-1)", "logits.softmax(-2)")),
        ("structure.windows", (*TALKING_IN_WINDOWS, "x.roll((shift, shift)", "x.roll((-shift, shift)")),
        ("scaling.softmax", (*TEMPERED_QUERY_BIAS, ".softmax(-1)", ".softmax(-2)")),
    ],
)
def test_a_fault_inside_a_combination_is_found(cause, edits, examine, written):
    result = examine(written(*edits), examples=1, clauses=[cause])
    assert result.cause == cause, [check.message for check in result.checks if check.id == cause]


@pytest.mark.parametrize(
    "edits",
    [
        (*TALKING_IN_WINDOWS, " @ v)", ".tanh() @ v)"),
        tempered_query_bias("self.scale * q @ k.mT * t + bias.tanh()"),
        (
            "families/shifted",
            *holding("span = 2", MIXINGS),
            "logits + self.offsets[self.lookup].permute(2, 0, 1)",
            mixed("before", "logits + self.offsets[self.lookup].permute(2, 0, 1)"),
            *("logits.softmax(-1)", mixed("after", "logits.softmax(-1)")),
        ),
    ],
    ids=["on the weights", "on the query bias", "a bias before the mixing"],
)
def test_an_unknown_step_inside_a_combination_is_opaque(edits, examine, written):
    result = examine(written(*edits), examples=1, clauses=TO_EQUIVALENCE)
    assert result.cause is None and result.error is None
    assert [check.status for check in result.checks if check.id in TO_EQUIVALENCE] == ["unverified"]


def test_a_step_on_the_logits_takes_one_row(monkeypatch, examine, edited):
    """The example of docs/CONTRIBUTING.md."""
    row = Elementwise(Slot.LOGITS, "squashed logits", formula=lambda x, limit: limit * torch.atan(x / limit))
    monkeypatch.setitem(STEPS, "logit_limit", row)
    squashed = edited("scores.softmax(-1)", "(5 * torch.atan(scores / 5)).softmax(-1)")
    result = examine(squashed, examples=1)
    assert result.verdict == "pass" and result.max_error <= 1e-9
    assert "squashed logits" in result.summary.variants

    lock = SuiteRun(squashed, Settings()).fingerprint()
    other = edited("scores.softmax(-1)", "(6 * torch.atan(scores / 6)).softmax(-1)")
    assert examine(other, examples=1, clauses=["structure.locked"], locked=lock).cause == "structure.locked"
    with pytest.raises(AssertionError, match="logit limit"):
        vitspec.assert_equivalent(squashed, other, in_process=True)
    assert not vitspec.to_reference(squashed, in_process=True).architecture.blocks[0].attn.key_bias_is_idle

    unscaled = edited("scores.softmax(-1)", "(5 * torch.atan(scores / 5)).softmax(-1)", " * self.size**-0.5", "")
    assert examine(unscaled, examples=1, clauses=["scaling.attention"]).cause == "scaling.attention"
