"""Join a linear layer that is computed in slices of its inputs, as when each head has its own part of `proj`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery.provenance import is_additive
from vitspec.recovery.sources import ABSENT, Source
from vitspec.recovery.views import TensorView
from vitspec.tracing.graph import Node, Scope, Value
from vitspec.tracing.numbering import numbered
from vitspec.tracing.replay import replay


@dataclass(frozen=True, eq=False)
class Slice:
    """One weight matrix that is applied to some columns of a linear layer's input, or to all of them."""

    columns: Tensor  # of the layer's input
    weight: Source  # [outputs, columns]
    gives: Tensor  # [rows, outputs]: where its share of the result lies among the products


def summed(
    slices: Sequence[Slice], products: Sequence[Value], width: int, scope: Scope
) -> tuple[Source, TensorView] | None:
    """Return the whole weight and the view of the result, if the slices add up to one linear layer.

    `x[:, :2] @ a.T + x[:, 2:] @ b.T` is the layer whose weight is `cat([a, b], 1)`. Each column must be in one slice,
    and a probe on noise must show that each share is added exactly once.
    """
    shape = slices[0].gives.shape
    columns = torch.cat([part.columns for part in slices]).sort().values
    if not torch.equal(columns, torch.arange(width)) or any(part.gives.shape != shape for part in slices):
        return None
    shares = TensorView(tuple(products), torch.stack([part.gives for part in slices]))
    if not shares.is_complete:
        return None
    for total in scope.cuts(products, _adds):
        if total.numel() == shape.numel():
            break
    else:
        return None

    def total_of(probe: Tensor) -> Tensor:
        return replay([total], shares.fill(probe, blank=True))[0].flatten()

    # Labels do not pass through a sum over an axis, so the first share is numbered and the others are 0.
    first_only = torch.zeros(shares.shape, dtype=torch.float64)
    first_only[0] = numbered(shape)
    gives = TensorView((total,), total_of(first_only).argsort().view(shape))
    probe = noise(shares.shape)
    if not same(gives.read([total_of(probe)]), probe.sum(0)):
        return None
    weight = Source((shape[1], width))
    for part in slices:
        weight += _widened(part, width)
    return weight, gives


def _adds(node: Node) -> bool:
    return is_additive(node) or node.name == "sum"


def _widened(part: Slice, width: int) -> Source:
    """Return a slice's weight as [outputs, width], with nothing in the columns of the other slices."""

    def widen(index: Tensor) -> Tensor:
        return index.new_full((len(index), width), ABSENT).index_copy(1, part.columns, index)

    return part.weight.map(widen)
