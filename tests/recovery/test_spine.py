"""The spine finds attentions, forks and cuts from the shape of a graph alone."""

import pytest
import torch

from tests.recovery.functions import WIDTH, output_of, traced
from vitspec.recovery.spine import Spine


def spine_of(model):
    trace = traced(model, w=(WIDTH, WIDTH))
    return Spine(trace, output_of(trace))


def attention(x, w):
    return ((x @ w) @ (x @ w).T).softmax(-1) @ (x @ w) @ w


def block(x, w):
    x = x + attention(x, w)
    return x + (x @ w).relu() @ w


def test_two_blocks_have_two_attentions_and_four_forks():
    spine = spine_of(lambda x, w: block(block(x @ w, w), w) @ w)
    assert (spine.bilinear, spine.attentions, spine.scores_of(10)) == ([3, 4, 9, 10], [4, 10], 9)
    assert sorted(spine.forks) == [1, 5, 7, 11]
    assert [level for level in range(1, 15) if spine.is_cut(level)] == [1, 5, 7, 11, 13, 14]
    assert spine.fork_after(0) is spine.forks[1] and spine.fork_after(5) is spine.forks[7]
    assert spine.fork_after(10) is None and spine.next_start(spine.forks[1]) is spine.forks[5]
    assert spine.last_sum.level == 13 and not spine.has_long_skips


def test_an_attention_without_a_skip_begins_before_its_first_layer():
    spine = spine_of(lambda x, w: attention((x @ w).exp(), w))
    assert not spine.forks and spine.fork_after(0).node.name == "exp"


def test_two_products_with_a_cut_between_are_no_attention():
    def model(x, w):
        gram = x.T @ x
        return gram @ gram

    spine = spine_of(model)
    assert spine.bilinear == [1, 2] and not spine.attentions


def test_a_long_skip_leaves_the_blocks_their_cuts():
    def model(x, w):
        first = block(x @ w, w)
        return torch.cat([first @ w, block(first, w) @ w])

    spine = spine_of(model)
    assert spine.has_long_skips and spine.is_cut(11) and spine.scope.targets == {spine.last_sum}


@pytest.mark.parametrize("blends", [False, True])
def test_values_from_an_earlier_attention_do_not_hide_the_cuts(blends):
    def model(x, w):
        x = x @ w
        first = x @ w
        x = x + ((x @ w) @ (x @ w).T).softmax(-1) @ first @ w
        values = x @ w + first if blends else x @ w
        return x + ((x @ w) @ (x @ w).T).softmax(-1) @ values @ w

    spine = spine_of(model)
    assert [older.level for older in spine.blends.values()] == ([2] if blends else [])
    assert spine.is_cut(5) and sorted(spine.forks) == [1, 5]
