"""From the image to the patch tokens."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery.fitting.copies import read_copies
from vitspec.recovery.fitting.linear import Misaligned, linear_after, operand_values
from vitspec.recovery.fitting.norms import fit_norm, is_identity, leading_norm, not_a_norm
from vitspec.recovery.measurements import Tiles
from vitspec.recovery.part import PATCHES, Part
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.sources import Source
from vitspec.recovery.spine import Spine
from vitspec.recovery.views import Segment, TensorView, labels_of
from vitspec.reference.parts import NormSpec, PatchEmbedSpec, PatchSpec
from vitspec.results import Location, size_in_words
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Value, between, no_product, takes_weights

KIND = PATCHES


class Resampled(Unrecognised):
    """The first layer reads something other than the image's own pixels."""


def recognise(region: Region, reading: Reading) -> Part | None:
    spine, image = region.spine, reading.trace.image
    if region.start is not image:
        return None
    nodes, read = region.products(1), pixels_read(spine)
    layers = region.next_fork.level if region.next_fork else spine.bilinear[0] - 2
    if layers < 1:
        raise Unrecognised("attention before the patches are projected", nodes[0].location)
    if layers > 1 and (len(read) > max(map(_rows_read, spine.products(layers + 1))) or _is_stem(spine, layers)):
        reason = f"{layers} linear or convolutional layers before the first block, as in a convolutional stem"
        raise Unrecognised(reason, nodes[0].location)
    copies = read_copies(region.last_known.view, read, nodes)
    if copies:
        size, pixels = copies.size, copies.view
    else:
        try:
            size, tiles = _tiles(reading, region.last_known.view, read, nodes)
        except Faulty as faulty:
            raise faulty if layers == 1 else faulty.as_unknown() from None
        pixels = TensorView((image,), tiles)
    try:
        projection = linear_after(pixels, nodes, spine.scope)
    except Misaligned as misaligned:
        raise Faulty(faults.WrongPatches(misaligned.location, faults.Patching.UNSHARED)) from misaligned
    has_bias = projection.assign(reading, "patch_embed.proj")
    before, affine = _before(reading, Segment(pixels, projection.reads))
    tokens, after = projection.gives, None
    norm = leading_norm(reading, tokens, _own_size(reading, tokens))
    if norm:
        tokens, after = norm.gives, norm.assign(reading, "patch_embed.after")
    for role in ("patch_embed", "patch_size", "width", "channels"):
        reading.assign(role, projection.location)
    spec = PatchEmbedSpec(
        size, tokens.shape[1], PatchSpec(has_bias, affine, before, after, copies.shifts if copies else ())
    )
    reading.stages["patches"] = tokens
    reading.measure(
        Tiles(projection.location, size, spec.output(region.last_known.stream).grid, region.last_known.stream.grid)
    )
    return region.part(reading, "patch_embed", KIND, spec, tokens, projection.location)


def _is_stem(spine: Spine, layers: int) -> bool:
    """Tell whether a later layer before the first block is a convolution too."""
    return any(node.name == "convolution" for level in range(2, layers + 1) for node in spine.products(level))


def _rows_read(node: Node) -> int:
    operand = products.activation(node)
    return products.rows_shape(node, products.operands(node).index(operand))[:2].numel()


def pixels_read(spine: Spine) -> Tensor:
    """Return the pixel in each place of each row that the first product reads, or -1 for padding."""
    image, nodes = spine.trace.image, spine.products(1)
    labels = TensorView.whole(image).labels(between([image], operand_values(nodes)))
    found = []
    for node in nodes:
        if not products.is_linear(node) or not products.is_plain(node):
            raise Unrecognised("a first layer that is no linear projection of pixels", node.location)
        operand = products.activation(node)
        side = products.operands(node).index(operand)
        found.append(products.rows(node, side, labels_of(operand, labels)).flatten(0, 1) - 1)
    if len({rows.shape[1] for rows in found}) > 1:
        raise Unrecognised("patches of several sizes", nodes[0].location)
    return torch.cat(found)


def _own_size(reading: Reading, tokens: TensorView) -> list[Value]:
    cuts = []
    for value in reading.spine.scope.cuts(tokens.values, no_product):
        if value.numel() > tokens.index.numel():
            break
        cuts.append(value)
    return cuts


def _tiles(reading: Reading, pixels: TensorView, read: Tensor, nodes: Sequence[Node]) -> tuple[tuple[int, ...], Tensor]:
    """Return the patch size, and each tile's pixels in the reference's order. `pixels` is [channels, *sides]."""
    image, (channels, *sides) = reading.trace.image, pixels.shape
    path, count = between([image], operand_values(nodes)), math.prod(sides)
    location = _cutting_line(path, nodes)
    if read.min() < 0:
        unread = image.numel() - len(read[read >= 0].unique())
        if unread and all(node.kind is Kind.MOVE for node in path) and nodes[0].name != "convolution":
            raise Faulty(faults.UnreadPixels(location, unread // channels, count, tile=None))
        raise Resampled("an image that is resampled or padded before it is cut into patches", location)
    read = pixels.index.flatten().argsort()[read]
    channel, *along = torch.unravel_index(read, pixels.shape)
    spans = torch.stack([place.amax(1) - place.amin(1) for place in along], dim=1) + 1
    size = tuple(spans[0].tolist())
    distinct = (read.sort(dim=1).values.diff(dim=1) > 0).all()
    if not (distinct and (spans == spans[0]).all() and channels * math.prod(size) == read.shape[1]):
        raise Faulty(faults.ScatteredPatch(location, read.shape[1], size, len(channel[0].unique()), channels))
    counts = torch.bincount(read.flatten(), minlength=image.numel())
    whole_tiles = (slice(side - side % length) for side, length in zip(sides, size, strict=True))
    covered = counts.view(pixels.shape)[(slice(None), *whole_tiles)]
    is_sliding = counts.max() > 1 and nodes[0].name == "convolution"  # whose last step may leave an edge
    if covered.min() == 0 and not is_sliding:
        raise Faulty(faults.UnreadPixels(location, int((covered[0] == 0).sum()), count, size))
    if counts.max() > 1:
        raise Unrecognised("patches that overlap", location)
    if covered.shape != pixels.shape:
        reason = f"a {size_in_words(sides)} image that does not divide into its {size_in_words(size)} patches"
        raise Unrecognised(reason, location)
    tiles = pixels.index
    for axis, length in enumerate(size, 1):
        tiles = tiles.unfold(axis, length, length)
    return size, tiles.movedim(0, len(size)).flatten(len(size)).flatten(0, -2)


def as_pixels(spine: Spine) -> TensorView:
    """Return the image as [channels, *sides]. In a clip, the channels may come after the frames."""
    image = spine.trace.image
    index = TensorView.whole(image).index[0]
    nodes = spine.products(1)
    if index.ndim == 4 and nodes and products.is_linear(nodes[0]):
        operand = products.activation(nodes[0])
        labels = labels_of(operand, TensorView.whole(image).labels(between([image], [operand])))
        if nodes[0].name == "convolution":
            first = labels[0].flatten(1).amax(1)  # a pixel of each of the convolution's channels
        else:
            first = products.rows(nodes[0], products.operands(nodes[0]).index(operand), labels)[0, 0]
        met = [len(place.unique()) for place in torch.unravel_index(first[first > 0] - 1, index.shape)]
        if met[1] == index.shape[1] and (met[0] < index.shape[0] or index.shape[1] < index.shape[0]):
            index = index.transpose(0, 1)
    return TensorView((image,), index)


def _cutting_line(path: Sequence[Node], nodes: Sequence[Node]) -> Location | None:
    for node in path:
        # vitspec's own operators have no stack, and so no line.
        if node.kind is Kind.MOVE and node.stack and node.output.shape != node.inputs[0].shape:
            return node.location
    return nodes[0].location


def _before(reading: Reading, segment: Segment) -> tuple[NormSpec | None, bool]:
    if is_identity(segment):
        return None, False
    norm = fit_norm(reading, segment)
    if norm:
        return norm.assign(reading, "patch_embed.before"), False
    x = noise(segment.start.shape)
    shift = segment(x * 0)[0]
    gain = segment(torch.ones_like(x))[0] - shift
    if takes_weights(segment.path) or not same(segment(x), x * gain + shift):
        raise not_a_norm(reading, segment, faults.NormPlace.BEFORE_PATCH_PROJECTION)
    reading.assign("patch_embed.before", segment.location, weight=Source.constant(gain), bias=Source.constant(shift))
    return None, True
