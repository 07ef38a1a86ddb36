"""Walks over a trace, replays of a part of it, and the labels that show where elements go."""

import pytest
import torch
import torch.nn.functional as F

from vitspec.numerics import noise, same
from vitspec.tracing import products
from vitspec.tracing.differences import departures, occurs
from vitspec.tracing.first_image import first_image
from vitspec.tracing.graph import Kind, Scope, between, common_caller, feeding, parting_line, reads
from vitspec.tracing.numbering import as_integers, is_serial, numbered
from vitspec.tracing.replay import first_overflow, follow, replay

X, FRESH, WEIGHT = noise((2, 3, 4)), noise((2, 3, 4), seed=1), noise((4, 4), seed=2)


def values(trace):
    """Return the trace's values by the name of their operator."""
    return {node.name: node.output for node in trace.nodes}


def test_a_replay_runs_from_any_value_and_applies_edits(traced):
    trace = traced(lambda x: x.exp().sin() + x.cos())
    at = values(trace)
    assert [node.name for node in between([at["exp"]], [at["add"]])] == ["sin", "add"]
    assert same(replay([at["add"]], {at["exp"]: FRESH})[0], FRESH.sin() + X.cos())
    edited = replay([at["add"]], {trace.image: FRESH}, {at["sin"]: torch.neg})[0]
    assert same(edited, FRESH.cos() - FRESH.exp().sin())


def test_the_first_overflow_is_not_a_mask(traced):
    trace = traced(lambda x: x.masked_fill(x < 0, -torch.inf).exp().sin())
    assert first_overflow(trace.nodes, {trace.image: X * 1e4}).name == "exp"


def test_a_cut_is_a_value_that_no_path_goes_round(traced):
    def model(x):
        exponentials = x.exp()
        return (exponentials / exponentials.sum()).sin()

    trace = traced(model)
    scope = Scope(list(trace.outputs.values()))
    assert [value.node.name for value in scope.cuts([trace.image], lambda node: True)] == ["exp", "div", "sin"]
    assert [value.node.name for value in scope.cuts([trace.image], lambda node: node.name != "div")] == ["exp"]


def test_a_scope_leaves_out_what_reaches_no_target(traced):
    trace = traced(lambda x: [x.cos(), x.exp() + x.sin()][1])
    at = values(trace)
    assert [node.name for node in Scope([at["add"]]).nodes] == ["exp", "sin", "add"]
    assert [node.name for node in Scope([at["add"]], without=[(at["exp"], at["add"].node)]).nodes] == ["sin", "add"]


def test_a_product_ends_what_a_value_reads(traced):
    trace = traced(lambda x: (x.exp() @ WEIGHT @ WEIGHT).sin() + x.cos(), X[0])
    at = values(trace)
    assert reads(at["add"], [at["cos"]]) and not reads(at["add"], [at["exp"]])
    assert feeding(at["add"]) == [at["mm"].node]


def test_two_operators_are_placed_in_the_function_that_runs_both(traced):
    def helper(x):
        return x.exp()

    def model(x):
        first = helper(x)
        return helper(first)

    first, second = traced(model).nodes
    assert common_caller(first, second).source == parting_line(first, second).source == "return helper(first)"


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda x: x.T.flip(0), [[3, 6], [2, 5], [1, 4]]),
        (lambda x: (x * 5 + 1).relu().softmax(-1), [[1, 2, 3], [4, 5, 6]]),
        (lambda x: F.pad(x[:1], (1, 0), value=9.0), [[0, 1, 2, 3]]),
        (lambda x: torch.cat([torch.ones(1, 3), x[1:]]), [[0, 0, 0], [4, 5, 6]]),
        (lambda x: x[:, torch.tensor([2, 2])], [[3, 3], [6, 6]]),
        (lambda x: x + x.flip(1), [[3, 2, 3], [6, 5, 6]]),
        (lambda x: x @ torch.eye(3), None),
        (lambda x: x.sum(0), None),
    ],
)
def test_labels_follow_moves_and_end_where_elements_are_summed(model, expected, traced):
    trace = traced(model, noise((2, 3)))
    labels = follow({trace.image: numbered((2, 3))}, trace.nodes).get(trace.outputs["output"])
    assert (None if labels is None else labels.tolist()) == expected


def test_labels_become_index_tensors_in_any_view():
    labels = numbered((2, 3))
    assert as_integers(labels.T[1:]).tolist() == as_integers(labels.clone().T[1:]).tolist() == [[2, 5], [3, 6]]
    assert is_serial(labels, first=1) and not is_serial(labels) and not is_serial(labels.T, first=1)


@pytest.mark.parametrize(
    ("model", "flops"),
    [
        (lambda x: x @ WEIGHT[:, :2], 2 * 6 * 4 * 2),
        (lambda x: x @ x.mT, 2 * 2 * 3 * 4 * 3),
        (lambda x: x @ WEIGHT[0], 2 * 6 * 4),
        (lambda x: F.conv2d(x[None], noise((5, 2, 2, 3)), stride=2, padding=(1, 0)), 2 * 10 * 12),
    ],
)
def test_every_product_is_rows_times_rows(model, flops, traced):
    (node,) = [node for node in traced(model).nodes if node.kind is Kind.PRODUCT]
    left, right = products.operands(node)
    expected = products.rows(node, 0, left.tensor) @ products.rows(node, 1, right.tensor).mT
    assert same(products.results(node, 0, node.output.tensor), expected)
    assert products.flops(node) == flops


def test_two_runs_part_at_the_first_line_that_gives_other_numbers(traced):
    def model(x, factor):
        x = x.exp()
        x = x * factor
        return x.sin()

    baseline = traced(lambda x: model(x, 2.0))
    moved, scaled = traced(lambda x: model(x.flip(0), 2.0)), traced(lambda x: model(x, 2 + 1e-8))
    assert not departures(moved.outputs.values(), baseline)
    assert departures(scaled.outputs.values(), baseline)[0].location.source == "x = x * factor"
    assert occurs(X, [FRESH, X.flip(0).mT]) and not occurs(X, [FRESH, X * (1 + 1e-8)])


@pytest.mark.parametrize("fold", [lambda x: x.flatten(0, 1), lambda x: x.transpose(0, 1).flatten(0, 1)])
def test_the_trace_of_a_batch_is_cut_down_to_one_image(fold, traced):
    trace = first_image(traced(lambda x: (fold(x) @ WEIGHT).exp()), FRESH[1:])
    output = trace.outputs["output"]
    assert same(output.tensor, (X[0] @ WEIGHT).exp())
    assert same(replay([output], {trace.image: FRESH[:1]})[0], (FRESH[0] @ WEIGHT).exp())


def test_a_trace_that_mixes_its_images_is_not_cut_down(traced):
    assert first_image(traced(lambda x: x - x.mean(0)), FRESH[1:]) is None
