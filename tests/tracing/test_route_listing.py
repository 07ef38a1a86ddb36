import pytest
import torch
import torch.nn.functional as F

from vitspec.numerics import noise
from vitspec.tracing.routes import Lister, RouteTable

X, WEIGHT = noise((2, 3, 4)), noise((4, 4), 1)


def listed(function, table, dtype=torch.float64, x=X, lister=None):
    weight = WEIGHT.to(dtype, copy=True)
    lister = lister or Lister(table, {}, may_skip=True)
    return lister.listing(lambda images: {"y": function(images, weight)}, x.to(dtype, copy=True), {"weight": weight})


def overwriting(x, weight):
    y = x @ weight
    y.float().mul_(2)  # which is `y` itself in float32 alone
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: F.linear(x, weight).float().softmax(-1).to(x.dtype),
        lambda x, weight: x.mT.float().contiguous().view(-1).view(2, 4, 3) * torch.tensor(0.1, dtype=x.dtype),
        lambda x, weight: F.scaled_dot_product_attention(x[None], x[None], x[None]),
        lambda x, weight: x * torch.arange(4, dtype=x.dtype).sin(),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_casts_and_inference_mode_make_no_other_route(function, dtype):
    table = RouteTable()
    proved = listed(function, table)
    with torch.inference_mode():
        assert listed(function, table, dtype) == proved


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x, _: x.softmax(-1), lambda x, _: x.softmax(-2)),
        (lambda x, _: x * 2, lambda x, _: x * 2.000001),
        (lambda x, _: x.exp() - x, lambda x, _: x - x.exp()),
        (lambda x, _: x.reshape(3, 2, 4), lambda x, _: x.transpose(0, 1)),
        (lambda x, _: x * torch.tensor(2.0), lambda x, _: x * torch.tensor(3.0)),
        (lambda x, _: x.to(x.dtype), lambda x, _: x.long().to(x.dtype)),
    ],
)
def test_another_operand_or_constant_makes_another_route(first, second):
    table = RouteTable()
    assert listed(first, table) != listed(second, table)


def test_a_write_through_a_cast_that_is_no_copy_makes_another_route():
    table = RouteTable()
    proved = listed(overwriting, table)
    assert listed(overwriting, table, torch.bfloat16) == proved != listed(overwriting, table, torch.float32)


@pytest.mark.parametrize("reads", [False, True])
def test_a_large_operator_is_computed_once_and_a_look_at_its_numbers_is_noticed(reads):
    results = []

    def twice(x, weight):
        results.extend([x @ weight, x @ weight])
        return results[-1] * (results[-1].abs().max().item() if reads else 1)

    lister = Lister(RouteTable(), {}, may_skip=True)
    listed(twice, None, x=noise((2**13, 4)), lister=lister)
    assert results[0].any() and not results[1].any() and lister.is_doubtful is reads
