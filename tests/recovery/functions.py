"""Trace a function of a few lines, as recovery is given a model."""

from vitspec.numerics import noise
from vitspec.recovery.views import Segment, TensorView
from vitspec.tracing.recorder import record

TOKENS, WIDTH = 3, 4
X = noise((TOKENS, WIDTH))


def drawn(seed=1, **shapes):
    """Draw a distinct tensor for each name."""
    return {name: noise(shape, seed + number) for number, (name, shape) in enumerate(shapes.items())}


def traced(function, x=X, **shapes):
    """Trace `function(x, **weights)`, with a learned weight of each of these shapes."""
    weights = drawn(**shapes)
    options = {"mean_dropout": True, "split": True, "most_gb": 1.0, "nodes": []}
    return record(lambda x: function(x, **weights), x, weights, weights, {}, **options)


def output_of(trace):
    return trace.outputs["output"]


def segment_of(trace):
    """Return the whole of a trace as a function of [tokens, width]."""
    start = TensorView.whole(trace.image)
    return Segment(start, start.at(output_of(trace)))
