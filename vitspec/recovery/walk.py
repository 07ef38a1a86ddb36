"""Walk the specification through the trace of one image."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vitspec.recovery.attention import Layout
from vitspec.recovery.blocks import BlockWalk
from vitspec.recovery.embedding import Embedding, check_positions, read_embedding
from vitspec.recovery.norms import is_identity
from vitspec.recovery.notebook import Fault, Gap, Lost, Notebook, Outside
from vitspec.recovery.patches import pixels_read, read_patches
from vitspec.recovery.readout import Readout, bind, read_readout
from vitspec.recovery.sheets import Segment, Sheet, noise, same
from vitspec.recovery.sources import WeightMap
from vitspec.reference import architecture as specs
from vitspec.results import Finding, Location
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Trace, Value, between, no_product

READOUT_STAGE = 10_000.0  # after any block
HEAD_MEAN = ".mean"  # after the name of a stage of attention maps: their mean over the heads


@dataclass(frozen=True, eq=False)
class Binding:
    """One of the model's outputs, as elements of a stage of the reference."""

    stage: str
    index: Tensor  # shaped like the output for one image

    @property
    def is_readout(self) -> bool:
        return self.stage.startswith("outputs.")


@dataclass(frozen=True, eq=False)
class Recovery:
    architecture: specs.Architecture | None  # as measured, deviations included; None if there is any gap
    findings: tuple[Finding, ...]
    gaps: tuple[Gap, ...]
    weights: WeightMap = field(default_factory=dict)
    outputs: Mapping[str, Binding] = field(default_factory=dict)
    sites: Mapping[str, Location] = field(default_factory=dict)  # by part of the reference
    stages: Mapping[str, Sheet] = field(default_factory=dict)
    softmaxes: Mapping[str, tuple[Sheet, Sheet, float]] = field(default_factory=dict)
    unposition: Mapping[Value, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    pixels: Tensor | None = None  # [patch tokens, K]: the pixels that each reads

    @property
    def is_outside(self) -> bool:
        return any(gap.outside for gap in self.gaps)


def with_head_means(stages: Mapping[str, Tensor], bindings: Mapping[str, Binding]) -> dict[str, Tensor]:
    """The reference's stages, and those derived from them that an output is bound to."""
    wanted = (binding.stage for binding in bindings.values() if binding.stage.endswith(HEAD_MEAN))
    return {**stages, **{name: stages[name.removesuffix(HEAD_MEAN)].mean(dim=1) for name in wanted}}


def main_output(trace: Trace) -> str | None:
    """The deepest, and of those the smallest: logits rather than the features that they come from."""
    outputs = {
        name: value for name, value in trace.outputs.items() if value.varying and value.tensor.is_floating_point()
    }
    return min(outputs, key=lambda name: (-outputs[name].level, outputs[name].tensor.numel()), default=None)


def recover(trace: Trace, embedding_only: bool = False) -> Recovery:
    """`trace` is of a single image, with biases split off, on weights that are all distinct."""
    main = main_output(trace)
    if main is None:
        return _without_the_image(trace)
    book = Notebook(trace, trace.outputs[main])
    architecture, pixels = None, None
    outputs: dict[str, Binding] = {}
    try:
        with torch.no_grad(), book.attempt():
            _check_is_vit(book)
            pixels = pixels_read(book)
            architecture, outputs = _walk(book, main, embedding_only)
    except Outside as outside:
        return Recovery(None, (), (Gap(outside.reason, outside.location, outside=True),))
    findings = tuple(sorted(book.findings, key=lambda finding: finding.stage or 0))
    found = book.sources, outputs, book.sites, book.stages, book.softmaxes, book.unposition
    return Recovery(None if book.gaps else architecture, findings, tuple(book.gaps), *found, pixels)


def _first_attention(trace: Trace) -> Node | None:
    """Whether or not it reaches an output."""
    multiplying = (node for node in trace.nodes if node.kind is Kind.PRODUCT and node.output.varying)
    return next((node for node in multiplying if not products.is_linear(node)), None)


def _without_the_image(trace: Trace) -> Recovery:
    last = [node.location for node in trace.nodes if node.output.varying][-1:]
    if not last or not trace.outputs:
        return Recovery(None, (), (Gap("no attention was found: no output depends on the image", None, outside=True),))
    seen, mend = "No output depends on the image, which is last used here.", "Is a result overwritten or not assigned?"
    return Recovery(
        None, (Finding("permutation.reach", seen, mend, last[0], 0),), (Gap(seen, last[0], "permutation.reach"),)
    )


def _check_is_vit(book: Notebook) -> None:
    attends = [level for level, nodes in book.levels.items() if not all(map(products.is_linear, nodes))]
    if not attends and (unused := _first_attention(book.trace)):
        seen = "Attention is computed, but its result never reaches the output."
        raise Fault("training.parameters", seen, "Is a result overwritten or not assigned?", unused.location)
    if not attends:
        raise Outside("no attention was found: no product has two sides that depend on the image", None)
    if min(attends) < 3:
        raise Outside("attention before the patches are projected", book.levels[min(attends)][0].location)
    if min(attends) > 3:
        before = min(attends) - 2
        reason = f"{before} linear or convolutional layers before the first block, as in a convolutional stem"
        raise Outside(reason, book.levels[1][0].location)
    for node in book.scope.nodes:
        if node.kind is Kind.RANDOM:
            raise Outside("random choices in eval mode, as in token masking", node.location)


def _walk(book: Notebook, main: str, embedding_only: bool) -> tuple[specs.Architecture | None, dict[str, Binding]]:
    channels, height, width = book.trace.image.tensor.shape[1:]
    patches = read_patches(book)
    book.stages["patches"], book.stage = patches.tokens, 1
    embedding = read_embedding(book, patches.tokens)
    book.stages["tokens"] = embedding.tokens
    if embedding_only:
        return None, {}
    layout = Layout(embedding.prefix, (height // patches.size[0], width // patches.size[1]))
    blocks = BlockWalk(book, embedding.tokens, layout)
    try:
        blocks.run()
    finally:
        _check_positions(book, embedding, layout)
    if not blocks.blocks:
        raise _not_attention(book)
    book.stage = READOUT_STAGE
    readouts, outputs = _read_outputs(book, main, blocks.stream, embedding.prefix)
    _judge_main(book, readouts[0], len(outputs), blocks)
    whole = tuple(block for block in blocks.blocks if block)
    if len(whole) < len(blocks.blocks):
        return None, outputs
    sizes = (height, width), patches.size, channels, patches.tokens.shape[1]
    tokens = embedding.prefix, embedding.positions, blocks.input_norm
    return specs.Architecture(*sizes, patches.spec, *tokens, whole, tuple(one.steps for one in readouts)), outputs


def _not_attention(book: Notebook) -> Lost:
    scores = book.levels[3][0]
    for node in book.scope.downstream(scores.outputs, no_product):
        if "softmax" in node.name:
            later = book.scope.downstream(node.outputs, lambda step: step.kind is not Kind.OTHER)
            if (
                step := next((step for step in later if step.kind in (Kind.OTHER, Kind.PRODUCT)), None)
            ) and step.name == "sum":
                seen = "The attention weights are summed over the keys by themselves, so they never weigh the values."
                mend = "In an einsum, the weights' keys and the values' tokens must have the same letter."
                book.stage = 2
                return Fault("permutation.reach", seen, mend, step.location)
    return Outside("attention that is not made of three projections and two products", scores.location)


def _check_positions(book: Notebook, embedding: Embedding, layout: Layout) -> None:
    # Attention that could not be read may hold the positions.
    if not any(name.endswith(".maps") for name in book.stages) and embedding.positions == "none":
        return
    turns = [source.read(book.weights) for role, source in book.sources.items() if ".after_query.rotary." in role]
    book.stage, later = 1, book.stage
    check_positions(book, embedding, layout.grid[1], turns[:4], "relative_bias" in book.sites)
    book.stage = later


def _read_outputs(book: Notebook, main: str, stream: Sheet, prefix: int) -> tuple[list[Readout], dict[str, Binding]]:
    readouts: list[Readout] = []
    outputs: dict[str, Binding] = {}
    for name, value in sorted(book.trace.outputs.items(), key=lambda item: item[0] != main):
        if not value.varying or not value.tensor.is_floating_point():
            continue
        if name != main and (binding := _as_stage(book, value)):
            outputs[name] = binding
        elif value in stream.values or between(stream.values, [value]):
            readouts.append(read_readout(book, f"readouts.{len(readouts)}", stream, prefix, value))
            outputs[name] = Binding(f"outputs.{len(readouts) - 1}", readouts[-1].index)
        else:
            raise Lost(
                f"an output, `{name}`, that is neither a known stage nor read from the last block", value.location
            )
    return readouts, outputs


def _as_stage(book: Notebook, output: Value) -> Binding | None:
    """Hidden states and attention maps."""
    for name, sheet in reversed(book.stages.items()):
        if sheet.index.numel() != output.tensor.numel() or sheet.values[0].level != output.level:
            continue
        # The stage may be recorded a few copies after the tensor that is returned.
        if between([output], sheet.values) and all(node.kind is Kind.MOVE for node in between([output], sheet.values)):
            own = Sheet.whole(output)
            label = sheet.read([own.labels(between([output], sheet.values)).get(v, v.tensor * 0) for v in sheet.values])
            return Binding(name, label.flatten().argsort().view(output.tensor.shape))
        there = sheet.at(output)
        if there.is_complete and is_identity(Segment(sheet, there)):
            return Binding(name, bind(sheet, output))
    return _as_mean_of_heads(book, output)


def _as_mean_of_heads(book: Notebook, output: Value) -> Binding | None:
    """Attention maps as nn.MultiheadAttention returns them by default."""
    for part, (scores, weights, _) in book.softmaxes.items():
        if f"{part}.maps" in book.stages and scores.values[0].level == output.level:
            probe = noise(scores.shape)
            expected, order = Segment(scores, weights)(probe).mean(dim=0).flatten().sort()
            actual, places = Segment(scores, Sheet.whole(output))(probe).flatten().sort()
            if same(actual, expected):
                return Binding(f"{part}.maps{HEAD_MEAN}", order[places.argsort()].view(output.tensor.shape))
    return None


def _judge_main(book: Notebook, readout: Readout, outputs: int, blocks: BlockWalk) -> None:
    steps, part = readout.steps, "readouts.0"
    if steps and isinstance(steps[0], specs.AverageSpec):
        steps, part = steps[0].heads[0], "readouts.0.0.heads.0"
    dense = [number for number, step in enumerate(steps) if isinstance(step, specs.DenseSpec)]
    end = book.sites.get(f"{part}.{len(steps) - 1}") or blocks.stream.location
    last = blocks.blocks[-1]
    post_norm = last is not None and last.mlp_residual.placement == "post"
    if not post_norm and not any(isinstance(step, specs.NormSpec) for step in steps[: dense[0] if dense else None]):
        location = book.sites.get(f"{part}.{dense[0]}") if dense else end
        seen = "No norm stands between the last block and the head."
        book.find("structure.final-norm", seen, "Nothing else bounds a pre-norm stream. Add a LayerNorm.", location)
    tail = steps[dense[-1] + 1 :] if dense else steps
    for step in tail:
        if isinstance(step, specs.NormSpec) and dense:
            raise Lost("a norm after the last linear layer", end)
        if not isinstance(step, specs.ActivationSpec) or (
            step.name == "log_softmax" and step is tail[-1] and len(tail) == 1
        ):
            continue
        # A linear layer and tanh at the model's width is BERT's pooler, which gives features.
        if step.name == "tanh" and dense and (outputs > 1 or readout.index.numel() == blocks.stream.shape[1]):
            continue
        what = "probabilities" if step.name == "softmax" else f"logits that have gone through {step.name}"
        mend = "Return the logits: cross-entropy applies its own softmax."
        book.find(
            "structure.readout",
            f"The model returns {what}.",
            mend,
            book.sites.get(f"{part}.{steps.index(step, dense[-1] if dense else 0)}"),
        )
