"""Test tracing on the torch that is installed, before any verdict rests on it.

Tracing uses private API, and a release may change that without raising an error. So a model whose every step is known
is traced, and each thing that recovery relies on is looked for in the trace.
"""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor, nn

from vitspec.errors import one_line, untraceable
from vitspec.numerics import noise, same
from vitspec.torch_private import aten
from vitspec.tracing.graph import MEAN_DROPOUT, Kind
from vitspec.tracing.promotion import Float64
from vitspec.tracing.replay import replay
from vitspec.tracing.weights import ModelContents

_ROUNDING = 1e-12  # of a few operators in float64; one cast to float32 shows at 1e-8
_WIDTH, _TOKENS = 4, 3
_PRODUCTS = 5  # the convolution, two linear layers, and the two products of attention


class _Known(nn.Module):
    """A model with one of each step that the recorder has to see through. It calls operators, which no user patches."""

    def __init__(self) -> None:
        super().__init__()
        shapes = {"cut": (_WIDTH, 1, 1, 1), "gain": (_WIDTH,), "bias": (_WIDTH,), "matrix": (_WIDTH, _WIDTH)}
        self.own = nn.ParameterDict({name: torch.zeros(shape, device="cpu") for name, shape in shapes.items()})

    def forward(self, images: Tensor, plainly: bool = False) -> Tensor:
        own = self.own
        tokens = aten.conv2d(images, own["cut"], own["bias"]).flatten(2).mT
        heads = aten.linear(aten.layer_norm(tokens, (_WIDTH,), own["gain"], own["bias"]), own["matrix"])[:, None]
        mixed = aten.scaled_dot_product_attention(heads, heads, heads)[:, 0].clone()
        mixed[:, 0].mul_(2)  # a write through a view
        if not plainly:
            mixed = aten.dropout(mixed.float(), 0.5, True).double()  # both are to be left out
        return aten.linear(mixed, own["matrix"], own["bias"])


@cache
def check_tracing() -> None:
    """Raise a VitspecError if traces on this torch cannot be trusted."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.enable_grad():
            problem = next(_problems(), None)
    except Exception as error:
        problem = f"tracing a known model raised {one_line(error)}"
    if problem is not None:
        raise untraceable(torch.__version__, problem)


def _problems() -> Iterator[str]:
    """Trace the known model, and yield each thing that is wrong with its trace."""
    contents = ModelContents(_Known())
    seen, fresh = noise((2, 1, 1, 1, _TOKENS))
    with contents.swapped_in(contents.draw(0)):
        trace = contents.trace(seen.requires_grad_(), mean_dropout=True, split=True, most_gb=1.0)
        expected = contents.model(fresh, plainly=True).detach()
        with Float64().running():
            promoted = contents.model(fresh).detach()
    output, names = trace.outputs["output"], [node.name for node in trace.nodes]
    products = [node for node in trace.nodes if node.kind is Kind.PRODUCT]
    if not output.varying:
        yield "the operators of a known model were not seen"
    if len(products) != _PRODUCTS or not any("softmax" in name for name in names):
        yield "fused attention was not written out as two products and a softmax"
    if MEAN_DROPOUT not in names:
        yield "a dropout mask was not seen"
    if any(node.detached for node in trace.nodes) or trace.detached:
        yield "gradients were taken to be cut where they are not"
    if any(trace.named["own.bias"] in node.inputs for node in products):
        yield "a bias was not told apart from its product"
    if not same(promoted, expected, _ROUNDING):
        yield "a cast to float32 was not left out"
    if not same(replay([output], {trace.image: fresh})[0], expected, _ROUNDING):
        yield "a trace gave other numbers than its model when it was run again"
