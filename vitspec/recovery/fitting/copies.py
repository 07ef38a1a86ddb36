"""Recognise a first layer that reads each tile several times: repeated over frames, or shifted (Lee et al., 2021)."""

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
    """The copies of each tile that lie side by side in a row of the first layer's input."""

    size: tuple[int, ...]  # of a tile
    shifts: tuple[tuple[int, ...], ...]  # how far from the tile each copy is taken
    view: TensorView  # [patches, copies * pixels of a tile], where they first lie side by side


def read_copies(pixels: TensorView, read: Tensor, nodes: Sequence[Node]) -> Copies | None:
    """Read each row of the first layer's input as several copies of one tile, each with its own shift.

    `pixels` is the image as [channels, *sides]. `read` has the pixel in each place of the operand, or -1 where a shift
    has brought in padding. For a line of 4 pixels, [[0, 1, -1, 0], [2, 3, 1, 2]] is tiles of 2, with the shifts -1 and
    0. The size and the shifts are guessed from those numbers, and kept only if the reference then cuts the same rows.
    """
    pixel_count = pixels.index.numel()
    if len(nodes) > 1 or len(read) < 2 or read.numel() % pixel_count or read.numel() == pixel_count:
        return None
    inside = read >= 0
    always_inside = inside.all(0)
    if not always_inside.any():
        return None
    channels, *sides = pixels.shape
    numbers = pixels.index.flatten().argsort()[read.clamp(min=0)]
    places = torch.stack(torch.unravel_index(numbers, pixels.shape), -1)  # [rows, columns, channel and axes]

    # A column that is never padding moves from row to row as the tiles do.
    anchors = places[:, always_inside][:, 0, 1:]
    origins = anchors - anchors.amin(0)  # [rows, axes]: the corner of each tile
    size = tuple(side // len(along.unique()) for side, along in zip(sides, origins.T, strict=True))
    grid = [side // length for side, length in zip(sides, size, strict=True)]
    patches = sum(origins[:, axis] // size[axis] * math.prod(grid[axis + 1 :]) for axis in range(len(grid)))

    places[..., 1:] -= origins[:, None]
    offsets = places[inside.long().argmax(0), torch.arange(read.shape[1])]  # [columns, channel and axes]
    tiles = _whole_tiles(offsets, channels, size)
    if tiles is None:
        return None
    shifts, column_order = tiles
    unshifted = (0,) * len(size)
    if unshifted not in shifts:
        return None
    if nodes[0].name == "convolution" and set(shifts) != {unshifted}:  # that is a kernel wider than its stride
        return None
    view = _side_by_side(pixels, nodes[0])
    if view is None or len(read) != math.prod(grid):
        return None
    view = view[torch.as_tensor(patches).argsort()][:, column_order]
    if not view.read().equal(shifted_tiles(pixels.read()[None], size, shifts)[0]):
        return None
    return Copies(size, shifts, view)


def _whole_tiles(
    offsets: Tensor, channels: int, size: tuple[int, ...]
) -> tuple[tuple[tuple[int, ...], ...], Tensor] | None:
    """Deal the columns out into whole tiles, given the channel of each and its offset from the row's own tile.

    Returns the corner of each tile and the columns in the reference's order, or None if a tile lacks a pixel.
    """
    waiting: dict[tuple[int, ...], list[int]] = {}  # the columns that no tile has yet, by their offset
    for column, offset in enumerate(offsets.tolist()):
        waiting.setdefault(tuple(offset), []).append(column)
    corners, order = [], []
    while waiting:
        corner = min(waiting)[1:]
        corners.append(corner)
        spans = [range(start, start + side) for start, side in zip(corner, size, strict=True)]
        for offset in product(range(channels), *spans):
            if offset not in waiting:
                return None
            order.append(waiting[offset].pop(0))
            if not waiting[offset]:
                del waiting[offset]
    return tuple(corners), torch.tensor(order)


def _side_by_side(pixels: TensorView, node: Node) -> TensorView | None:
    """Return the rows of the layer's operand where they are first all there, before anything is computed from them."""
    operand = products.activation(node)
    for joined in Scope([operand]).cuts(pixels.values, lambda step: step.kind is Kind.MOVE):
        if joined.numel() == operand.numel():
            break
    else:
        return None
    labels = labels_of(operand, TensorView.whole(joined).labels(between([joined], [operand])))
    index = products.rows(node, products.operands(node).index(operand), labels).flatten(0, 1) - 1
    if index.min() < 0:
        return None
    return TensorView((joined,), index)
