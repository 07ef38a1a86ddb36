"""Views find a tensor in any layout, and sources find a weight in the model's own tensors."""

import pytest
import torch
import torch.nn.functional as F

from tests.recovery.functions import WIDTH, X, drawn, output_of, segment_of, traced
from vitspec.numerics import noise, same
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.sources import stack_rows
from vitspec.recovery.views import TensorView, earliest, scrambled_at

FRESH = noise(X.shape, seed=9)


@pytest.mark.parametrize(
    "layout",
    [lambda x: x, lambda x: x.T, lambda x: x.flip(0).view(3, 2, 2).permute(1, 0, 2), lambda x: F.pad(x, (1, 2))],
)
def test_a_segment_is_the_same_function_in_any_layout(layout):
    segment = segment_of(traced(lambda x: layout(x).exp()))
    assert segment.end.is_complete and segment.is_pointwise
    assert same(segment.end.read(), X.exp()) and same(segment(FRESH), FRESH.exp())


def test_elements_that_do_not_arrive_have_no_place():
    end = segment_of(traced(lambda x: x[1:].T)).end
    assert not end.is_complete and end.index[0].max() < 0
    assert end.index[1:].tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_a_view_may_lie_in_several_values():
    trace = traced(lambda x: x[:, 1:].exp().sum() + x[:, :1].sin().sum())
    values = [node.output for node in trace.nodes if node.name in ("exp", "sin")]
    view = TensorView.whole(trace.image).at(*values)
    assert same(view.read(), torch.cat([X[:, :1].sin(), X[:, 1:].exp()], 1))
    assert same(view.fill(FRESH)[values[0]], FRESH[:, 1:])


@pytest.mark.parametrize("blank", [False, True])
def test_filling_a_view_keeps_or_blanks_the_rest(blank):
    image = traced(torch.exp).image
    filled = TensorView.whole(image)[:1].fill(FRESH[:1], blank)[image]
    assert same(filled, torch.cat([FRESH[:1], X[1:] * (not blank)]))


def test_where_labels_meet_the_highest_or_the_lowest_is_kept():
    trace = traced(lambda x: x[0] + x[2])
    view = TensorView.whole(trace.image)
    assert view.labels(trace.nodes)[output_of(trace)].tolist() == [9, 10, 11, 12]
    assert view.labels(trace.nodes, lowest=True)[output_of(trace)].tolist() == [1, 2, 3, 4]


def test_the_earliest_view_is_before_the_moves_and_after_the_arithmetic():
    view = earliest(TensorView.whole(output_of(traced(lambda x: x.exp().flip(1).T))))
    assert view.values[0].node.name == "exp" and same(view.read(), X.exp().flip(1).T)


def test_a_scramble_is_placed_at_the_line_from_which_it_lasts():
    def model(x, last):
        x = x.flatten().view(3, 4)
        x = last(x)
        return x.exp()

    def wrong(x):
        return x.reshape(4, 3)

    def place(last):
        trace = traced(lambda x: model(x, last))
        return scrambled_at(TensorView.whole(trace.image), output_of(trace))

    assert place(torch.t) is None and place(wrong).source == "return x.reshape(4, 3)"


def test_vectors_on_different_columns_are_one_gain_and_a_table_is_none():
    def model(x, a, b, table):
        return torch.cat([x[:, :1] * a, x[:, 1:] * b], 1) * table

    shapes = {"a": (1,), "b": (3,), "table": X.shape}
    (gain,) = segment_of(traced(model, **shapes)).per_column("mul")
    weights = drawn(seed=20, **shapes)
    assert same(gain.read(weights), torch.cat([weights["a"], weights["b"]]))


SHAPES = {"w": (6, WIDTH), "g": (WIDTH,)}


def source_of(weight):
    """Return the source of a weight that a model computes from `w` and `g`."""
    trace = traced(lambda x, w, g: x.sum() * weight(w, g), **SHAPES)
    value = output_of(trace).node.args[1]
    return expand(value, element_numbers(value))


@pytest.mark.parametrize(
    ("weight", "names", "is_plain"),
    [
        (lambda w, g: w[2:4], "w", True),
        (lambda w, g: w.T, "w", True),
        (lambda w, g: torch.cat([w[3:], g[None], w[:1]]), "wg", True),
        (lambda w, g: F.pad(g, (1, 0)), "g", True),
        (lambda w, g: F.pad(g, (1, 0), value=2.0), "g", False),
        (lambda w, g: w[:3] + w[3:], "w", False),
        (lambda w, g: (w - g) / 4, "wg", False),
        (lambda w, g: 1 + g, "g", False),
        (lambda w, g: 3 * (1 - g), "g", False),
        (lambda w, g: (w * g).exp().T, "wg", False),
    ],
)
def test_a_source_reads_any_weights_as_the_model_would(weight, names, is_plain):
    source, others = source_of(weight), drawn(seed=20, **SHAPES)
    assert same(source.read(others), weight(**others))
    assert (source.names, source.is_plain) == (set(names), is_plain)


def test_one_plus_a_gain_is_a_piece_and_a_fixed_part():
    source = source_of(lambda w, g: 1 + 2 * g.flip(0))
    (piece,) = source.pieces
    assert (piece.origin, piece.index.tolist(), piece.factor) == ("g", [3, 2, 1, 0], 2)
    assert source.fixed.tolist() == [1] * WIDTH


def test_a_strided_matrix_is_read_without_a_copy():
    others = drawn(seed=20, **SHAPES)
    view = source_of(lambda w, g: w[2::2].T).compressed().view_of(others)
    assert view.data_ptr() == others["w"][2].data_ptr() and same(view, others["w"][2::2].T)
    assert source_of(lambda w, g: w.flip(0)).compressed().view_of(others) is None


def test_stacked_rows_of_one_tensor_are_one_piece():
    whole = source_of(lambda w, g: w).compressed()
    stacked = stack_rows([whole[:2], whole[2:]])
    assert len(stacked.pieces) == 1 and stacked.is_like(whole)
    assert not stack_rows([whole[2:], whole[:2]]).is_like(whole)
