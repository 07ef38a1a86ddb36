"""One trace in train mode: where its random masks lie, and whether it equals eval mode with each at its mean."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from vitspec import locations
from vitspec.measuring.batch import batch, main_lines
from vitspec.measuring.case import ModelCase
from vitspec.measuring.idle_draws import steering_draws
from vitspec.measuring.proofs import MaskedTrace, Proof, proof_of
from vitspec.numerics import noise, same
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.spine import Spine, skipping
from vitspec.results import Location
from vitspec.tolerances import TOLERANCE
from vitspec.tracing.graph import (
    Kind,
    Node,
    Scope,
    Stack,
    Trace,
    Value,
    between,
    common_caller,
    no_product,
    reads,
    varying_input,
)
from vitspec.tracing.masks import Mask, random_draws
from vitspec.tracing.replay import replay


@dataclass(frozen=True)
class SharedMask:
    """A mask that is drawn once for the whole batch."""

    location: Location | None
    is_of_token_pairs: bool  # one matrix of queries and keys, for every image and head


@dataclass(frozen=True)
class Training:
    """What train mode does, and how it differs from eval mode."""

    masks: int
    shared: tuple[SharedMask, ...]
    on_stream: tuple[Location | None, ...]
    on_logits: tuple[Location | None, ...]
    eval_modules: frozenset[str]  # which stayed in eval mode
    random_modules: frozenset[str]  # those of them whose randomness is no mask
    touched: frozenset[str]  # the model's tensors that some operator takes
    proof: Proof  # against eval mode
    variants: tuple[str, ...]  # those that show only in training
    draws_elsewhere: bool  # from Python's generator or NumPy's, or for Python's control flow
    detour: Location | None = None  # where train mode gets to the same result by other lines, as through checkpoints


def training(model: ModelCase) -> Training:
    """Trace a batch in train mode, find its masks, and prove its route."""
    images, unread = model.images(model.batch), _kept_in_eval(model)
    trace, eval_modules, draws_elsewhere, variants = _with_masks_alone(model, images, unread)
    masked, in_eval = MaskedTrace.of(trace), model.study(batch)
    masks, proof = masked.masks, proof_of(masked, in_eval.returned, model.main, model)
    if proof.has_other_outputs:
        variants.append("other outputs in train mode")
    if proof.mask_at is None and _is_in_an_opaque_part(model, proof):
        raise Unverified("A part that is not recognised computes something else in train mode.", proof.departs_at)
    spine = Spine(trace, trace.outputs[proof.compared[0]]) if masks else None
    train = Training(
        masks=len(masks),
        shared=_shared_by_the_batch(model, masks, eval_modules),
        on_stream=tuple(masks_on_stream(masks, spine)) if spine else (),
        on_logits=tuple(masks_on_logits(masks, spine)) if spine else (),
        eval_modules=frozenset(eval_modules),
        random_modules=frozenset(eval_modules - unread),
        touched=_touched(trace),
        proof=proof,
        variants=tuple(variants),
        draws_elsewhere=draws_elsewhere,
        detour=_detour(trace, set(in_eval.main_lines)) if proof.error <= TOLERANCE else None,
    )
    trace.discard()
    return train


def _touched(trace: Trace) -> frozenset[str]:
    names: set[str] = set()
    for node in trace.nodes:
        names.update(value.name for value in node.inputs if value.name)
    return frozenset(names)


def _is_in_an_opaque_part(model: ModelCase, proof: Proof) -> bool:
    """Tell whether a route departs at the line and the module of an operator that was not recognised."""
    for part in model.recovery.opaque:
        if any((node.stack, node.module) == proof.departs_in for node in part.nodes):
            return True
    return False


def _with_masks_alone(model: ModelCase, images: Tensor, unread: set[str]) -> tuple[Trace, set[str], bool, list[str]]:
    """Trace train mode, with more and more modules kept in eval mode until all that is drawn is a mask.

    Patch dropout and the like have no mean to stand in for them. If the module that draws still does so in eval mode,
    its parent is tried. Return the trace, those modules, whether a draw steers Python, and the variants seen.
    """
    eval_modules, draws_elsewhere = set(unread), False
    variants: list[str] = []
    in_eval = {node.stack for node in model.trace.nodes if node.kind is Kind.RANDOM}
    while True:
        trace = model.record(model.in_training(images.clone().requires_grad_(), "in train mode", eval_modules))
        others = random_draws(Scope([value for value in trace.outputs.values() if value.varying]))[1]
        others = [node for node in others if not (model.draws and node.stack in in_eval)]
        # What is drawn whatever the mode, and changes no result, as an id for a log may be, is no concern here.
        steers = [node for node in steering_draws(model, trace) if node.stack not in in_eval and "" not in eval_modules]
        if steers:
            others, draws_elsewhere = others + steers, True
        if not others:
            return trace, eval_modules, draws_elsewhere, variants
        if "" in eval_modules:
            raise Unverified("The model makes random choices whatever its mode.", others[0].location, "training.eval")
        tried = set(eval_modules)
        for node in others:
            module = node.module
            while module in tried and module:
                module = module.rpartition(".")[0]
            eval_modules.add(module if module in model.contents.modules else "")
            variants.append(f"train-only randomness in {node.location.function if node.location else module}")


def _kept_in_eval(model: ModelCase) -> set[str]:
    """Return the modules that stay in eval mode: batch norms, and those with only opaque parts, which may hold one."""
    norms = {node.module for node in model.scope.nodes if "batch_norm" in node.name}
    read: set[str] = set()
    opaque: set[str] = set()
    for part in model.recovery.parts:
        modules = {node.module for node in part.nodes}
        if part.unknown:
            opaque |= modules
        else:
            read |= modules
    return (opaque - read - {""}) | norms


def _detour(trace: Trace, in_eval: Collection[tuple[Stack, bool]]) -> Location | None:
    """Find the first line that only train mode takes on its way to a product, or to a cut in the gradient."""
    usual: set[object] = set()
    for stack, _ in in_eval:
        usual.update(stack)
    for stack, is_cut in main_lines(trace):
        if stack and (stack, is_cut) not in in_eval:
            new = [line for line in stack if line not in usual]
            code, number = new[0] if new else stack[-1]
            return locations.at(code, number)
    return None


def _shared_by_the_batch(model: ModelCase, masks: list[Mask], eval_modules: set[str]) -> tuple[SharedMask, ...]:
    """Find the masks that draw no more numbers for more samples, and so do not differ between them."""
    if not masks:
        return ()
    try:
        other = _draws(model.record(model.in_training(model.images(1), "in train mode", eval_modules)))
    except (Crash, Unverified):  # a batch norm needs several images in train mode
        other = _draws(model.record(model.in_training(model.images(model.batch + 1), "in train mode", eval_modules)))
    together: Counter[object] = Counter()
    for node in {mask.drawn for mask in masks}:
        together[node.stack] += node.output.numel()
    shared = (mask for mask in masks if together[mask.drawn.stack] == other[mask.drawn.stack])
    return tuple(SharedMask(mask.drawn.location, _is_of_token_pairs(mask)) for mask in shared)


def _is_of_token_pairs(mask: Mask) -> bool:
    """Tell whether a mask has one number for each query and key, and lies on weights whose rows have one sum."""
    drawn, dropped = mask.drawn.output.tensor, mask.applied.output.tensor
    if dropped.ndim < 4 or not 1 < drawn.numel() == dropped.shape[-2:].numel():
        return False
    sums = varying_input(mask.applied).tensor.sum(-1)
    return same(sums, sums.mean().expand_as(sums), TOLERANCE)


def _draws(trace: Trace) -> Counter[object]:
    """Count the random numbers that each line draws."""
    counts: Counter[object] = Counter()
    for node in Scope(list(trace.outputs.values())).nodes:
        if node.kind is Kind.RANDOM:
            counts[node.stack] += node.output.numel()
    return counts


def masks_on_logits(masks: Sequence[Mask], spine: Spine) -> Iterator[Location | None]:
    """Yield the lines of the masks that lie between an attention's scores and its softmax."""
    for mask in masks:
        if any(spine.scores_of(mixed) == mask.applied.output.level for mixed in spine.attentions):
            later = spine.scope.downstream(mask.applied.outputs, no_product)
            if any("softmax" in node.name or node.name == "exp" for node in later):
                yield mask.applied.location


def masks_on_stream(masks: Sequence[Mask], spine: Spine) -> Iterator[Location | None]:
    """Yield the lines of the masks between two branches that change what goes past them.

    Being on that path is not enough: `x + mask * (block(x) - x)` lets x through whatever is drawn.
    """
    if not spine.attentions:
        return
    sums = {}  # each residual sum, with the stream that it adds to
    for node in spine.scope.nodes:
        older = skipping(node)
        if older:
            sums[node] = older
    for mask in masks:
        applied = mask.applied
        earlier = [cut for cut in spine.cuts if cut.order < applied.order]
        later = [cut for cut in spine.cuts if cut.order >= applied.order]
        if not earlier or not later:
            continue
        start, end = earlier[-1], later[0]
        follows_block = end.node is not applied or any(reads(start, node.outputs) for node in sums)
        is_skipped = any(node.output is end or reads(older, [end]) for node, older in sums.items())
        # After the last block it is the head's dropout, unless it takes all of a sample.
        is_by_sample = mask.drawn.output.numel() <= len(spine.trace.image.tensor)
        drops_a_sample = is_by_sample and applied.output.level >= spine.attentions[0]
        if follows_block and (is_skipped or drops_a_sample) and _changes_the_skip(mask, start, end):
            beside = start.node if end.node is applied else end.node
            yield common_caller(beside, applied) if beside else applied.location


def _changes_the_skip(mask: Mask, start: Value, end: Value) -> bool:
    """Tell whether the way from `start` to `end` depends on what is drawn, with every branch held still."""
    reached = {start, mask.drawn.output}
    path: list[Node] = []
    for node in between(reached, [end]):
        if node.kind is not Kind.PRODUCT and not reached.isdisjoint(node.inputs):
            path.append(node)
            reached.update(node.outputs)
    nudged = start.tensor + noise(start.shape)
    gains = []
    for draws in mask.draws:
        (moved,) = replay([end], {start: nudged, mask.drawn.output: draws}, path=path)
        (still,) = replay([end], {start: start.tensor, mask.drawn.output: draws}, path=path)
        gains.append(moved - still)
    return not same(gains[0] + 1, gains[1] + 1)  # the 1 gives a scale to gains that are all but zero
