"""What becomes of a model's outputs when patches are moved or replaced."""

import torch
from torch import Tensor

from vitspec.measuring.case import ModelCase
from vitspec.measuring.verification import verification
from vitspec.recovery.measurements import Tiles
from vitspec.recovery.part import READOUT, TOKENS, StreamView
from vitspec.recovery.views import TensorView, relative_error
from vitspec.tracing.replay import Edits, replay


def without_positions(model: ModelCase, order: Tensor) -> float:
    """The change when the patches take their rows of the table along, and rotations and relative biases are undone."""
    return _change(model, model.recovery.stages["tokens"], order, model.recovery.remove_positions)


def leaving_positions(model: ModelCase, order: Tensor) -> float:
    """The change when the patches move, and the positions stay where they are."""
    return _change(model, _patches(model).view, order, {})


def patch_count(model: ModelCase) -> int:
    return _patches(model).stream.patches


def without_gradient(model: ModelCase, tiles: Tiles) -> list[tuple[int, int]]:
    """The row and column of each patch on whose pixels the gradient is zero."""
    gradient = model.study(verification).input_gradient
    (rows, columns), (height, width) = tiles.grid, tiles.size
    sizes = torch.zeros(tiles.grid) if gradient is None else gradient.view(rows, height, columns, width).sum((1, 3))
    return [(row, column) for row, column in (sizes == 0).nonzero().tolist()]


def with_another_patch(model: ModelCase, tiles: Tiles, row: int, column: int) -> float:
    """The change when one patch comes from another image."""
    image, (height, width) = model.images(1), tiles.size
    tile = ..., slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
    image[tile] = model.images(1, salt=1)[tile]
    outputs = model.run(image, "on a batch of 1")
    return max(relative_error(outputs[name], model.trace.outputs[name].tensor) for name in _compared(model))


def _patches(model: ModelCase) -> StreamView:
    """The patches, as they are just before the prefix and the positions join them."""
    return next(part.start for part in model.recovery.parts if part.kind == TOKENS and part.start)


def _compared(model: ModelCase) -> list[str]:
    """The outputs, but for hidden states and attention maps."""
    bound, outputs = model.recovery.outputs, model.trace.outputs.items()
    floats = (name for name, value in outputs if value.varying and value.tensor.is_floating_point())
    return [name for name in floats if name not in bound or bound[name].is_readout]


def _change(model: ModelCase, view: TensorView, order: Tensor, edits: Edits) -> float:
    """Outputs that have a row for each token are put in the same order before they are compared."""

    def rows(count: int) -> Tensor:
        prefix = count - len(order)
        return torch.cat([torch.arange(prefix), order + prefix])

    names = _compared(model)
    values, x = [model.trace.outputs[name] for name in names], view.read()
    after = dict(zip(names, replay(values, view.fill(x[rows(len(x))]), edits), strict=True))
    before = dict(
        zip(names, replay(values, view.fill(x), edits) if edits else [one.tensor for one in values], strict=True)
    )
    for part in (part for part in model.recovery.parts if part.kind == READOUT):
        stream = part.end.stream if part.end else None
        for name, binding in part.reading.outputs.items():
            if stream and stream.patches == len(order):
                laid = before[name].new_zeros(stream.tokens, stream.width).put(binding.index, before[name])
                before[name] = laid[rows(stream.tokens)].take(binding.index)
    return max(relative_error(after[name], before[name]) for name in names)
