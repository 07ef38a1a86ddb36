import inspect
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict

import cloudpickle
import numpy as np
import pytest
import torch
from jaxtyping import Bool, Complex, Float, Float32, Int, Integer, Num, Shaped, UInt8
from torch import Tensor, nn, zeros

from vitspec import ShapeError, shape_checked, shape_checks

Rows = Float[Tensor, "rows width"]


def taking(hint):
    def function(first: Rows, second: hint, count=3):
        return first

    return shape_checked(function)


def problem(hint, value):
    with pytest.raises(ShapeError) as caught:
        taking(hint)(zeros(2, 4), value)
    return str(caught.value).removeprefix("function: ")


@pytest.mark.parametrize(
    ("kind", "right", "wrong", "expected"),
    [
        (Int, torch.long, torch.float32, "a signed integer dtype"),
        (Integer, torch.uint8, torch.bool, "an integer dtype"),
        (UInt8, torch.uint8, torch.int8, "the dtype uint8"),
        (Bool, torch.bool, torch.long, "the dtype bool"),
        (Float, torch.bfloat16, torch.long, "a floating-point dtype"),
        (Float32, torch.float32, torch.float64, "the dtype float32"),
        (Complex, torch.complex64, torch.float32, "a complex dtype"),
        (Num, torch.long, torch.bool, "a numeric dtype"),
    ],
)
def test_any_dtype_is_held_to(kind, right, wrong, expected):
    hint = kind[Tensor, "rows"]
    assert taking(hint)(zeros(2, 4), zeros(2, dtype=right)).shape == (2, 4)
    assert problem(hint, zeros(2, dtype=wrong)) == f"`second` has dtype {wrong}, expected {expected}"
    assert problem(hint, zeros(3, dtype=right)) == "`second` has 3 on axis `rows`, expected 2 (shape [3], axes [rows])"


@pytest.mark.parametrize(
    ("axes", "right", "wrong", "expected"),
    [
        ("rows 3", (2, 3), (2, 4), "has 4 on axis `3`, expected 3"),
        ("rows+1 width//2", (3, 2), (3, 4), "has 4 on axis `width//2`, expected 2"),
        ("{count} rows", (3, 2), (2, 2), "has 2 on axis `{count}`, expected 3"),
        ("all={count}*rows", (6,), (5,), "has 5 on axis `all`, expected 6"),
        ("#rows width", (1, 4), (1, 5), "has 5 on axis `width`, expected 4"),
        ("#rows width", (2, 4), (3, 4), "has 3 on axis `#rows`, expected 2"),
        ("_ _rows width", (5, 6, 4), (5, 6, 7), "has 7 on axis `width`, expected 4"),
        ("... width", (5, 6, 4), (5, 6), "has 6 on axis `width`, expected 4"),
        ("rows *rest width", (2, 4), (2,), "has shape [2], expected the axes [rows, *rest, width]"),
        ("side side", (5, 5), (5, 6), "has 6 on axis `side`, expected 5"),
        ("", (), (1,), "has shape [1], expected the axes []"),
    ],
)
def test_any_axis_is_held_to(axes, right, wrong, expected):
    assert taking(Shaped[Tensor, axes])(zeros(2, 4), zeros(right)).shape == (2, 4)
    assert problem(Shaped[Tensor, axes], zeros(wrong)).startswith(f"`second` {expected}")


class Named(NamedTuple):
    count: int
    rows: Rows
    rest: "Named | None" = None


class Keyed(TypedDict, total=False):
    rows: "Rows"


GOOD, BAD = zeros(2, 4), zeros(3, 4)


@pytest.mark.parametrize(
    ("hint", "right", "wrong", "expected"),
    [
        (Rows | None, None, BAD, "`second` has 3 on axis `rows`"),
        (Rows | None, GOOD, 1.0, "`second` is <class 'float'>, expected a tensor"),
        (Rows | float, 1.0, BAD, "`second` has 3 on axis `rows`"),
        (Rows | list[Rows], [GOOD], [BAD], "item 0 of `second` has 3 on axis `rows`"),
        (list[Rows], [GOOD] * 9, [*[GOOD] * 8, BAD], "item 8 of `second` has 3 on axis `rows`"),
        (Sequence[Rows], (GOOD,), GOOD, "`second` is <class 'torch.Tensor'>, expected a Sequence"),
        (tuple[int, Rows], (1, GOOD), (1, BAD), "item 1 of `second` has 3 on axis `rows`"),
        (tuple[int, Rows] | None, None, (GOOD,), "`second` has 1 items, expected 2"),
        (tuple[Rows, ...], (), (GOOD, BAD), "item 1 of `second` has 3 on axis `rows`"),
        (Mapping[str, Rows], {"a": GOOD}, {"a": BAD}, "item 'a' of `second` has 3 on axis `rows`"),
        (Float[np.ndarray, "rows"], np.zeros(2), np.zeros(3), "`second` has 3 on axis `rows`"),
        (Float[np.ndarray, "rows"], np.zeros(2), zeros(2), "`second` is <class 'torch.Tensor'>, expected <class 'num"),
        (Named, Named(1, GOOD), Named(1, GOOD, Named(2, BAD)), "`rows` of `rest` of `second` has 3 on axis `rows`"),
        (Keyed | None, {}, {"rows": BAD}, "`rows` of `second` has 3 on axis `rows`"),
        ("Rows", GOOD, BAD, "`second` has 3 on axis `rows`"),
        ('Float[Tensor, "rows 4"] | None', None, BAD, "`second` has 3 on axis `rows`"),
    ],
)
def test_arrays_are_found_wherever_an_annotation_has_them(hint, right, wrong, expected):
    assert taking(hint)(GOOD, right) is GOOD
    assert problem(hint, wrong).startswith(expected)


@pytest.mark.parametrize(("hint", "value"), [(float, 1), (tuple[int, int], [1, 2]), (Iterator[Rows], iter([BAD]))])
def test_other_annotations_are_left_alone(hint, value):
    assert taking(hint)(GOOD, value) is GOOD


def test_an_annotation_that_cannot_be_resolved_is_told_of_and_spoils_no_other():
    function = taking("OnlyForTypeCheckers")
    with pytest.warns(UserWarning, match="`second` is not shape-checked, since name 'OnlyFor"):
        assert function(GOOD, 1) is GOOD
    with pytest.raises(ShapeError, match="`first` has shape"):
        function(zeros(2), 1)


@shape_checked
def halves(x: Rows, *more: Rows, extra: Rows = None, **named: Rows) -> tuple[Rows, Float[Tensor, "rows width//2"]]:
    """Its own words."""
    return x, x[:, : len(x)]


def test_every_kind_of_argument_and_the_result_are_checked():
    assert halves(GOOD, GOOD, extra=None, other=GOOD)[1].shape == (2, 2)
    for call, expected in {
        lambda: halves(GOOD, GOOD, BAD): "halves: item 1 of `more` has 3",
        lambda: halves(GOOD, extra=BAD): "halves: `extra` has 3",
        lambda: halves(GOOD, other=BAD): "halves: item 'other' of `named` has 3",
        lambda: halves(BAD): "halves: item 1 of the result has 3 on axis `width//2`, expected 2",
    }.items():
        with pytest.raises(ShapeError, match=expected):
            call()
    with shape_checks(False):
        assert halves(BAD)[1].shape == (3, 3)


def test_the_function_stays_what_it_was():
    assert (halves.__name__, halves.__doc__) == ("halves", "Its own words.")
    assert list(inspect.signature(halves).parameters) == ["x", "more", "extra", "named"]
    assert pickle.loads(pickle.dumps(halves)) is halves
    torch.compiler.reset()
    assert torch.compile(halves, fullgraph=True, backend="eager")(GOOD)[1].shape == (2, 2)


@pytest.mark.parametrize("error", [RuntimeError("own"), KeyError("own"), TypeError("own")])
def test_an_error_of_the_function_passes_through_as_it_is(error):
    @shape_checked
    def failing(kept: Int[Tensor, "rows"]):  # noqa: F821
        raise error

    with pytest.raises(type(error)) as caught:
        failing(torch.arange(3))
    assert caught.value is error and not hasattr(error, "__notes__")


class Table:
    width = 4

    @shape_checked
    def method(self, x: Float[Tensor, "rows {self.width}"]):
        return x

    @shape_checked
    @classmethod
    def of_class(cls, x: Float[Tensor, "rows {cls.width}"]):
        return x

    @staticmethod
    @shape_checked
    def static(x: Float[Tensor, "rows 4"]):
        return x


@pytest.mark.parametrize("name", ["method", "of_class", "static"])
def test_methods_of_any_class_are_checked(name):
    assert getattr(Table(), name)(GOOD) is GOOD
    with pytest.raises(ShapeError, match=f"{name}: `x` has 5 on axis .*, expected 4"):
        getattr(Table(), name)(zeros(2, 5))


def test_a_function_is_placed_in_the_layer_that_calls_it():
    class Caller(nn.Module):
        def forward(self, x):
            return halves(x)

    with pytest.raises(ShapeError, match=r"^halves: .*, in 1\.0$"):
        nn.Sequential(nn.Identity(), nn.Sequential(Caller()))(BAD)


@pytest.mark.parametrize("axes", ["patches+1", "self.dim"])
def test_an_axis_that_cannot_be_worked_out_is_explained(axes):
    assert problem(Float[Tensor, axes], zeros(2)).startswith(f"`second` has the axes [{axes}], which cannot be worked")


def test_a_default_is_not_held_to_the_annotation():
    @shape_checked
    def scaled(x: Rows, gain: Float[Tensor, "rows 1"] = 1.0):
        return x * gain

    assert scaled(GOOD).shape == (2, 4)
    with pytest.raises(ShapeError, match="`gain` has 3 on axis `rows`"):
        scaled(GOOD, zeros(3, 1))


def test_a_wrong_call_gets_pythons_own_error():
    with pytest.raises(TypeError, match=r"method\(\) got an unexpected keyword argument 'mask'"):
        Table().method(GOOD, mask=None)


def test_a_layer_from_a_notebook_can_be_traced_and_sent_to_another_process():
    class Doubling(nn.Module):
        @shape_checked
        def forward(self, x: Rows) -> Rows:
            return 2 * x

    layer, x = Doubling(), torch.randn(2, 4)
    assert torch.equal(torch.fx.symbolic_trace(layer)(x), layer(x))
    with pytest.raises(ShapeError, match="Doubling.forward: `x` has shape"):
        cloudpickle.loads(cloudpickle.dumps(layer))(x[0])


def test_a_class_is_refused():
    with pytest.raises(TypeError, match="decorates a function or a method"):
        shape_checked(nn.Linear)
