"""A branch of any design is held to the laws, and passes once it is accepted. A waiver ends green."""

import pytest

from tests.clauses.tiers import in_both_tiers
from tests.models.catalogue import FAULTS, UNRECOGNISED
from tests.models.composer import SWEEP
from tests.models.variants import Variant
from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun
from vitspec.reporting.narrative import narrate

ALL = {"*": "ours"}
LINE = "\n        "
SPLIT = "self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)"
PAIRS = LINE.join(
    ["scores = q @ k.mT", "scores = scores * self.size**-0.5", "weights = scores.softmax(-1)", "mixed = weights @ v"]
)
MERGE, SOFTMAX, ATTEND = "mixed.transpose(1, 2).flatten(2)", "scores.softmax(-1)", "x = x + self.mixer(self.first(x))"
OUT = "self.out = nn.Linear(dim, dim)"
MEAN = ("x[:, 0]", "x.mean(1)")
TABLE = "torch.arange(x.shape[1], dtype=x.dtype).cos()[:, None]"

# Each is an edit of tests/models/editable.py.
DESIGNS = {
    "keys and values first": (PAIRS, "mixed = q.softmax(-1) @ (k.softmax(-2).mT @ v)"),
    "no matrix product": (PAIRS, "mixed = q.sigmoid() * (k.softmax(2) * v).sum(2, keepdim=True)"),
    "no layer at all": (ATTEND, "x = x + self.first(x).tanh().mean(1, keepdim=True).expand_as(x)"),
    "sigmoid for softmax": (SOFTMAX, "scores.sigmoid()"),
    "a softmax that keeps weight back": (SOFTMAX, "F.pad(scores, (0, 1)).softmax(-1)[..., :-1]"),
    "bent values": ("weights @ v", "weights @ v.tanh()"),
    "the values added again": ("weights @ v", "weights @ v + v"),
    "a table on the keys": (PAIRS, f"mixed = q.relu() @ ((k.relu() * {TABLE}).mT @ v)"),
    "scans in both directions": (PAIRS, "mixed = q * (v.cumsum(2) + k.flip(2).cumsum(2).flip(2))"),
    "shifted tokens": (PAIRS, "mixed = q.tanh() * (k * v.roll(1, 2)).mean(2, keepdim=True)"),
    "a Fourier transform": (PAIRS, "mixed = q + k * torch.fft.fft(v, dim=2).real"),
    "an MLP with a sine": ("F.gelu(hidden)", "hidden.sin()"),
    "an MLP that mixes tokens": ("F.gelu(hidden)", "hidden * hidden.mean(1, keepdim=True)"),
    "the queries added behind a further layer": (
        PAIRS,
        LINE.join(
            [
                "pooled = (q @ self.out.bias[: self.size, None]).softmax(2).mT @ q",
                "mixed = v * (((k * pooled) @ self.out.bias[-self.size :, None]).softmax(2).mT @ k)",
            ]
        ),
        f"self.out({MERGE})",
        f"self.out(self.out({MERGE}) + q.transpose(1, 2).flatten(2))",
    ),
    "rows and columns normalised in turn": (SOFTMAX, "scores.log_softmax(-2).log_softmax(-1).exp()"),
    "the largest logits alone": (
        SOFTMAX,
        "scores.masked_fill(scores < scores.topk(3).values[..., -1:], -math.inf).softmax(-1)",
    ),
    "a decay in the softmax's place": (SOFTMAX, f"scores * ({TABLE} - {TABLE}.T).abs().neg().exp()"),
    "a threshold that sorting finds": (SOFTMAX, "(scores - scores.sort().values.cumsum(-1)[..., 1:2] / 2).relu()"),
    "the tokens copied for each head": (
        SPLIT,
        "(x[:, None] @ self.qkv.weight.view(3 * self.heads, self.size, -1).mT).unflatten(1, (3, -1)).unbind(1)",
        SOFTMAX,
        "scores.sigmoid()",
    ),
    "the heads summed along with the tokens": (
        PAIRS,
        "mixed = q @ (k.softmax(2).flatten(1, 2).mT @ v.flatten(1, 2))[:, None]",
    ),
    "the heads as further tokens": (
        PAIRS,
        "mixed = (q.flatten(1, 2) @ k.softmax(2).flatten(1, 2).mT @ v.flatten(1, 2)).view_as(q)",
    ),
    "a pooling, and no positions": (
        *("x = x + self.table", "pass", *MEAN),
        *(PAIRS, "mixed = q * k * F.avg_pool1d(v.flatten(0, 1).mT, 9, 1, 4).mT.view_as(v)"),
    ),
    "keys that a layer makes of all tokens": (
        PAIRS,
        LINE.join(
            [
                f"k, v = (torch.cat([{TABLE}, {TABLE} ** 2, {TABLE} ** 3], 1).T @ part for part in (k, v))",
                "mixed = (q @ k.mT * self.size**-0.5).softmax(-1) @ v",
            ]
        ),
    ),
    "keys from two projections": ("q @ k.mT", "q @ (k.tanh() + v.sin()).mT"),
    "experts that a mask chooses": (
        "hidden = F.gelu(hidden)",
        LINE.join(
            [
                "is_chosen, result = hidden[..., 0] > hidden[..., 1], torch.zeros_like(hidden)",
                "result[is_chosen] += hidden[is_chosen].tanh().unflatten(1, (2, -1)).flip(1).flatten(1)",
                "result[~is_chosen] += hidden[~is_chosen].sin()",
                "hidden = result",
            ]
        ),
    ),
    "no MLP": (
        PAIRS,
        "mixed = q * (k * v).mean(2, keepdim=True)",
        "return x + self.down(hidden)",
        "return x",
        f"hidden = self.up(self.second(x)){LINE}hidden = F.gelu(hidden)",
        "pass",
    ),
}
FIRST, ALONE, SIGMOID, BENT = "keys and values first", "no matrix product", "sigmoid for softmax", "bent values"
# name -> the design, the clause, text of the line, and the edit
BROKEN = {
    "heads merged by a reshape": (FIRST, "permutation.invariant", "reshape", MERGE, "mixed.reshape(x.shape)"),
    "heads split by a reshape": (
        ALONE,
        "permutation.invariant",
        "reshape",
        SPLIT,
        "(part.reshape(len(x), self.heads, -1, self.size) for part in self.qkv(x).chunk(3, -1))",
    ),
    "merged by a reshape, behind a table": (
        "a table on the keys",
        "permutation.invariant",
        "reshape",
        MERGE,
        "mixed.reshape(x.shape)",
    ),
    "groups of features that cut through tokens": (
        "an MLP with a sine",
        "permutation.invariant",
        "reshape",
        "hidden.sin()",
        "(hidden.reshape(len(x), 2, -1) * self.up.bias[:2, None]).sin().view_as(hidden)",
    ),
    "one patch singled out": (
        FIRST,
        "permutation.invariant",
        "v[:, :, 1:2]",
        ".mT @ v)",
        ".mT @ v) + v[:, :, 1:2] * q",
    ),
    "the last patch left out": (
        FIRST,
        "permutation.reach",
        ":-1",
        "k.softmax(-2).mT @ v",
        "k[:, :, :-1].softmax(-2).mT @ v[:, :, :-1]",
        *MEAN,
    ),
    "a sum over the features": (
        ALONE,
        "permutation.reach",
        "self.qkv",
        "(k.softmax(2) * v).sum(2,",
        "(k.softmax(3) * v).sum(3,",
    ),
    "one way in every block": (
        ALONE,
        "permutation.reach",
        "cumsum",
        "(k.softmax(2) * v).sum(2, keepdim=True)",
        "(k * v).cumsum(2)",
        *MEAN,
    ),
    "a causal mask": (SIGMOID, "permutation.reach", "tril", "scores.sigmoid()", "scores.sigmoid().tril()", *MEAN),
    "images mixed": (ALONE, "permutation.batch", "sum((0, 2)", "sum(2,", "sum((0, 2),"),
    "a maximum over the batch": (ALONE, "permutation.batch", "v.max()", "* v).sum", "* v / v.max()).sum"),
    "no norm": (ALONE, "structure.norm", "self.mixer(x)", "self.mixer(self.first(x))", "self.mixer(x)"),
    "no norm and no layer": ("no layer at all", "structure.norm", "x + x.mean", "self.first(x).tanh()", "x"),
    "the norm after the sum": (FIRST, "structure.norm", "self.first(", ATTEND, "x = self.first(x + self.mixer(x))"),
    "no skip": (FIRST, "structure.residual", "x = self.mixer(", ATTEND, "x = self.mixer(self.first(x))"),
    "no skip round the MLP": (
        "an MLP that mixes tokens",
        "structure.residual",
        "return self.down",
        "return x + self.down",
        "return self.down",
    ),
    "a halved skip": (ALONE, "structure.residual", "x / 2", "x = x + self.mixer", "x = x / 2 + self.mixer"),
    "a second skip inside": (FIRST, "structure.residual", "return x +", "return self.out(", "return x + self.out("),
    "a halved branch": (FIRST, "structure.residual", "0.5 *", "x + self.mixer", "x + 0.5 * self.mixer"),
    "a skip from the norm": (
        ALONE,
        "structure.residual",
        "x + self.mixer",
        ATTEND,
        f"x = self.first(x){LINE}x = x + self.mixer(x)",
    ),
    "a scaled stream": (
        FIRST,
        "structure.residual",
        "weight.exp()",
        "x = x + self.mixer",
        "x = x * self.first.weight.exp() + self.mixer",
    ),
    "a detached factor": (
        ALONE,
        "equivalence.gradients",
        "detach",
        "k.softmax(2)",
        "k.exp() / k.exp().sum(2, keepdim=True).detach()",
    ),
    "a weight read by Python": (
        BENT,
        "training.parameters",
        "item",
        OUT,
        f"{OUT}{LINE}self.gain = nn.Parameter(torch.ones(()))",
        "v.tanh()",
        "v.tanh() * self.gain.item()",
    ),
    "a cut behind the layers": (
        BENT,
        "training.parameters",
        "detach",
        "v.tanh()",
        "v.tanh().detach()",
        SOFTMAX,
        "scores.softmax(-1).detach()",
    ),
    "no scale on fewer keys": (
        "keys that a layer makes of all tokens",
        "scaling.attention",
        "k.mT",
        "k.mT * self.size**-0.5",
        "k.mT * 2",
    ),
    "no scale inside": (BENT, "scaling.attention", "scores", "scores * self.size**-0.5", "scores * 2"),
    "no scale behind a top-k": (
        "the largest logits alone",
        "scaling.attention",
        "scores",
        "scores * self.size**-0.5",
        "scores * 2",
    ),
    "a softmax over the queries inside": (
        "the values added again",
        "scaling.softmax",
        "softmax(-2)",
        SOFTMAX,
        "scores.softmax(-2)",
    ),
    "no function on the logits": ("the values added again", "scaling.softmax", "scores", SOFTMAX, "scores"),
}
LAWS = {"equivalence.forward", "equivalence.gradients", "permutation.invariant", "permutation.reach", "scaling.softmax"}
LAWS |= {"structure.norm", "structure.residual", "structure.mlp", "scaling.attention"}


def open_checks(result, clauses=CLAUSES):
    return [
        (check.id, check.message)
        for check in result.checks
        if check.id in clauses and check.status in ("failed", "unverified") and CLAUSES[check.id].must
    ]


@in_both_tiers(list(DESIGNS))
def test_a_design_is_unverified_until_it_is_accepted(name, examine, edited, all_clauses):
    path, clauses = edited(*DESIGNS[name]), CLAUSES if all_clauses else LAWS
    result = examine(path, examples=1, clauses=["equivalence.forward"])
    (label,) = {part.name for part in result.summary.parts if part.status != "verified"}
    assert open_checks(result, ["equivalence.forward"])[0][1].startswith(f"Not recognised: `{label}`")
    accepted = examine(path, examples=3 if all_clauses else 1, clauses=clauses, accept={label: "ours"})
    assert open_checks(accepted, clauses) == []


@pytest.mark.parametrize("name", BROKEN)
def test_accepting_hides_no_broken_law(name, judge, edited):
    design, clause, text, *edit = BROKEN[name]
    check = judge(edited(*DESIGNS[design], *edit), clause, examples=3, accept=ALL)
    assert check.status == "failed" and text in check.location.source, (check.message, check.location)


def test_tokens_that_a_branch_scrambles_are_not_blamed_on_the_patches(examine, edited):
    without_prefix = (
        "torch.cat([self.token.expand(len(x), -1, -1), x], dim=1)",
        "x",
        "+ self.table",
        "+ self.table[1:]",
    )
    path = edited(*without_prefix, *MEAN, "self.qkv(x)", "self.qkv(x.reshape(len(x), x.shape[2], -1).mT)")
    assert examine(path, examples=1, clauses=["shape.patches", "shape.stages"]).cause == "shape.stages"


def test_one_entry_is_offered_for_all_blocks_and_holds_at_any_depth(examine, edited):
    path = edited(*DESIGNS[FIRST], *DESIGNS["an MLP with a sine"])
    result = examine(path, {"depth": 1}, examples=1, clauses=["equivalence.forward"])
    details = [detail for item in narrate(result) for _, detail in item.details]
    assert "--vit-accept 'layers.*.mixer=REASON' --vit-accept 'blocks.*.mlp=REASON'" in details
    accept = {"layers.*.mixer": "ours", "blocks.*.mlp": "ours"}
    deep = examine(path, {"depth": 11}, examples=1, clauses=["equivalence.forward"], accept=accept)
    assert open_checks(deep, ["equivalence.forward"]) == []


def test_nothing_is_accepted_where_no_branch_mixes_tokens(examine, edited):
    result = examine(edited(PAIRS, "mixed = q * k + v", *MEAN), examples=1, clauses=["equivalence.forward"], accept=ALL)
    assert open_checks(result, ["equivalence.forward"]) and not any(part.accepted for part in result.summary.parts)
    assert any("`accept` has no effect" in note for note in result.notes)


UNEXPRESSED = ["merge_without_transpose", "softmax_over_queries", "rotary_pairings_differ", "norm_over_tokens"]
WAIVABLE = [name for name, (_, clauses) in FAULTS.items() if clauses and UNRECOGNISED not in clauses]


@pytest.mark.full
@pytest.mark.parametrize("name", WAIVABLE if SWEEP > 1 else [*UNEXPRESSED, "dropout_in_eval", "norm_over_batch"])
def test_a_waiver_ends_green(name, examine):
    arguments, waivers = FAULTS[name][0], {}
    for _ in range(4):
        result = examine(Variant, arguments, waivers=waivers)
        if result.cause is None:
            break
        waivers = {**waivers, result.cause: "released so"}
    assert result.verdict == "pass", (waivers, open_checks(result))
    assert name not in UNEXPRESSED or len(waivers) == 1


def test_blocks_whose_norms_take_all_tokens_end_green_with_a_waiver(examine, edited):
    norms = ("self.first(x)", "F.group_norm(x.mT, 1).mT", "self.second(x)", "F.group_norm(x.mT, 1).mT")
    path = edited(ATTEND, "x = x + self.first(x).mean(1, keepdim=True)", *norms)
    assert examine(path, examples=1, clauses=LAWS, accept=ALL).cause == "structure.norm"
    waived = examine(path, examples=1, clauses=LAWS, accept=ALL, waivers={"structure.norm": "ours"})
    assert open_checks(waived, LAWS) == []


@pytest.mark.full
def test_a_flag_that_a_factory_fixes_is_no_fault(judge):
    assert judge("timm:poolformer_s12", "structure.options", accept=ALL).status != "failed"


def test_a_waived_fault_makes_its_part_an_accepted_one_that_is_locked_and_keeps_the_laws(examine, edited):
    fault, waivers = (SOFTMAX, "scores.softmax(-2)"), {"scaling.softmax": "released so"}
    result = examine(edited(*fault), examples=1, clauses=LAWS, waivers=waivers)
    assert open_checks(result, LAWS) == []
    assert {part.name: part.accepted for part in result.summary.parts if part.accepted} == {
        "layers.*.mixer": "released so"
    }
    no_skip = edited(*fault, ATTEND, "x = self.mixer(self.first(x))")
    assert examine(no_skip, examples=1, clauses=LAWS, waivers=waivers).cause == "structure.residual"
    locked = SuiteRun(edited(*fault), Settings(waivers=waivers)).fingerprint()
    for edit, status in ((fault, "passed"), ((SOFTMAX, "scores.softmax(1)"), "failed")):
        assert (
            SuiteRun(edited(*edit), Settings(waivers=waivers, locked=locked)).check("structure.locked").status == status
        )
