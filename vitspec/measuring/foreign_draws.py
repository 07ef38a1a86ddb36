"""What draws by NumPy or Python do in training. A trace takes such numbers for constants, so steps are counted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix

import torch
from torch import Tensor

from vitspec import locations
from vitspec.measuring.case import ModelCase
from vitspec.measuring.idle_draws import STEPS, many_images
from vitspec.measuring.train_mode import training
from vitspec.recovery.provenance import linear_terms
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node, Scope, Stack, Trace, Value, varying_input
from vitspec.tracing.masks import APPLYING, writes_other_numbers


@dataclass(frozen=True)
class CountedMask:
    mean: float
    standard_error: float  # of a mask that has this scale and a mean of 1. It is 0 for one that is not scaled up
    location: Location | None
    is_shared: bool  # it is one number for the whole batch
    is_reused: bool  # it is the same in every step


@dataclass(frozen=True)
class ForeignDraws:
    skipped_at: tuple[Location | None, ...] = ()  # the line that calls a layer for the whole batch, or not at all
    masks: tuple[CountedMask, ...] = ()


@dataclass
class _Tally:
    """What one multiplication has done in each step."""

    location: Location | None
    is_shared: bool
    masks_in_eval: bool  # then it is random only if it changes from step to step
    kept: list[float] = field(default_factory=list)  # the share of the elements
    patterns: set[int] = field(default_factory=set)  # a hash of each step's mask
    scale: float = 0.0  # on those that are kept
    draws: int = 1  # independent numbers in one step


def foreign_draws(model: ModelCase) -> ForeignDraws:
    """Trace many training steps, and count which layers run in each and what each multiplication lets through."""
    train = model.study(training)
    if not train.draws_elsewhere:
        return ForeignDraws()
    run = model.in_training(many_images(model), "in train mode", train.eval_modules - train.random_modules)
    in_eval = {(node.stack, node.module, node.name): node for node in model.trace.nodes if node.output.varying}
    layers: list[list[Node]] = []
    work: list[Counter[str]] = []  # for each step, the elements of each module's products
    tallies: dict[tuple[Stack, str, int], _Tally] = {}
    with model.session(run) as session:
        for _ in range(STEPS):
            trace = session.trace()
            products = [node for node in trace.nodes if node.kind is Kind.PRODUCT]
            work.append(Counter())
            for node in products:
                work[-1][node.module] += node.output.numel()
            layers.append([replace(node, args=(), inputs=[], outputs=[]) for node in products])  # their lines alone
            if trace.after_draws or tallies:  # a generator that is seeded in each call seems to stand still
                _count_masks(trace, in_eval, tallies)
            trace.discard()
    return ForeignDraws(_skipped_at(layers, work), tuple(_masks(tallies)))


def _skipped_at(layers: Sequence[list[Node]], work: Sequence[Counter[str]]) -> tuple[Location | None, ...]:
    """Find the line that calls a layer in some steps and not in others, for the whole batch at once.

    A layer that runs on some images of a step, and not on all, shows that each image has a draw of its own.
    """
    fullest = max(layers, key=len)
    for module in {node.module for node in fullest}:
        if len({step[module] for step in work}) > 2:
            return ()
    for step in work:
        lost = [node for node in fullest if node.module not in step]
        if lost:
            shared = commonprefix([node.stack for node in lost])
            return (locations.at(*shared[-1]) if shared else lost[0].location,)
    return ()


def _count_masks(
    trace: Trace, in_eval: dict[tuple[Stack, str, str], Node], tallies: dict[tuple[Stack, str, int], _Tally]
) -> None:
    """Add to the tally of each multiplication by constants. Eval mode may run the same line, with a factor of 1."""
    scope, batch = Scope(list(trace.outputs.values())), trace.image.shape[0]
    calls: Counter[tuple[Stack, str]] = Counter()
    for node in scope.nodes:
        if node.name not in APPLYING or not node.output.varying or writes_other_numbers(node):
            continue
        constants = [value for value in node.inputs if not value.varying]
        usual = in_eval.get((node.stack, node.module, node.name))
        if usual and not constants and _numbers(usual) == _numbers(node) != [1]:
            continue  # a plain factor, such as the scale on the logits
        if len(node.inputs) != len(constants) + 1 or any(value.random or value.stored for value in constants):
            continue
        mask = constants[0].tensor.double() if constants else torch.zeros(())
        first, last = _scalings_around(node, scope)
        before, after = first.tensor.flatten(), last.tensor.flatten()
        if len(mask.unique()) > 2 or len(before) != len(after) or not before.any():
            continue
        calls[node.stack, node.module] += 1
        is_shared = mask.numel() == 1 and node.output.shape[:1] == (batch,)
        key = node.stack, node.module, calls[node.stack, node.module]
        tally = tallies.setdefault(key, _Tally(node.location, is_shared, usual is not None and _masks_some(usual)))
        tally.kept.append(int(after.count_nonzero()) / int(before.count_nonzero()))
        tally.patterns.add(hash(mask.numpy().tobytes()))
        tally.draws = max(tally.draws, _independent_numbers(mask))
        if after.any():
            tally.scale = float(after.abs().sum() / before[after != 0].abs().sum())


def _numbers(node: Node) -> list[float]:
    return [argument for argument in node.args if isinstance(argument, int | float)]


def _masks_some(node: Node) -> bool:
    """Tell whether the operator gives zeros, as a mask on padding does."""
    return not node.output.tensor.all()


def _independent_numbers(mask: Tensor) -> int:
    """Count the numbers that were drawn for a mask. One for each sample may have been repeated along the other axes."""
    count = 1
    for axis, side in enumerate(mask.shape):
        if (mask != mask.narrow(axis, 0, 1)).any():
            count *= side
    return count


def _scalings_around(node: Node, scope: Scope) -> tuple[Value, Value]:
    """Return the values before and after the run of plain factors that `node` lies in."""
    before = varying_input(node)
    while before.node and len(linear_terms(before.node)) == 1:
        before = varying_input(before.node)
    after = node.output
    while True:
        users = scope.users.get(after, [])
        if len(users) != 1 or len(linear_terms(users[0])) != 1:
            return before, after
        after = users[0].output


def _masks(tallies: dict[tuple[Stack, str, int], _Tally]) -> Iterator[CountedMask]:
    """Yield each mask by itself, and then all those of one line together, since a large model has few images."""
    by_line: dict[Stack, list[_Tally]] = {}
    for (stack, *_), tally in tallies.items():
        if tally.scale and not (tally.masks_in_eval and len(tally.patterns) == 1):
            by_line.setdefault(stack, []).append(tally)
    for alike in by_line.values():
        groups = [[tally] for tally in alike] + [alike]
        for group in groups:
            if any(min(tally.kept) < 1 for tally in group):
                yield _pooled(group)


def _pooled(group: Sequence[_Tally]) -> CountedMask:
    """Estimate the mean of some masks from all their steps.

    A mask that keeps an element at the scale s, and has a mean of 1, has the variance s - 1.
    """
    count = sum(tally.draws * len(tally.kept) for tally in group)
    total = sum(tally.draws * sum(tally.kept) * tally.scale for tally in group)
    variance = sum(tally.draws * len(tally.kept) * max(tally.scale - 1, 0) for tally in group)
    is_reused = all(len(tally.patterns) == 1 < tally.draws and len(tally.kept) == STEPS for tally in group)
    return CountedMask(total / count, variance**0.5 / count, group[0].location, group[0].is_shared, is_reused)
