"""A branch of any design: its norm and its sum are read, and whatever stands between them is its *core*.

    x + LayerScale(proj(anything(qkv(norm(x)))))
        \\____________ the core ____/

The core stays opaque. It is kept as a `Program`, and measured for what holds of every design.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery import measurements as measured
from vitspec.recovery.fitting.inner_softmax import measure_inner_softmaxes
from vitspec.recovery.fitting.norms import LARGE, NormFit, fit_norm, leading_norm, not_a_norm
from vitspec.recovery.fitting.token_order import measure_token_order, mixes_tokens
from vitspec.recovery.opaque import OF_ATTENTION
from vitspec.recovery.part import ATTENTION, MLP, Part
from vitspec.recovery.program import Program, Use
from vitspec.recovery.provenance import element_numbers, linear_terms
from vitspec.recovery.reading import Faulty, OtherDesign, Reading, UnknownCore, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.sources import Piece, Source
from vitspec.recovery.spine import Spine, is_bilinear, skips_into
from vitspec.recovery.views import Segment, TensorView
from vitspec.reference.parts import BranchSpec, CoreSpec, Placement, ResidualSpec
from vitspec.reference.parts.core import tensor_role
from vitspec.results import Location
from vitspec.tolerances import NEARLY
from vitspec.tracing import products
from vitspec.tracing.graph import (
    SUMS,
    Kind,
    Node,
    Scope,
    Value,
    between,
    common_caller,
    computing,
    feeding,
    no_product,
    takes_weights,
)


@dataclass(frozen=True, eq=False)
class _Branch:
    """Where a branch lies."""

    whole: Segment  # from the stream before it to the stream after its sum
    skips: Sequence[Use]  # where the sum takes the stream. There are none if the branch replaces it
    norm: NormFit | None  # that all of the core reads
    is_norm_shared: bool = False  # the skip connection begins behind it

    @property
    def nodes(self) -> list[Node]:
        """The operators that compute, from the norm up to the sum."""
        nodes = between(self.norm.gives.values, self.whole.end.values) if self.norm else self.whole.path
        return computing(nodes[:-1] if self.skips else nodes)

    @property
    def layers(self) -> list[Node]:
        return [node for node in self.nodes if node.kind is Kind.PRODUCT]

    @property
    def is_convolutional(self) -> bool:
        """Whether it is built as a convolutional network's branches are, which have their norms elsewhere."""
        if any(
            "batch_norm" in node.name and node.output.level > self.whole.start.values[0].level for node in self.nodes
        ):
            return True
        return any(map(products.is_spatial, self.layers)) and not any(map(is_bilinear, self.layers))


def recognise(region: Region, reading: Reading, unknown: Unrecognised | None = None) -> Part | None:
    """Read the branch that begins here. `unknown` is what has kept it from being read as a known part, if anything."""
    start = region.stream
    if start is None or region.start not in region.spine.cuts or not _is_all_of(start.view, region.start.numel()):
        return None
    branch = _with_skip(reading, start.view) or _without_skip(reading, start.view)
    if branch is None or not branch.nodes:
        return None
    if not region.follows_part and (branch.is_norm_shared or _is_before_the_fork(region)):
        return None  # what comes first may belong to the stretch that was not read
    mixes = mixes_tokens(branch.whole)
    has_mlp_next = _begins_an_mlp(region.spine, branch.whole.end)
    kind = MLP if region.is_due_an_mlp and not has_mlp_next else ATTENTION
    if not _is_meant_as_a_branch(branch, kind, mixes, has_mlp_next) or (kind == ATTENTION and start.stream.tokens < 2):
        return None

    name, words = ("mlp", "MLP") if kind == MLP else ("attn", "attention")
    block = f"blocks.{region.blocks_before - (kind == MLP)}"
    role, location = f"{block}.{name}", _telling_line(branch)
    problem = UnknownCore(f"an {words} of a design that is not known", location)
    if unknown and unknown.location in (node.location for node in branch.whole.path):
        problem.location = unknown.location
        is_of_another_kind = kind == MLP and any(map(is_bilinear, branch.layers))
        if not (isinstance(unknown, Faulty | OtherDesign) or is_of_another_kind):
            problem.reason = unknown.reason
    reading.give_up(problem, *(OF_ATTENTION if kind == ATTENTION else (measured.MeasuredMlp,)))

    program, residual = _read_sum(reading, branch, words)
    residual, end = _read_norm(reading, f"{role}_residual", branch, residual, words, problem)
    reading.assign(f"{role}_residual", _joining_line(branch))
    reading.assign(role, location)
    for number, tensor in enumerate(program.tensors):
        whole = Piece(str(tensor.name), (element_numbers(tensor),))
        reading.sources[tensor_role(role, number)] = Source(tuple(tensor.shape), (whole,)).compressed()

    if not measure_token_order(reading, branch.whole, start, location):
        reading.unread |= dict.fromkeys((measured.Order, measured.Placed), problem)
    measure_inner_softmaxes(reading, branch.whole, start.stream)

    shapes = tuple(tuple(tensor.shape) for tensor in program.tensors)
    core = CoreSpec(program, shapes, program.flops, mixes)
    reading.stages[f"{block}.output" if kind == MLP else f"{block}.attended"] = end
    part = region.part(reading, role, kind, None, end, problem.location)
    return replace(part, spec=BranchSpec("mlp" if kind == MLP else "attn", core, residual), role=block)


def is_a_token_mixer(part: Part) -> bool:
    """Tell whether a part is a core that mixes tokens, and no branch of a convolutional network.

    One that has a class token to serve is meant to, whether or not it does.
    """
    has_prefix = part.start is not None and part.start.has_prefix and part.start.stream.prefix > 0
    if not (part.core and (part.core.mixes_tokens or has_prefix)):
        return False
    return part.reading.has(measured.BranchNorm) or not any(map(products.is_spatial, part.nodes))


def _is_before_the_fork(region: Region) -> bool:
    return region.fork is not None and region.start.order < region.fork.order


def _is_all_of(view: TensorView, count: int) -> bool:
    return len(view.values) == 1 and view.index.numel() == count


def _with_skip(reading: Reading, stream: TensorView) -> _Branch | None:
    """Find a branch that a skip connection goes round, from here or from behind a norm."""
    connection = reading.spine.connection_from(stream.values[0])
    if connection is None:
        return None
    fork, end = connection
    before = Segment(stream, stream.at(fork))
    if not (before.end.is_complete and _is_all_of(before.end, fork.numel())) or fork.level > stream.values[0].level:
        return None
    total = stream.at(end)
    if not (total.is_complete and _is_all_of(total, end.numel())):
        if end.shape != fork.shape:
            return None
        total = TensorView((end,), before.end.index)  # the core's own moves have mixed up the labels
    skips = skips_into(fork, end)
    norm = _first_norm(reading, before.end, end, skips)
    if not before.arithmetic:
        return _Branch(Segment(stream, total), skips, norm)
    shared = None if norm else fit_norm(reading, before)
    return _Branch(Segment(stream, total), skips, shared, is_norm_shared=True) if shared else None


def _without_skip(reading: Reading, stream: TensorView) -> _Branch | None:
    """Find a norm that the whole stream goes through, and the layers after it that give a stream again."""
    spine, start = reading.spine, stream.values[0]
    connection = spine.connection_from(start)
    last = connection[0].order if connection else spine.main.order
    cuts = [cut for cut in spine.cuts if start.order < cut.order <= last]
    norm = _leading_norm(reading, stream, [cut for cut in cuts if cut.level == start.level])
    if norm is None:
        return None
    end = None
    for cut in cuts:
        if cut.order > norm.gives.values[0].order and cut.shape == start.shape:
            end = TensorView((cut,), stream.index)
            if leading_norm(
                reading, end, [later for later in cuts if later.order > cut.order and later.level == cut.level]
            ):
                break
    return _Branch(Segment(stream, end), (), norm) if end else None


def _first_norm(reading: Reading, stream: TensorView, end: Value, skips: Sequence[Use]) -> NormFit | None:
    """Fit the norm that all goes through from the stream to the sum `end`, but for the skip connection."""
    inside = Scope([end], since=stream.values[0].order, without=skips)
    return _leading_norm(reading, stream, [cut for cut in inside.cuts(stream.values, no_product) if cut is not end])


def _leading_norm(reading: Reading, stream: TensorView, cuts: Sequence[Value]) -> NormFit | None:
    """Leave any copies of the norm's result, such as one for each head, to the core."""
    return leading_norm(reading, stream, [cut for cut in cuts if cut.numel() == stream.index.numel()])


def _begins_an_mlp(spine: Spine, stream: TensorView) -> bool:
    """Tell whether the next branch leaves the stream right here, and has layers that take each token by itself."""
    start = stream.values[0]
    connection = spine.connection_from(start)
    if connection is None or connection[0].level > start.level or connection[1].level < start.level + 2:
        return False
    return connection[1].numel() == start.numel() and not mixes_tokens(Segment(stream, stream.at(connection[1])))


def _is_meant_as_a_branch(branch: _Branch, kind: str, mixes: bool, has_mlp_next: bool) -> bool:
    """Tell a block's own branch from a step between blocks, such as a convolution for positions or an adapter.

    One that has both a norm and a skip connection is a branch anywhere. Any other must stand where a block needs one.
    """
    if branch.norm and branch.skips and not branch.is_norm_shared:
        return True
    if branch.skips and not (branch.is_convolutional or branch.is_norm_shared) and _ignores_size(branch):
        return True  # it has a norm of its own kind
    depth = len({node.output.level for node in branch.layers})
    if kind == MLP:
        return depth >= 2
    attends = depth >= 3 and any(map(is_bilinear, branch.layers))
    is_a_whole_block = depth >= 3 and bool(branch.skips)
    is_in_place = has_mlp_next or branch.is_norm_shared or is_a_whole_block
    return mixes and (attends or (is_in_place and not branch.is_convolutional))


def _read_sum(reading: Reading, branch: _Branch, words: str) -> tuple[Program, ResidualSpec]:
    """Cut the core out, and measure what the sum adds to it. A sum that no spec can express stays inside the core."""
    stream, location = branch.whole.start, _joining_line(branch)
    reads = branch.norm.gives if branch.norm else stream
    program = Program.cut_out(reads, branch.whole.end, branch.skips)
    x = noise(stream.shape)
    normed = Segment(stream, reads)(x)
    total = branch.whole(x)
    skip = total - program(normed, [reading.weights[name] for name in program.names])
    skipped = normed if branch.is_norm_shared else x
    weight = round(float((skip * skipped).sum() / (skipped * skipped).sum()), 12)
    how = _wrong_sum(reading, branch, skip, skipped, weight)
    second = None if how else _second_skip(branch)
    if second:
        how, location = faults.Sum.NORMED_AS_WELL, second.location
    if how:
        reading.measure(faults.WrongSum(location, how))
        return Program.cut_out(stream, branch.whole.end), ResidualSpec(None, skip_weight=0.0)
    norm_line = common_caller(branch.skips[0][1], branch.whole.arithmetic[0]) if branch.is_norm_shared else None
    reading.measure(measured.BranchSum(location, words, weight, _last_factor(branch), norm_line, branch.is_norm_shared))
    return program, ResidualSpec(None, "shared" if branch.is_norm_shared else "pre", skip_weight=weight)


def _wrong_sum(reading: Reading, branch: _Branch, skip: Tensor, skipped: Tensor, weight: float) -> faults.Sum | None:
    """Say how the sum treats the stream, unless it only weighs it. `skip` is what it adds to the core's result."""
    stream = branch.whole.start
    for node in branch.nodes:
        inner = skips_into(stream.values[0], node.output) if node.name in SUMS else []
        if set(inner) - set(branch.skips) and _first_norm(reading, stream, node.output, inner):
            return faults.Sum.OLDER_IN_PLACE_OF_STREAM  # there are two branches, and the second skips the first too
    if not branch.skips or same(skip, skipped * weight, NEARLY):
        return None
    if same(skip, skipped * (skip[0] / skipped[0]), NEARLY):
        return faults.Sum.STREAM_SCALED
    return faults.Sum.STREAM_CHANGED


def _second_skip(branch: _Branch) -> Node | None:
    """Find a sum that adds the normed stream, as it is, to the core's last linear layer."""
    if branch.norm is None or branch.is_norm_shared or not branch.skips:
        return None
    normed, end = branch.norm.gives.values[0], branch.whole.end.values[0]
    for term, node in skips_into(normed, end):
        is_plain = not computing(between([normed], [term])) and {weight for _, weight in linear_terms(node)} == {1}
        layers = [layer for other in node.inputs if other is not term for layer in feeding(other)]
        if (
            is_plain
            and len(layers) == 1
            and products.is_linear(layers[0])
            and layers[0].output.level > normed.level + 1
        ):
            return node
    return None


def _last_factor(branch: _Branch) -> float:
    """Return the plain factor between the core's last linear layer and the sum. It is 1 if no layer ends the core."""
    value, factor = branch.whole.end.values[0], 1.0
    while value.node and value.node.kind in (Kind.MOVE, Kind.POINTWISE):
        node = value.node
        operands = [operand for operand in node.inputs if operand.varying and (operand, node) not in branch.skips]
        weights = [weight for term, weight in linear_terms(node) if operands[:1] == [term]]
        if len(operands) != 1 or not (weights or node.kind is Kind.MOVE or node.name == "mul"):
            break
        value, factor = operands[0], factor * (weights[0] if weights else 1.0)
    is_a_layer = value.node is not None and value.node.kind is Kind.PRODUCT and products.is_linear(value.node)
    return factor if is_a_layer else 1.0


def _read_norm(
    reading: Reading, role: str, branch: _Branch, residual: ResidualSpec, words: str, problem: Unrecognised
) -> tuple[ResidualSpec, TensorView]:
    """Measure where the branch has its norm. Return its wiring with that norm, and the stream after both."""
    end = branch.whole.end
    placement: Placement = "pre"
    fit = branch.norm
    if fit is None:
        if not _reads_the_raw_stream(reading, branch):
            if not reading.faults:
                reading.unread |= dict.fromkeys((measured.BranchNorm, measured.MeasuredNorm), problem)
            return residual, end
        placement, fit = "post", leading_norm(reading, end, reading.spine.scope.cuts(end.values, no_product))
    reading.measure(
        measured.BranchNorm(fit.location if fit else _joining_line(branch), words, placement if fit else None)
    )
    if fit is None or reading.has(faults.WrongSum):
        return residual, end
    residual = replace(residual, norm=fit.assign(reading, f"{role}.norm"))
    return (replace(residual, placement=placement), fit.gives) if placement == "post" else (residual, end)


def _reads_the_raw_stream(reading: Reading, branch: _Branch) -> bool:
    """Tell whether nothing like a norm begins a core that no known one does. A plainly wrong one is measured."""
    stream = branch.whole.start
    if branch.is_convolutional:
        return False
    moved = set(stream.values)
    first = []
    for node in branch.whole.path:
        uses = [value for value in node.inputs if value in moved and (value, node) not in branch.skips]
        if uses and node.kind is Kind.MOVE:
            moved.update(node.outputs)
        elif uses:
            first.append(node)
    raw = [node for node in first if node.kind is Kind.PRODUCT]
    if len(raw) == len(first):
        return True

    level = stream.values[0].level + 1
    layers = [node for node in branch.layers if node.output.level == level and products.is_linear(node)]
    steps = [Segment(stream, stream.at(products.activation(node))) for node in layers if node not in raw]
    steps = [step for step in steps if step.end.is_complete]
    attended = [value for node in filter(is_bilinear, branch.layers) for value in products.operands(node)]
    attends = any(layer in raw for value in attended for layer in feeding(value))
    if attends and any(fit_norm(reading, step) for step in steps):  # an adapter may read the raw stream
        reading.measure(faults.PartlyNormalised(raw[0].location))
    elif steps and not raw and not fit_norm(reading, steps[0]):
        wrong = not_a_norm(reading, steps[0], faults.NormPlace.BEFORE_ATTENTION)
        if isinstance(wrong, Faulty):
            reading.measure(wrong.fault)
    if layers or takes_weights(first):
        return False
    return not _ignores_size(branch)  # no layer shows where a norm would end


def _ignores_size(branch: _Branch) -> bool:
    """Tell whether a branch adds the same to a large stream and to twice that stream, as behind any norm."""
    x = noise(branch.whole.start.shape) * LARGE
    return same(branch.whole(2 * x) - 2 * x, branch.whole(x) - x, NEARLY)


def _telling_line(branch: _Branch) -> Location | None:
    """Find a line of the core: where two activations meet, or else its first layer, or else its first step."""
    return [*filter(is_bilinear, branch.layers), *branch.layers, *branch.nodes][0].location


def _joining_line(branch: _Branch) -> Location | None:
    """Find the line of the sum. A missing one is shown where the branch is called."""
    first, last = branch.whole.arithmetic[0], branch.whole.path[-1]
    return last.location if branch.skips else common_caller(first, last)
