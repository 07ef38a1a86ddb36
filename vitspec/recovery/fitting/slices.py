"""A linear layer that is computed in slices of its inputs, as when each head has its own part of the projection."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.recovery.provenance import linear_terms
from vitspec.recovery.sources import ABSENT, Source
from vitspec.recovery.views import TensorView, noise, same
from vitspec.tracing.graph import Kind, Node, Scope, Value
from vitspec.tracing.numbering import numbered
from vitspec.tracing.replay import replay


@dataclass(frozen=True, eq=False)
class Slice:
    columns: Tensor  # of the layer's input
    weight: Source  # [outputs, columns]
    gives: Tensor  # [rows, outputs]: where its share of the result lies among the products


def summed(
    slices: Sequence[Slice], products: Sequence[Value], width: int, scope: Scope
) -> tuple[Source, TensorView] | None:
    """The whole weight and the sum of the shares, if each column is in one slice and each share is added once."""
    shape = slices[0].gives.shape
    columns = torch.cat([one.columns for one in slices]).sort().values
    if not torch.equal(columns, torch.arange(width)) or any(one.gives.shape != shape for one in slices):
        return None
    total = next((cut for cut in scope.cuts(products, _adds) if cut.numel() == shape.numel()), None)
    shares = TensorView(tuple(products), torch.stack([one.gives for one in slices]))
    if total is None or not shares.is_complete:
        return None

    def arrives(probe: Tensor) -> Tensor:
        return replay([total], shares.fill(probe, blank=True))[0].flatten()

    first_only = torch.zeros(shares.shape, dtype=torch.float64)
    first_only[0] = numbered(shape)
    gives, probe = TensorView((total,), arrives(first_only).argsort().view(shape)), noise(shares.shape)
    if not same(gives.read([arrives(probe)]), probe.sum(0)):
        return None
    return sum((_widened(one, width) for one in slices), Source((shape[1], width))), gives


def _adds(node: Node) -> bool:
    return node.kind is Kind.MOVE or node.name == "sum" or bool(linear_terms(node))


def _widened(part: Slice, width: int) -> Source:
    return part.weight.map(lambda index: index.new_full((len(index), width), ABSENT).index_copy(1, part.columns, index))
