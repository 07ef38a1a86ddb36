"""One attention layer, from its projected q, k and v to the merged heads and their projection."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor

from vitspec.recovery import rotary
from vitspec.recovery.heads import Side, ValueProduct, read_scores, read_value_product
from vitspec.recovery.linear import POOLED, Linear, Misaligned, linear_after
from vitspec.recovery.norms import NormFit, fit_norm, is_identity, not_a_norm
from vitspec.recovery.reading import Outside, Reading, Unrecognised, Violation
from vitspec.recovery.softmax import read_softmax, scaling_line
from vitspec.recovery.sources import Source
from vitspec.recovery.views import NEARLY, Segment, TensorView, noise, same, scrambled_at
from vitspec.reference.architecture import AttentionSpec, HeadNormSpec, NormSpec
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node, Scope, no_product

HEADS = "structure.heads"


@dataclass(frozen=True)
class Layout:
    """Where the tokens lie."""

    prefix: int
    grid: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Prepared:
    """What happens to queries or keys between their projection and their product."""

    factor: float
    norm: HeadNormSpec | None
    rotation: rotary.Rotation | None
    segment: Segment


def read_attention(
    reading: Reading, part: str, qkv: Linear, score_nodes: Sequence[Node], mix_nodes: Sequence[Node], layout: Layout
) -> tuple[AttentionSpec, TensorView]:
    """The spec, as yet without what follows the heads, and the merged heads [tokens, heads * size]."""
    scores = read_scores(qkv.gives, score_nodes)
    mix = read_value_product(qkv.gives, scores.view, mix_nodes)
    query, key = scores.sides[::-1] if mix.swapped else scores.sides
    logits = TensorView(scores.view.values, scores.view.index.mT) if mix.swapped else scores.view
    heads, size = query.low.shape
    where = score_nodes[0].location
    rotated = rotary.is_rotated(query) or rotary.is_rotated(key)
    if rotated and size % 2:
        raise Unrecognised("queries or keys whose features are mixed", where)
    in_place = torch.arange(size).expand(heads, size)
    order, *columns = rotary.pair_up(query, key, where) if rotated else (in_place, query.low, key.low)
    check_separate(
        reading, qkv, {"queries": columns[0], "keys": columns[1], "values": mix.columns}, mix_nodes[0].location
    )

    prepared = [
        prepare(reading, f"{part}.after_{name}", qkv.gives[:, at.flatten()], _in_order(side, order), heads, rotated)
        for name, side, at in (("query", query, columns[0]), ("key", key, columns[1]))
    ]
    to_weights = Segment(logits, mix.weights)
    softmax = read_softmax(reading, to_weights)
    scale = prepared[0].factor * prepared[1].factor * softmax.factor
    line = scaling_line(*(one.segment for one in prepared), to_weights) or where
    judge_scale(reading, scale, size, heads, qkv.reads.shape, line)
    check_values(qkv, mix)

    reading.assign(part, where, logit_bias=softmax.bias)
    reading.assign(f"{part}.scale", line)
    reading.stages[f"{part}.maps"] = maps = reading.interned(mix.weights)
    reading.softmaxes[part] = reading.interned(logits), maps, softmax.factor
    if softmax.relative and softmax.bias:
        _undo_bias(reading, logits, softmax.bias.read(reading.weights).nan_to_num(neginf=0) / softmax.factor)
    axes = None
    if prepared[0].rotation and prepared[1].rotation:
        rotations = [one.rotation for one in prepared if one.rotation]
        axes = rotary.judge_turns(reading, rotations[0], rotations[1], layout.prefix, layout.grid)
        for name, one, rotation in zip(("query", "key"), prepared, rotations, strict=True):
            cos, sin = Source.constant(rotation.phase.real), Source.constant(rotation.phase.imag)
            reading.assign(f"{part}.after_{name}.rotary", rotation.location, cos=cos, sin=sin)
            rotary.undo(reading, one.segment.end, rotation)
        for site in ("rotary", f"{part}.rotary"):
            reading.assign(site, rotations[0].location)
    biases = [
        qkv.assign(reading, f"{part}.{name}", at.flatten())
        for name, at in zip(("query", "key", "value"), (*columns, mix.columns), strict=True)
    ]
    spec = AttentionSpec(heads, size, mix.columns.shape[1], scale, biases[0], biases[1], biases[2])
    spec = replace(spec, query_norm=prepared[0].norm, key_norm=prepared[1].norm, rotary=axes)
    return replace(spec, relative_bias=softmax.relative, masked=softmax.masked), mix.gives


def read_projection(
    reading: Reading, part: str, spec: AttentionSpec, merged: TensorView, nodes: Sequence[Node], scope: Scope
) -> tuple[AttentionSpec, Linear]:
    try:
        projection = linear_after(merged, nodes, scope)
    except Misaligned as misaligned:
        raise merge_fault(merged, misaligned) from misaligned
    inner: NormSpec | None = None
    segment = Segment(merged, projection.reads)
    if not is_identity(segment):
        if fit := fit_norm(reading, segment):
            inner = fit.assign(reading, f"{part}.inner_norm")
        elif (factor := plain_factor(segment)) is not None:
            seen = f"The output of attention is scaled by {factor:.4g}."
            raise Violation("scaling.attention", seen, "The scale belongs on the logits.", segment.location)
        else:
            raise not_a_norm(segment, "between attention and its projection")
    return replace(spec, inner_norm=inner, projection_bias=projection.assign(reading, f"{part}.proj")), projection


def merge_fault(merged: TensorView, misaligned: Misaligned) -> Unrecognised:
    if misaligned.how == POOLED:
        seen, hint = "The heads are summed or averaged.", "Put them side by side: [B, T, heads * d]."
        reducing = (
            node for node in Segment(merged, TensorView.whole(misaligned.operand)).path if node.kind is Kind.OTHER
        )
        return Violation(HEADS, seen, hint, next((node.location for node in reducing), misaligned.location))
    seen = f"Heads are merged across tokens: the next layer reads {misaligned.how}."
    hint = "Move the heads back behind the tokens before merging: x.transpose(1, 2).reshape(B, T, D)."
    return Violation(HEADS, seen, hint, scrambled_at(merged, misaligned.operand) or misaligned.location)


def check_separate(reading: Reading, qkv: Linear, columns: dict[str, Tensor], location: Location | None) -> None:
    """Each head of q, k and v must have rows of the weights to itself."""
    pieces = qkv.weight.pieces
    origins = {piece.origin: n for n, piece in reversed(list(enumerate(pieces)))}
    identity = torch.zeros(qkv.weight.shape[0], dtype=torch.long)
    for piece in pieces:
        first_entries = piece.parts[0][:, 0]
        identity = torch.where(first_entries >= 0, first_entries * len(pieces) + origins[piece.origin], identity)
    rows = {name: identity[at.flatten()] for name, at in columns.items()}
    for (first, a), (second, b) in combinations(rows.items(), 2):
        if torch.isin(a, b).any():
            seen = f"The {second} are made with the same weights as the {first}."
            shared = torch.isin(columns[first], columns[second]).any()
            reading.find(
                HEADS,
                seen,
                "q, k and v each need a projection of their own.",
                location if shared else qkv.nodes[-1].location,
            )
    repeated = [name for name, own in rows.items() if len(own.unique()) < len(own)]
    if "queries" in repeated:
        reading.find(HEADS, "Several heads have the same weights.", "Give each head its own projection.", qkv.location)
    elif repeated:
        raise Outside(f"heads that share their {' and '.join(repeated)}", qkv.location)


def check_values(projection: Linear, mix: ValueProduct) -> None:
    segment = Segment(
        projection.gives[:, mix.columns.flatten()], TensorView(mix.values.values, mix.values.index.flatten(1))
    )
    if is_identity(segment):
        return
    if (factor := plain_factor(segment)) is not None:
        seen = f"The values are scaled by {factor:.4g}."
        raise Violation(
            "scaling.attention", seen, "The scale belongs on the logits, or on the queries.", segment.location
        )
    raise Unrecognised("values that are changed between their projection and the weighted sum", segment.location)


def prepare(reading: Reading, part: str, start: TensorView, operand: TensorView, heads: int, rotated: bool) -> Prepared:
    whole = segment = Segment(start, operand)
    norm, factor, rotation = None, 1.0, None
    if not whole.is_pointwise:
        # With a rotation, the norm ends at one of the cuts before it.
        scope = Scope(operand.values, min(value.order for value in start.values))
        ends = [start.at(cut) for cut in scope.cuts(start.values, no_product)][::-1] if rotated else [operand]
        tries = (
            (fit_norm(reading, Segment(start, end), groups, scaled=True), groups)
            for end in ends
            for groups in (heads, 1)
        )
        fit, groups = next(((fit, groups) for fit, groups in tries if fit), (None, 0))
        if fit is None:
            raise _bad_head_norm(whole, heads)
        norm, factor = _head_norm(reading, part, fit, heads, groups), fit.factor
        segment = Segment(fit.gives, operand)
    if any(value.learned and not value.varying for node in segment.path for value in node.inputs) and (
        rotated or not norm
    ):
        raise Outside("a learned factor or angle on the queries or keys", segment.location)
    if rotated:
        rotation = rotary.measure_rotation(segment)
        factor *= rotation.factor
    elif not norm:
        if (measured := plain_factor(segment)) is None:
            raise Outside("queries or keys that are changed in an unknown way before their product", segment.location)
        factor = measured
    return Prepared(factor, norm, rotation, whole)


def plain_factor(segment: Segment) -> float | None:
    if not segment.arithmetic:
        return 1.0
    x = noise(segment.start.shape)
    y = segment(x)
    factor = float(y[0, 0] / x[0, 0])
    return factor if same(y, x * factor) else None


def judge_scale(
    reading: Reading, scale: float, size: int, heads: int, stream: Sequence[int], location: Location | None
) -> None:
    tokens, width = stream
    if abs(scale * math.sqrt(size) - 1) <= NEARLY:
        return
    slips = {
        "1: there is no scale": 1.0,
        f"1/sqrt({width}), the model's width": width**-0.5,
        f"sqrt({size}): the scale is inverted": size**0.5,
        f"1/{size}: the scale is applied twice, or lacks its square root": 1 / size,
        f"1/sqrt({width}/{heads}), which is not the size of these heads": (width / heads) ** -0.5,
        f"1/sqrt({heads}), the number of heads": heads**-0.5,
        f"1/sqrt({heads * size}), the size of all heads together": (heads * size) ** -0.5,
        f"1/sqrt({tokens}), the number of tokens": tokens**-0.5,
        f"1/{width}, the model's width": 1 / width,
        f"sqrt({width}), the model's width, inverted": width**0.5,
    }
    slip = next((f" = {text}" for text, value in slips.items() if abs(scale / value - 1) <= NEARLY), "")
    expected = f"Expected {size**-0.5:.4g} = 1/sqrt({size}), the size of one head. Use head_size ** -0.5, once."
    seen = f"Attention logits are scaled by {scale:.4g}{slip}.".replace("by 1 = 1:", "by 1:")
    reading.find("scaling.attention", seen, expected, location)


def _in_order(side: Side, order: Tensor) -> TensorView:
    index = side.operand.index
    return TensorView(side.operand.values, index.gather(2, order.expand_as(index)).flatten(1))


def _head_norm(reading: Reading, part: str, fit: NormFit, heads: int, groups: int) -> HeadNormSpec:
    if groups != heads:
        return HeadNormSpec(fit.assign(reading, f"{part}.heads.norm"), "all heads")
    gain, bias = (one and one.map(lambda vector: vector.view(heads, -1)) for one in (fit.gain, fit.bias))
    tables = [one.read(reading.weights) for one in (gain, bias) if one]
    if all((table == table[:1]).all() for table in tables):
        shared = replace(fit, gain=gain and gain.map(lambda x: x[0]), bias=bias and bias.map(lambda x: x[0]))
        return HeadNormSpec(shared.assign(reading, f"{part}.heads.norm"), "head")
    return HeadNormSpec(replace(fit, gain=gain, bias=bias).assign(reading, f"{part}.heads.norm"), "head, own gains")


def _bad_head_norm(segment: Segment, heads: int) -> Unrecognised:
    x = noise(segment.start.shape)
    size = x.shape[1] // heads
    nudged = x.clone()
    nudged[:, 0] += 1
    changed = (segment(nudged) - segment(x)).abs().amax(0) > NEARLY
    if heads > 1 and changed[size:].any() and not changed.all():
        seen = "The norm on queries or keys takes its statistics across heads."
        return Violation("structure.norm", seen, "Normalise the features of one head.", segment.location)
    problem = not_a_norm(segment, "on queries or keys")
    return problem if isinstance(problem, Violation) else Outside(problem.reason, problem.location)


def _undo_bias(reading: Reading, logits: TensorView, table: Tensor) -> None:
    for value, part in logits.fill(table, blank=True).items():
        reading.remove_positions[value] = part.neg().add
