"""Read the steps on maps that are one operator: convolutions, linear layers, norms, poolings, resamplings and sums.

Each reader finds which map its operand holds, enters the step in the ledger, and returns the new map as it lies in the
operator's result.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery.fitting.linear import linear_after
from vitspec.recovery.maps.held import HeldMap
from vitspec.recovery.maps.ledger import NONE, Ledger
from vitspec.recovery.maps.places import as_map, as_rows, in_order, laid, readings
from vitspec.recovery.provenance import element_numbers, expand, scalar
from vitspec.recovery.reading import Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView
from vitspec.reference import parts as specs
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, Value

_PADDINGS = {"reflection_pad2d": "reflect", "replication_pad2d": "replicate"}
_MODES = {"nearest_exact": "nearest-exact"}


def reader_of(node: Node) -> Callable[[Ledger, Node], HeldMap] | None:
    """Return the reader of an operator that is a step by itself, whatever stands around it, or None for any other."""
    name = node.name
    if name == "convolution":
        return _convolution
    if node.kind is Kind.PRODUCT:
        return _linear
    if name == "im2col" and set(node.args[2]) == {1} and math.prod(node.args[1]) > math.prod(node.args[4]):
        return _unfolding  # windows that do not overlap only move elements, as a merger does
    if "batch_norm" in name:
        return _batch_norm
    if "group_norm" in name or "_pool" in name or name.startswith("upsample") or name in _PADDINGS:
        return _on_map
    return None


def arithmetic(ledger: Ledger, node: Node) -> HeldMap:
    """Read a sum or a gate of two maps, a gain, a bias or a table, or a pooling of the whole map."""
    maps = [arg for arg in node.args[:2] if isinstance(arg, Value) and arg.varying]
    is_plain = len(node.args) == 2 and node.kwargs.get("alpha", 1) == 1 and not node.kwargs.get("rounding_mode")
    if is_plain and len(maps) == 2 and node.name in ("add", "mul"):
        return _joined(ledger, node, maps)
    with_constant = is_plain and len(maps) == 1
    if with_constant and (node.name in ("add", "mul") or (node.name in ("sub", "div") and node.args[0] is maps[0])):
        return _with_constant(ledger, node, maps[0])
    if node.name in ("mean", "amax") and len(node.args) > 1:
        return _whole_pooling(ledger, node)
    raise Unrecognised(f"a step on a map (`{node.name}`) that is no known norm, activation or pooling", node.location)


def absorbs(ledger: Ledger, node: Node) -> bool:
    """Tell whether an operator adds the bias, or applies the gain, of the step before it."""
    maps = [value for value in node.inputs if value.varying]
    if len(maps) != 1 or len(node.inputs) != 2 or node.name not in ("add", "mul"):
        return False
    first = TensorView((maps[0],), torch.zeros(1, dtype=torch.long))
    number = int(ledger.decode(first)[0])
    return number != NONE and _lacks(ledger.maps[number].step, "bias" if node.name == "add" else "gain")


def _lacks(step: specs.PartSpec | None, what: str) -> bool:
    """Tell whether a step could have a "gain" or a "bias", and has none yet. No gain can follow a bias."""
    takes_it = isinstance(step, specs.ConvSpec | specs.DenseSpec | specs.GroupNormSpec | specs.AffineSpec)
    return takes_it and not getattr(step, what, True) and not getattr(step, "bias", True)


def _result(number: int, node: Node) -> HeldMap:
    """Return a map as it lies in the result of an operator that puts the channels first."""
    return HeldMap(number, TensorView((node.output,), laid(node.output).index.flatten(1).T))


def _whole(value: Value | None) -> Source | None:
    """Return the source of all of an operand that may be left out, in its own shape."""
    return expand(value, element_numbers(value)) if value else None


def _by_axis(option: Any, rank: int) -> tuple[int, ...]:
    """Write out an option such as a stride, where a single number stands for all the axes."""
    if isinstance(option, int):
        return (option,) * rank
    return tuple(option) * (rank // len(option))


def _convolution(ledger: Ledger, node: Node) -> HeldMap:
    images, weight, _, _, padding = node.args[:5]
    if weight.varying:
        raise Unrecognised("a convolution whose weights depend on the image", node.location)
    kernel = tuple(weight.shape[2:])
    if len(images.tensor) > 1 and images.shape[2:] == kernel and products.is_plain(node) and not any(padding):
        return _linear(ledger, node)  # each cell of the grid is a map of its own, and is read whole
    if len(kernel) != len(ledger.start.stream.grid) or not ledger.start.has_grid:
        if set(kernel) != {1}:
            raise Unrecognised("a convolution that does not run over a known grid", node.location)
        return _linear(ledger, node)
    taken = as_map(ledger, laid(images))
    return _result(ledger.add(convolution_spec(node), taken, location=node.location, weight=_whole(weight)), node)


def convolution_spec(node: Node) -> specs.ConvSpec:
    """Return the spec of a convolution. Its bias is a later operator."""
    _, weight, _, stride, padding, dilation, transposed, extra, groups = node.args[:9]
    kernel = tuple(weight.shape[2:])
    stride, padding, dilation = (_by_axis(option, len(kernel)) for option in (stride, padding, dilation))
    added = _by_axis(extra, len(kernel)) if transposed else None
    return specs.ConvSpec(node.output.shape[1], kernel, stride, padding, dilation, groups, False, added)


def _unfolding(ledger: Ledger, node: Node) -> HeldMap:
    images, kernel, _, padding, stride = node.args
    spec = specs.UnfoldSpec(tuple(kernel), tuple(stride), tuple(padding))
    return _result(ledger.add(spec, as_map(ledger, laid(images)), location=node.location), node)


def _linear(ledger: Ledger, node: Node) -> HeldMap:
    if not products.is_linear(node):
        raise Unrecognised("a product of two maps", node.location)
    operand = products.activation(node)
    index = products.rows(node, products.operands(node).index(operand), element_numbers(operand)).flatten(0, 1)
    pooled = _pooling_by_matrix(ledger, node, TensorView((operand,), index.T))
    if pooled is not None:
        return pooled
    held = as_rows(ledger, TensorView((operand,), index))
    layer = linear_after(held.view, [node], Scope([node.output], node.order - 1))
    spec = specs.DenseSpec(layer.gives.shape[1], bias=False)
    return HeldMap(ledger.add(spec, held.number, location=node.location, weight=layer.weight), layer.gives)


def _pooling_by_matrix(ledger: Ledger, node: Node, summed: TensorView) -> HeldMap | None:
    """Read a fixed matrix times the tokens as a mean over square cells, if it is one. `summed` has a row per token."""
    side = products.operands(node).index(products.activation(node))
    if products.operands(node)[1 - side].stored or not ledger.start.has_grid or ledger.reading.spine.as_released:
        return None
    _, token, channel = ledger.decode(summed)
    if len(token) == 1 or (token != token[:, :1]).any():
        return None
    held = as_rows(ledger, summed)
    stream = ledger[held.number]
    gives = products.results(node, side, element_numbers(node.output)).flatten(0, 1).T
    gives = gives[:, channel[0].argsort()]
    rank = len(stream.grid)
    size = round((stream.patches / len(gives)) ** (1 / rank))
    if stream.prefix or not size or any(length % size for length in stream.grid):
        return None
    spec = specs.MapPoolSpec(
        "avg", tuple(length // size for length in stream.grid), (size,) * rank, (size,) * rank, (0,) * rank
    )
    result, x = TensorView((node.output,), gives), noise(held.view.shape)
    if not same(Segment(held.view, result)(x), spec.apply(x.T.reshape(1, -1, *stream.grid))[0].flatten(1).T):
        return None
    return HeldMap(ledger.add(spec, held.number, location=node.location), result)


def _batch_norm(ledger: Ledger, node: Node) -> HeldMap:
    """Read a batch norm on running statistics, or one on an image's own, which is how an instance norm is run."""
    x, gain, bias, *rest = node.args
    eps = rest[-1]
    tensors = {"weight": _whole(gain), "bias": _whole(bias)}
    affine = gain is not None, bias is not None
    if any(arg is True for arg in rest):  # its `training` flag
        spec = specs.GroupNormSpec(x.shape[1], eps, *affine)
        return _result(ledger.add(spec, as_map(ledger, laid(x)), location=node.location, **tensors), node)
    index = element_numbers(x).movedim(1, -1).flatten(0, -2)
    held = as_rows(ledger, TensorView((x,), index), x.shape[2:])
    order = held.view.index[0].argsort().argsort()  # the model's channel for each of the reference's
    tensors |= {"mean": _whole(rest[0]), "variance": _whole(rest[1])}
    ordered = {name: source[order] for name, source in tensors.items() if source}
    number = ledger.add(specs.BatchNormSpec(eps, *affine), held.number, location=node.location, **ordered)
    return HeldMap(number, TensorView((node.output,), held.view.index))


def _on_map(ledger: Ledger, node: Node) -> HeldMap:
    number = as_map(ledger, laid(node.args[0]))
    return _result(ledger.add(step_on_map(node), number, location=node.location), node)


def step_on_map(node: Node) -> specs.MapSpec:
    """Read a group norm, a pooling, a resampling or a padding. Its spec must give what the operator gave."""
    for spec in _map_steps(node):
        if same(spec.apply(node.args[0].tensor.contiguous()).nan_to_num(), node.output.tensor.nan_to_num()):
            return spec
    raise Unrecognised(f"`{node.name}` with options that are not known", node.location)


def _map_steps(node: Node) -> list[specs.MapSpec]:
    """List the specs that an operator's arguments may stand for."""
    name, options, grid = node.name, node.args[1:], tuple(node.output.shape[2:])
    rank = len(grid)
    if "group_norm" in name:
        return [specs.GroupNormSpec(options[-2], options[-1], gain=False, bias=False)]
    if name in _PADDINGS:
        before, after = tuple(options[0][-2::-2]), tuple(options[0][::-2])  # torch lists the last axis first
        return [specs.PadSpec(before, after, _PADDINGS[name])]  # type: ignore[arg-type]
    if name.startswith("upsample"):
        mode = name.removeprefix("upsample_").partition(f"{rank}d")[0]
        corners = None if "nearest" in mode else options[1]
        return [specs.ResampleSpec(_MODES.get(mode, mode), grid, corners, name.endswith("_aa"))]
    how = "max" if "max" in name else "avg"
    if "adaptive" in name:
        return [specs.MapPoolSpec(how, grid)]  # type: ignore[arg-type]
    kernel, stride, padding = (*options, None, None)[:3]
    layout = _by_axis(kernel, rank), _by_axis(stride or kernel, rank), _by_axis(padding or 0, rank)
    candidates: list[specs.MapSpec] = []
    for counts_padding in (True, False):
        for rounds_up in (False, True):
            candidates.append(specs.MapPoolSpec(how, grid, *layout, rounds_up, counts_padding))  # type: ignore[arg-type]
    return candidates


def _at_output(node: Node, value: Value, index: Tensor) -> Tensor:
    """Return the element of an operand that is broadcast to each of the places `index` of the result."""
    return element_numbers(value).expand(node.output.shape).take(index)


def _joined(ledger: Ledger, node: Node, operands: list[Value]) -> HeldMap:
    """Read a sum or a product of two maps. One may have a single token or a single channel, as a gate has."""
    full, other = operands
    if full.shape != node.output.shape:
        full, other = other, full
    if full.shape != node.output.shape:
        raise Unrecognised("two maps that are broadcast against each other", node.location)
    first = next(readings(ledger, full))
    index = _at_output(node, other, first.view.index)
    if (index == index[:1]).all():
        index = index[:1]
    if (index == index[:, :1]).all():
        index = index[:, :1]
    second = in_order(ledger, TensorView((other,), index))
    if ledger[second].tokens > 1 and ledger[second].grid != ledger[first.number].grid:
        raise Unrecognised("two maps on different grids that are combined", node.location)
    spec = specs.JoinSpec("sum" if node.name == "add" else "product")
    number = ledger.add(spec, *sorted((first.number, second)), location=node.location)
    return HeldMap(number, TensorView((node.output,), first.view.index))


def _with_constant(ledger: Ledger, node: Node, operand: Value) -> HeldMap:
    """Read a constant as a gain or a bias if some reading of the map gives every token the same, or else as a table."""
    constant = next(arg for arg in node.args if arg is not operand)
    if operand.shape != node.output.shape:
        raise Unrecognised("a map that is broadcast against a constant", node.location)
    as_table = None
    for held in readings(ledger, operand):
        index = _at_output(node, constant, held.view.index) if isinstance(constant, Value) else None
        if index is None or (index == index[:1]).all():
            vector = _per_channel(node, constant, index, held.view.shape[1], ledger.reading.trace.named)
            return HeldMap(
                _gain_or_bias(ledger, node, held.number, vector), TensorView((node.output,), held.view.index)
            )
        if as_table is None:
            as_table = held, expand(constant, index)
    if as_table is None or node.name != "add":
        raise Unrecognised("a map that is scaled place by place", node.location)
    held, positions = as_table
    number = ledger.add(specs.TableSpec(), held.number, location=node.location, positions=positions)
    return HeldMap(number, TensorView((node.output,), held.view.index))


def _gain_or_bias(ledger: Ledger, node: Node, number: int, vector: Source) -> int:
    """Give a vector to the step that made the map `number` if that lacks one, or else enter it as a step of its own."""
    is_sum = node.name in ("add", "sub")
    what, tensors = ("bias", {"bias": vector}) if is_sum else ("gain", {"weight": vector})
    if _lacks(ledger.maps[number].step, what):
        return ledger.amended(number, what, **tensors)
    return ledger.add(specs.AffineSpec(gain=not is_sum, bias=is_sum), number, location=node.location, **tensors)


def _per_channel(node: Node, constant: Any, index: Tensor | None, width: int, named: Mapping[str, Value]) -> Source:
    """Return the vector that a node adds or multiplies by: that of `sub` is negated, and that of `div` inverted."""
    if index is None or (scalar(constant) is not None and constant.numel() == 1):
        vector = Source.constant(torch.full((width,), scalar(constant) or 0.0, dtype=torch.float64))
    else:
        vector = expand(constant, index[0])
    if node.name == "sub":
        return vector * -1
    if node.name == "div":
        return vector.through(torch.reciprocal, named)
    return vector


def _whole_pooling(ledger: Ledger, node: Node) -> HeldMap:
    """Read a mean or a maximum over all the patches of a map, channel by channel."""
    operand = node.args[0]
    axes = [axis % operand.ndim for axis in node.args[1] or ()]
    index = element_numbers(operand).movedim(axes, list(range(len(axes)))).reshape(-1, node.output.numel())
    pooled = TensorView((operand,), index)  # each column is what goes into one element of the result
    _, _, channels = ledger.decode(pooled)
    if not (channels.diff(dim=0) == 0).all():
        raise Unrecognised(f"a step on a map (`{node.name}`) that is no known norm or pooling", node.location)
    held = as_rows(ledger, pooled)
    stream = ledger[held.number]
    is_merged = isinstance(ledger.maps[held.number].step, specs.MergeSpec)
    if stream.prefix or is_merged or held.view.shape[1] != index.shape[1]:
        raise Unrecognised("a pooling of something other than the patches of one map", node.location)
    spec = specs.MapPoolSpec("avg" if node.name == "mean" else "max", (1,) * len(stream.grid))
    number = ledger.add(spec, held.number, location=node.location)
    return HeldMap(number, TensorView((node.output,), held.view.index[:1].argsort().argsort()))
