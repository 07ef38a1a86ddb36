"""Queries that go round the heads, and are added to their results."""

from collections.abc import Sequence
from typing import Literal

import torch

from vitspec.numerics import noise, same
from vitspec.recovery.fitting.features import Prepared
from vitspec.recovery.fitting.linear import operand_values
from vitspec.recovery.reading import Unrecognised
from vitspec.recovery.views import Segment, TensorView, earliest
from vitspec.tracing.graph import Node, reads


def read_query_residual(
    query: Prepared, merged: TensorView, after: Sequence[Node], prefix: int
) -> tuple[Literal["all", "patches"] | None, TensorView]:
    """Return the tokens whose queries are added before the layers `after`, if any, and the merged heads after that."""
    projected, operands = query.segment.start, operand_values(after)
    if not any(reads(operand, projected.values) for operand in operands):
        return None, merged
    total = merged.at(*operands)
    if total.is_complete and total.shape == projected.shape:
        total, x, y = earliest(total), noise(projected.shape), noise(merged.shape, seed=1)
        added, queries = Segment(merged, total, projected.fill(x))(y) - y, query.segment(x) / query.factor
        if same(added, queries):
            return "all", total
        if same(added, torch.cat([queries[:prefix] * 0, queries[prefix:]])):
            return "patches", total
    raise Unrecognised("something other than the queries that goes round the heads", after[0].location)
