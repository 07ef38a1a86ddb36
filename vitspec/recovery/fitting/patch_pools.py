"""One operator that pools each feature of the patches by itself, while the prefix goes round."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.recovery.fitting.linear import with_bias
from vitspec.recovery.maps.operators import convolution_spec, step_on_map
from vitspec.recovery.maps.places import as_map
from vitspec.recovery.maps.reader import read_maps
from vitspec.recovery.part import StreamView
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView, joined, labels_of
from vitspec.reference.parts import ConvSpec, MapPoolSpec, PatchPoolSpec, Stream
from vitspec.results import Location
from vitspec.tracing.graph import Node, between


@dataclass(frozen=True, eq=False)
class PatchPoolFit:
    """A pooling of some columns of a view."""

    pooling: MapPoolSpec | ConvSpec
    stream: Stream  # that it gives
    columns: Tensor  # of the view that it takes, in their order there
    gives: TensorView  # [tokens, columns], with the prefix
    tensors: dict[str, Source]  # of a convolution, each with a row for each of those columns
    location: Location | None
    first: int = 0  # the number by which `assign` is told of its first column

    def of_columns(self, chosen: Tensor) -> "PatchPoolFit":
        tensors = {name: source[chosen] for name, source in self.tensors.items()}
        return replace(self, columns=self.columns[chosen], gives=self.gives[:, chosen], tensors=tensors)

    def assign(self, reading: Reading, part: str, columns: Tensor) -> PatchPoolSpec:
        """Give the reference the kernels of the columns [heads, size]. Heads that all have the same ones share them."""
        columns, pooling, runs = columns - self.first, self.pooling, 1
        if isinstance(pooling, ConvSpec):
            by_head = [source.read(reading.weights)[columns] for source in self.tensors.values()]
            if all((tensor == tensor[:1]).all() for tensor in by_head):
                columns, runs = columns[:1], len(columns)
            pooling = replace(pooling, outputs=columns.numel(), groups=columns.numel())
        tensors = {name: source[columns.flatten()] for name, source in self.tensors.items()}
        reading.assign(f"{part}.pooling", self.location, **tensors)
        reading.assign(part, self.location)
        return PatchPoolSpec(pooling, runs)


def pools_among(nodes: Sequence[Node]) -> list[Node]:
    """List the poolings, and the convolutions with one kernel for each channel."""
    return [node for node in nodes if "_pool" in node.name or _is_depthwise(node)]


def _is_depthwise(node: Node) -> bool:
    if node.name != "convolution":
        return False
    images, weight = node.args[:2]
    return not (weight.varying or node.args[6]) and weight.shape[:2] == (images.shape[1], 1)


def fit_patch_pool(reading: Reading, start: StreamView, node: Node) -> PatchPoolFit:
    """Read a pooling of some columns of `start`. The model may take its heads as a batch of maps."""
    operand, view, stream = node.args[0], start.view, replace(start.stream, width=start.view.shape[1])
    unknown = Unrecognised("a pooling of something other than the patches on their grid", node.location)
    if tuple(operand.shape[2:]) != stream.grid or Segment(view, TensorView.whole(operand)).arithmetic:
        raise unknown
    labels = labels_of(operand, view.labels(between(view.values, [operand]))).flatten(0, 1).flatten(1) - 1
    tokens, columns = labels // stream.width, labels % stream.width
    if labels.min() < 0 or len(labels.unique()) < labels.numel():
        raise unknown
    if (tokens != torch.arange(stream.prefix, stream.tokens)).any() or (columns != columns[:, :1]).any():
        ledger = read_maps(reading, replace(start, stream=stream), [operand])
        as_map(ledger, TensorView((operand,), element_numbers(operand).flatten(0, 1)))  # it names the slip
        raise unknown

    columns, channels = columns[:, 0].sort()
    gives = TensorView((node.output,), element_numbers(node.output).flatten(0, 1).flatten(1)[channels].T)
    tensors: dict[str, Source] = {}
    if node.name == "convolution":
        weight = node.args[1]
        tensors["weight"] = expand(weight, element_numbers(weight)[channels % weight.shape[0]])
        gives, bias = with_bias(gives, reading.spine.scope)
        if not reading.is_nothing(bias):
            tensors["bias"] = bias
        pooling: ConvSpec | MapPoolSpec = replace(convolution_spec(node), bias="bias" in tensors)
    else:
        found = step_on_map(node)
        assert isinstance(found, MapPoolSpec)
        pooling = found
    if stream.prefix:
        gives = joined([view[: stream.prefix, columns], gives], axis=0)
    return PatchPoolFit(pooling, PatchPoolSpec(pooling).output(stream), columns, gives, tensors, node.location)
