"""A first layer that reads each tile several times: repeated over frames, or shifted (Lee et al., 2021)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from vitspec.recovery.views import TensorView, labels_of
from vitspec.reference.parts.embedding import shifted_tiles
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, between


@dataclass(frozen=True, eq=False)
class Copies:
    size: tuple[int, ...]  # of a tile
    shifts: tuple[tuple[int, ...], ...]  # how far from the tile each copy is taken
    view: TensorView  # [patches, copies * pixels of a tile], where they first lie side by side


def read_copies(pixels: TensorView, read: Tensor, nodes: Sequence[Node]) -> Copies | None:
    """`pixels` is the image as [channels, *sides], and `read` has the pixel in each place of the operand, or -1."""
    if len(nodes) > 1 or read.numel() % pixels.index.numel() or read.numel() == pixels.index.numel() or len(read) < 2:
        return None
    inside = read >= 0
    places = torch.stack(torch.unravel_index(pixels.index.flatten().argsort()[read.clamp(min=0)], pixels.shape), -1)
    if not (always := inside.all(0)).any():
        return None
    origins = (anchor := places[:, always][:, 0, 1:]) - anchor.amin(0)
    size = tuple(side // len(one.unique()) for side, one in zip(pixels.shape[1:], origins.T, strict=True))
    grid = [side // length for side, length in zip(pixels.shape[1:], size, strict=True)]
    rows = sum(origins[:, axis] // size[axis] * math.prod(grid[axis + 1 :]) for axis in range(len(grid)))
    places[..., 1:] -= origins[:, None]
    offsets = places[inside.long().argmax(0), torch.arange(read.shape[1])]  # [columns, channel and axes]
    boxes = _boxes(offsets, pixels.shape[0], size)
    if (
        boxes is None
        or (0,) * len(size) not in boxes[0]
        or (nodes[0].name == "convolution" and any(map(any, boxes[0])))
    ):
        return None
    view = _side_by_side(pixels, nodes[0])
    if view is None or len(read) != math.prod(grid):
        return None
    copies = Copies(size, boxes[0], view[torch.as_tensor(rows).argsort()][:, boxes[1]])
    return copies if copies.view.read().equal(shifted_tiles(pixels.read()[None], size, copies.shifts)[0]) else None


def _boxes(offsets: Tensor, channels: int, size: tuple[int, ...]) -> tuple[tuple[tuple[int, ...], ...], Tensor] | None:
    """Deal the columns out into whole tiles. Returns the corner of each, and the columns in the reference's order."""
    columns: dict[tuple[int, ...], list[int]] = {}
    for column, offset in enumerate(offsets.tolist()):
        columns.setdefault(tuple(offset), []).append(column)
    shifts, order = [], []
    while left := [offset for offset, some in columns.items() if some]:
        shifts.append(corner := min(left)[1:])
        for offset in product(range(channels), *(range(at, at + side) for at, side in zip(corner, size, strict=True))):
            if not columns.get(offset):
                return None
            order.append(columns[offset].pop(0))
    return tuple(shifts), torch.tensor(order)


def _side_by_side(pixels: TensorView, node: Node) -> TensorView | None:
    """The rows of the operand, before anything is computed from them."""
    operand = products.activation(node)
    cuts = Scope([operand]).cuts(pixels.values, lambda step: step.kind is Kind.MOVE)
    joined = next((cut for cut in cuts if cut.numel() == operand.numel()), None)
    if joined is None:
        return None
    labels = labels_of(operand, TensorView.whole(joined).labels(between([joined], [operand])))
    index = products.rows(node, products.operands(node).index(operand), labels).flatten(0, 1) - 1
    return TensorView((joined,), index) if index.min() >= 0 else None
