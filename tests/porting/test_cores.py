"""Cores of unknown design are matched by their numbers, for `diff`, `convert` and `--like`."""

import pytest
import torch
from port_helpers import error, images, side, trained
from torch import nn

import vitspec
from tests.models.composer import SWEEP
from tests.models.editable import Mixer, Net
from tests.models.grammar import Apart, Packed, model_with, random_expression, with_one_change
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.judging.matching import Pattern, judged
from vitspec.judging.run import SuiteRun
from vitspec.port_results import Refusal
from vitspec.porting.comparison import compare_sides
from vitspec.porting.conversion import port, verify
from vitspec.porting.cores import with_cores_matched
from vitspec.workers.hosting import InProcess
from vitspec.workers.progress import report

SHAPE, ACCEPT = (3, 8, 8), {"*": "ours"}
SEEDS = [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 4)) for seed in range(16 * SWEEP)]


def sides(first, second):
    return side(first, "A", SHAPE), side(second, "B", SHAPE)


def converted(first, second):
    """Convert, load the result into `second`, and return its error in plain torch."""
    ported = port(*with_cores_matched(*sides(first, second), report))
    verify(ported, ported.state)
    second.load_state_dict(ported.state, strict=True)
    return error(second.double()(images(SHAPE)), first.double()(images(SHAPE)))


def with_branch(name, make):
    model = Net(8, 4, dim=12, depth=2, heads=3, num_classes=5)
    for layer in model.layers:
        if name == "mixer":
            layer.mixer = make()
        else:
            layer.up, layer.down = make(), nn.Linear(12, 12)
    return model.eval()


def run_of(model, **settings):
    return SuiteRun(model, Settings(examples=1, input_shape=SHAPE, accept=ACCEPT, **settings))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_core_is_locked_converted_and_told_from_a_changed_one(seed):
    expression, roles = random_expression(seed)
    changed = with_one_change(expression, seed)
    model, twin = trained(model_with(Packed, expression, roles)), model_with(Apart, expression, roles)

    locked = run_of(model).fingerprint()
    assert run_of(model_with(Packed, expression, roles), locked=locked).check("structure.locked").status == "passed"
    check = run_of(model_with(Packed, changed, roles), locked=locked).check("structure.locked")
    assert check.status == "failed" and "`layers.*.mixer` computes something else" in check.message

    assert compare_sides(*sides(model, twin)).verdict == "equivalent"
    slipped = compare_sides(*sides(model, model_with(Apart, changed, roles)))
    assert slipped.verdict == "not equivalent"
    assert [difference.paths for difference in slipped.differences] == [("blocks.0.attn", "blocks.1.attn")]
    assert converted(model, twin) < 1e-12


class Gated(Mixer):
    def __init__(self, opening):
        super().__init__(12, 3)
        self.gate, self.opening = nn.Linear(12, 12), opening

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.out(mixed * self.opening(self.gate(x)))


class GatedValues(Gated):
    """The same function, in a spelling that is no known attention."""

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        raised = (q @ k.mT / 2).exp()
        mixed = (raised[..., None] * v[:, :, None]).cumsum(3)[:, :, :, -1] / raised.sum(-1, keepdim=True)
        return self.out(mixed.transpose(1, 2).flatten(2) * self.opening(self.gate(x)))


def test_a_known_attention_is_matched_with_a_core():
    known, unknown = (with_branch("mixer", lambda kind=kind: kind(torch.sigmoid)) for kind in (Gated, GatedValues))
    a, b = sides(trained(known), unknown)
    assert not a.parts.cores and b.parts.cores
    assert compare_sides(a, b).equivalent and converted(known, unknown) < 1e-12


def softsign(x):
    return x / (1 + x.abs())


@pytest.mark.parametrize("own_weights", [False, True])
def test_a_slip_in_a_gate_is_blamed_on_the_attention(own_weights):
    model, slipped = (
        trained(with_branch("mixer", lambda: Gated(torch.tanh))),
        with_branch("mixer", lambda: Gated(softsign)),
    )
    slipped.load_state_dict(model.state_dict())
    comparison = compare_sides(*sides(model, slipped), own_weights)
    assert comparison.verdict == "not equivalent" and comparison.diverges.name == "blocks.0.attended"
    (difference,) = comparison.differences
    assert difference.places[0].in_b.source == "return x / (1 + x.abs())"
    with pytest.raises(Refusal, match="core of the attention"):
        converted(model, slipped)


class Limited(Mixer):
    def __init__(self, eps=1e-6, most=40.0):
        super().__init__(12, 3)
        self.eps, self.most = eps, most

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        weights = (q @ k.mT).clamp(max=self.most).square()
        return self.out(weights @ v / (weights.sum(-1, keepdim=True) + self.eps))


@pytest.mark.parametrize("changed", [{"eps": 2e-6}, {"most": 50.0}])
def test_a_constant_that_usual_numbers_hardly_show_is_a_difference(changed):
    model, other = with_branch("mixer", Limited), with_branch("mixer", lambda: Limited(**changed))
    assert compare_sides(*sides(model, other)).verdict == "not equivalent"
    assert run_of(other, locked=run_of(model).fingerprint()).check("structure.locked").status == "failed"


class Experts(nn.Module):
    """Each token takes some of four experts. They are stacked and masked, or listed and given their own tokens."""

    def __init__(self, is_sparse, weigh=lambda logits: logits.softmax(-1), active=2):
        super().__init__()
        self.weigh, self.active = weigh, active
        self.is_sparse, self.router = is_sparse, nn.Linear(12, 4, bias=False)
        self.stacked = None if is_sparse else nn.Linear(12, 48)
        self.listed = nn.ModuleList(nn.Linear(12, 12) for _ in range(4 * is_sparse))

    def forward(self, x):
        rows = x.flatten(0, 1)
        shares, chosen = self.weigh(self.router(rows)).topk(self.active)
        if not self.is_sparse:
            shares = rows.new_zeros(len(rows), 4).scatter(1, chosen, shares)
            return (self.stacked(rows).tanh().unflatten(1, (12, 4)) * shares[:, None]).sum(2).view_as(x)
        total = torch.zeros_like(rows)
        for number, expert in enumerate(self.listed):
            row, rank = torch.where(chosen == number)
            total = total.index_add(0, row, expert(rows[row]).tanh() * shares[row, rank, None])
        return total.view_as(x)


@pytest.mark.parametrize("active", [1, 2])
def test_experts_that_are_chosen_by_the_numbers_are_matched(active):
    dense, sparse = (with_branch("mlp", lambda flag=flag: Experts(flag, active=active)) for flag in (False, True))
    assert converted(trained(dense), sparse) < 1e-12


def test_experts_with_another_router_are_told_apart():
    sparse, slipped = (
        with_branch("mlp", lambda: Experts(True)),
        with_branch("mlp", lambda: Experts(False, torch.sigmoid)),
    )
    assert compare_sides(*sides(sparse, slipped)).verdict == "not equivalent"


class Peaked(Mixer):
    """Features of q and k, less their greatest. Equal weights make all of them the greatest."""

    def __init__(self, is_transposed):
        super().__init__(12, 3)
        self.is_transposed, self.features = (
            is_transposed,
            nn.Parameter(torch.randn((4, 6) if is_transposed else (6, 4))),
        )

    def lifted(self, x):
        if self.is_transposed:
            x = x @ self.features
            return (x - x.max(-1, keepdim=True).values).exp() + 0.01
        x = self.features @ x.mT
        return (x - x.amax(-2, keepdim=True)).exp().mT + 0.01

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out((self.lifted(q) @ self.lifted(k).mT @ v).transpose(1, 2).flatten(2))


def test_a_maximum_that_equal_weights_tie_is_matched():
    first, second = (with_branch("mixer", lambda flag=flag: Peaked(flag)) for flag in (False, True))
    assert converted(trained(first), second) < 1e-12


class Convolved(nn.Module):
    def __init__(self, decay=0.5):
        super().__init__()
        self.local, self.norm = nn.Conv1d(12, 12, 3, padding=1, groups=12), nn.BatchNorm1d(12)
        self.register_buffer("decay", decay ** torch.arange(5.0))

    def forward(self, x):
        return (self.norm(self.local(x.mT)).tanh() * self.decay).mT


class Local(Net):
    def __init__(self, decay=0.5):
        super().__init__(8, 4, dim=12, depth=2, heads=3, num_classes=5)
        for layer in self.layers:
            layer.mixer = Convolved(decay)


def test_statistics_are_carried_and_a_computed_buffer_is_compared():
    model = trained(Local())
    for layer in model.layers:
        layer.mixer.norm.running_mean.normal_()
        layer.mixer.norm.running_var.uniform_(0.5, 2)
    assert converted(model, Local().eval()) < 1e-12
    with pytest.raises(AssertionError, match="core of the attention"):
        vitspec.assert_equivalent(Local(), Local(decay=0.25), input_shape=SHAPE, in_process=True)


def test_a_search_that_runs_out_of_its_budget_is_unverified(monkeypatch):
    monkeypatch.setattr("vitspec.measuring.core_matching._MOST_RUNS", 2)
    expression, roles = random_expression(0)
    model, twin = model_with(Packed, expression, roles), model_with(Apart, expression, roles)
    comparison = compare_sides(*sides(model, twin))
    assert comparison.verdict == "unverified" and "ran out of its budget" in comparison.unread[0]
    with pytest.raises(VitspecError, match="ran out of its budget"):
        converted(model, twin)
    assert like(model, twin).status == "unverified"


def like(model, pattern):
    result = judged(InProcess(run_of(model)), ["structure.locked"], Pattern(pattern, Settings(input_shape=SHAPE)))
    return next(check for check in result.checks if check.id == "structure.locked")


def test_like_matches_cores_whatever_their_packing():
    expression, roles = random_expression(1)
    pattern = model_with(Packed, expression, roles)
    assert like(model_with(Apart, expression, roles), pattern).status == "passed"
    changed = like(model_with(Apart, with_one_change(expression, 1), roles), pattern)
    assert changed.status == "failed" and "The core of blocks.*.attn" in changed.message
    known, unknown = (with_branch("mixer", lambda kind=kind: kind(torch.sigmoid)) for kind in (Gated, GatedValues))
    assert like(known, unknown).status == like(unknown, known).status == "passed"


def test_a_core_with_constants_gives_the_dtype_that_it_is_given():
    class Tabled(nn.Linear):
        def forward(self, x):
            table = torch.arange(25.0).view(5, 5).cos()
            return (table.to(x) @ super().forward(x) + torch.ones_like(x).cumsum(1)) @ self.weight

    reference = side(with_branch("mixer", lambda: Tabled(12, 12)), "A", SHAPE).reference().bfloat16()
    assert reference(images(SHAPE, torch.bfloat16)).dtype is torch.bfloat16


def test_the_reference_has_no_layer_for_a_core():
    with pytest.raises(VitspecError, match="no layer for `blocks.0.attn`"):
        vitspec.to_reference(with_branch("mixer", Limited), input_shape=SHAPE)
