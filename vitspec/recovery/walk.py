"""Walk the specification through the trace of one image."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vitspec.recovery.attention import Layout
from vitspec.recovery.blocks import BlockWalk
from vitspec.recovery.embedding import Embedding, check_positions, read_embedding
from vitspec.recovery.outputs import Binding, judge_main, main_output, read_outputs
from vitspec.recovery.patches import pixels_read, read_patches
from vitspec.recovery.reading import Gap, Outside, Reading, Unrecognised, Violation
from vitspec.recovery.sources import WeightMap
from vitspec.recovery.views import TensorView
from vitspec.reference import architecture as specs
from vitspec.results import Finding, Location
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Trace, Value, no_product

READOUT_STAGE = 10_000.0  # after any block


@dataclass(frozen=True, eq=False)
class Recovery:
    architecture: specs.Architecture | None  # as measured, deviations included; None if there is any gap
    findings: tuple[Finding, ...]
    gaps: tuple[Gap, ...]
    weights: WeightMap = field(default_factory=dict)
    outputs: Mapping[str, Binding] = field(default_factory=dict)
    sites: Mapping[str, Location] = field(default_factory=dict)  # by part of the reference
    stages: Mapping[str, TensorView] = field(default_factory=dict)
    softmaxes: Mapping[str, tuple[TensorView, TensorView, float]] = field(default_factory=dict)
    remove_positions: Mapping[Value, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    pixels: Tensor | None = None  # [patch tokens, K]: the pixels that each reads

    @property
    def is_outside(self) -> bool:
        return any(gap.outside for gap in self.gaps)


def recover(trace: Trace, embedding_only: bool = False) -> Recovery:
    """`trace` is of a single image, with biases split off, on weights that are all distinct."""
    main = main_output(trace)
    if main is None:
        return _without_the_image(trace)
    reading = Reading(trace, trace.outputs[main])
    architecture, pixels = None, None
    outputs: dict[str, Binding] = {}
    try:
        with torch.no_grad(), reading.attempt():
            _check_is_vit(reading)
            pixels = pixels_read(reading)
            architecture, outputs = _walk(reading, main, embedding_only)
    except Outside as outside:
        return Recovery(None, (), (Gap(outside.reason, outside.location, outside=True),))
    findings = tuple(sorted(reading.findings, key=lambda finding: finding.stage or 0))
    found = reading.sources, outputs, reading.sites, reading.stages, reading.softmaxes, reading.remove_positions
    return Recovery(None if reading.gaps else architecture, findings, tuple(reading.gaps), *found, pixels)


def _first_attention(trace: Trace) -> Node | None:
    """Whether or not it reaches an output."""
    multiplying = (node for node in trace.nodes if node.kind is Kind.PRODUCT and node.output.varying)
    return next((node for node in multiplying if not products.is_linear(node)), None)


def _without_the_image(trace: Trace) -> Recovery:
    last = [node.location for node in trace.nodes if node.output.varying][-1:]
    if not last or not trace.outputs:
        return Recovery(None, (), (Gap("no attention was found: no output depends on the image", None, outside=True),))
    seen, hint = "No output depends on the image, which is last used here.", "Is a result overwritten or not assigned?"
    return Recovery(
        None, (Finding("permutation.reach", seen, hint, last[0], 0),), (Gap(seen, last[0], "permutation.reach"),)
    )


def _check_is_vit(reading: Reading) -> None:
    attends = [level for level, nodes in reading.levels.items() if not all(map(products.is_linear, nodes))]
    if not attends and (unused := _first_attention(reading.trace)):
        seen = "Attention is computed, but its result never reaches the output."
        raise Violation("training.parameters", seen, "Is a result overwritten or not assigned?", unused.location)
    if not attends:
        raise Outside("no attention was found: no product has two sides that depend on the image", None)
    if min(attends) < 3:
        raise Outside("attention before the patches are projected", reading.levels[min(attends)][0].location)
    if min(attends) > 3:
        before = min(attends) - 2
        reason = f"{before} linear or convolutional layers before the first block, as in a convolutional stem"
        raise Outside(reason, reading.levels[1][0].location)
    for node in reading.scope.nodes:
        if node.kind is Kind.RANDOM:
            raise Outside("random choices in eval mode, as in token masking", node.location)


def _walk(reading: Reading, main: str, embedding_only: bool) -> tuple[specs.Architecture | None, dict[str, Binding]]:
    channels, height, width = reading.trace.image.tensor.shape[1:]
    patches = read_patches(reading)
    reading.stages["patches"], reading.stage = patches.tokens, 1
    embedding = read_embedding(reading, patches.tokens)
    reading.stages["tokens"] = embedding.tokens
    if embedding_only:
        return None, {}
    layout = Layout(embedding.prefix, (height // patches.size[0], width // patches.size[1]))
    blocks = BlockWalk(reading, embedding.tokens, layout)
    try:
        blocks.run()
    finally:
        _check_positions(reading, embedding, layout)
    if not blocks.blocks:
        raise _not_attention(reading)
    reading.stage = READOUT_STAGE
    readouts, outputs = read_outputs(reading, main, blocks.stream, embedding.prefix)
    judge_main(reading, readouts[0], len(outputs), blocks)
    whole = tuple(block for block in blocks.blocks if block)
    if len(whole) < len(blocks.blocks):
        return None, outputs
    sizes = (height, width), patches.size, channels, patches.tokens.shape[1]
    tokens = embedding.prefix, embedding.positions, blocks.input_norm
    return specs.Architecture(*sizes, patches.spec, *tokens, whole, tuple(one.steps for one in readouts)), outputs


def _not_attention(reading: Reading) -> Unrecognised:
    scores = reading.levels[3][0]
    for node in reading.scope.downstream(scores.outputs, no_product):
        if "softmax" in node.name:
            later = reading.scope.downstream(node.outputs, lambda step: step.kind is not Kind.OTHER)
            if (
                step := next((step for step in later if step.kind in (Kind.OTHER, Kind.PRODUCT)), None)
            ) and step.name == "sum":
                seen = "The attention weights are summed over the keys by themselves, so they never weigh the values."
                hint = "In an einsum, the weights' keys and the values' tokens must have the same letter."
                reading.stage = 2
                return Violation("permutation.reach", seen, hint, step.location)
    return Outside("attention that is not made of three projections and two products", scores.location)


def _check_positions(reading: Reading, embedding: Embedding, layout: Layout) -> None:
    # Attention that could not be read may hold the positions.
    if not any(name.endswith(".maps") for name in reading.stages) and embedding.positions == "none":
        return
    rotations = [
        source.read(reading.weights) for role, source in reading.sources.items() if ".after_query.rotary." in role
    ]
    reading.stage, later = 1, reading.stage
    check_positions(reading, embedding, layout.grid[1], rotations[:4], "relative_bias" in reading.sites)
    reading.stage = later
