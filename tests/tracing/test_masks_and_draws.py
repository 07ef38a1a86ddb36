"""Random operators in a trace: dropout masks, choices among tokens, and the weights that are drawn for a model."""

import pytest
import torch
import torch.nn.functional as F

from vitspec.numerics import noise, same
from vitspec.tracing.drawn_weights import cast, draw
from vitspec.tracing.draws import returned_draws
from vitspec.tracing.graph import Scope
from vitspec.tracing.masks import random_draws, steering

X = noise((2, 3, 4))

# Each drops with a chance of a quarter, and has `x` as its mean.
MASKS = {
    "dropout": lambda x: F.dropout(x, 0.25),
    "a floor": lambda x: x / 0.75 * (0.75 + torch.rand(2, 1, 1)).floor(),
    "a fill": lambda x: (x / 0.75).masked_fill(torch.rand(2, 3, 4) < 0.25, 0),
    "whole numbers": lambda x: x / 0.75 * (torch.randint(0, 4, (2, 1, 1)) > 0),
    "a tensor of chances": lambda x: x / 0.75 * torch.bernoulli(torch.full((2, 1, 1), 0.75)),
}
NO_MASKS = {
    "added noise": lambda x: x + torch.randn(2, 3, 4),
    "a jitter": lambda x: x * torch.rand(2, 1, 1),
    "a shuffle": lambda x: x[:, torch.randperm(3)],
    "keys that are shut": lambda x: x.masked_fill(torch.rand(2, 3, 4) < 0.25, -1e9),
    "uneven chances": lambda x: x * torch.bernoulli(torch.linspace(0.1, 0.9, 4)),
}


def draws_in(trace):
    return random_draws(Scope(list(trace.outputs.values())))


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_has_its_rate_and_its_mean_in_any_spelling(name, traced):
    (mask,), others = draws_in(traced(MASKS[name], mean_dropout=False))
    assert others == [] and mask.rates() == pytest.approx([0.25])
    assert same(mask.averaged().run(lambda value: value.tensor)[0], X)


@pytest.mark.parametrize("name", NO_MASKS)
def test_other_draws_are_no_masks(name, traced):
    masks, others = draws_in(traced(NO_MASKS[name], mean_dropout=False))
    assert (len(masks), len(others)) == (0, 1)


def test_a_draw_that_meets_no_activation_may_steer_the_model(traced):
    def model(x):
        return F.dropout(x) if torch.rand(()) < 2 else x

    assert [node.name for node in steering(traced(model, mean_dropout=False))] == ["rand"]


def test_a_choice_among_tokens_counts_only_if_it_is_returned_and_adds_no_noise(traced):
    def model(x, jitter=False):
        scores = torch.rand(3)
        order = scores.argsort()
        return x[:, order] + (scores[:, None] if jitter else 0), order

    assert [node.name for node in returned_draws(traced(model))] == ["rand"]
    assert returned_draws(traced(lambda x: model(x)[0])) == []
    assert returned_draws(traced(lambda x: model(x, jitter=True))) == []


def test_drawn_weights_keep_each_tensors_role_and_hide_no_branch():
    own = {"matrix": torch.zeros(64, 100), "gain": torch.ones(64), "bias": torch.zeros(64), "buffer": torch.ones(2)}
    trainable = {"matrix", "gain", "bias"}
    drawn = draw(own, trainable, seed=0)
    assert drawn["matrix"].std().item() == pytest.approx(0.5 / 100**0.5, rel=0.05)
    assert 0.01 < (drawn["gain"] - 1).abs().max() <= 0.1
    assert drawn["bias"].abs().min() >= 0.1 and drawn["buffer"].tolist() == [1, 1]
    assert torch.equal(draw(own, trainable, seed=0)["bias"], drawn["bias"])
    assert not torch.equal(draw(own, trainable, seed=1)["bias"], drawn["bias"])


def test_overlapping_matrices_share_memory_and_differ():
    own = {"first": torch.zeros(256, 256), "second": torch.zeros(256, 256)}
    drawn = draw(own, set(own), seed=0, overlapping=True)
    narrow = cast(drawn, torch.float32)
    assert narrow.overlap and torch.equal(narrow["second"].double(), drawn["second"])
    assert 0 < drawn["second"].data_ptr() - drawn["first"].data_ptr() < drawn["first"].nbytes
    assert (drawn["first"] != drawn["second"]).all()
