"""The way of the stream round a branch that gives other tokens or another width than it takes."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from vitspec.recovery.fitting.linear import linear_after
from vitspec.recovery.fitting.norms import is_identity
from vitspec.recovery.fitting.patch_pools import fit_patch_pool, pools_among
from vitspec.recovery.part import StreamView
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.views import Segment, TensorView
from vitspec.reference.parts import ShortcutSpec, Stream
from vitspec.tracing.graph import Kind, Node, ancestors, between


def read_widening(
    reading: Reading, role: str, stream: TensorView, normed: TensorView, layers: Sequence[Node]
) -> tuple[ShortcutSpec, TensorView]:
    """Read the linear layer with which a shortcut begins, if there is one. `normed` is what the branch reads."""
    if not layers:
        return ShortcutSpec(), stream
    layer = linear_after(stream, layers, reading.spine.scope)
    reads_norm = not is_identity(Segment(stream, layer.reads))
    if reads_norm and not layer.reads.read().equal(normed.read()):
        raise Unrecognised("a skip connection with a norm of its own", layer.location)
    has_bias = layer.assign(reading, f"{role}.shortcut.layer")
    return ShortcutSpec(None, layer.gives.shape[1], has_bias, reads_norm), layer.gives


def read_shortcut(
    reading: Reading, role: str, start: StreamView, normed: TensorView, branch: TensorView, join: Node, gives: Stream
) -> tuple[ShortcutSpec, TensorView]:
    """Read a linear layer and then a pooling, either of which may be missing, from the stream to the sum `join`."""
    inside = set(ancestors(branch.values, since=start.view.values[0].order))
    path = [node for node in between(start.view.values, join.outputs) if node not in inside]
    pools = pools_among(path)
    layers = [node for node in path if node.kind is Kind.PRODUCT and node not in pools]
    spec, view = read_widening(reading, role, start.view, normed, layers)
    stream = replace(start.stream, width=view.shape[1])
    if pools:
        pool = fit_patch_pool(reading, start.at(view), pools[0])
        view, stream = pool.gives, pool.stream
        spec = replace(
            spec, pooling=pool.assign(reading, f"{role}.shortcut.pooling", torch.arange(view.shape[1])[None])
        )
    if len(pools) > 1 or stream != gives or view.shape != branch.shape:
        raise Unrecognised("a skip connection that is not a linear layer and then a pooling", join.location)
    return spec, view
