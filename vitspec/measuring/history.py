"""What a model carries from one call to the next, and what a state dict fails to carry to a fresh model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase
from vitspec.measuring.parameters import first_uses
from vitspec.measuring.precision import products
from vitspec.measuring.shared_caches import emptied, shared_caches
from vitspec.naming import some
from vitspec.numerics import Outputs, distance
from vitspec.outcome import Crash, NotApplicable, Unsupported, Unverified
from vitspec.recovery.measurements import Tiles
from vitspec.results import Location
from vitspec.running.guard import seed_generators
from vitspec.running.runner import Run, Session
from vitspec.tolerances import TOLERANCE
from vitspec.tracing.differences import departures
from vitspec.tracing.drawn_weights import copied
from vitspec.tracing.draws import OneGenerator
from vitspec.tracing.graph import Kind, Node, Scope, Trace, Value
from vitspec.tracing.masks import Mask, random_draws

Later = TypeVar("Later")

OTHER_WEIGHTS = 104729  # added to the seed
_LATER_STEPS = 2  # a cache may be filled, or a generator seeded, only at the end of the first
_NEVER = 1e-12  # a chance so small that two equal masks are no accident
_GRIDS = ((2, 3), (3, 2))  # as many patches, which a cache that is keyed by their number takes for the same

OTHER_SEED = 15485863  # added to the seed


@dataclass(frozen=True)
class History:
    """Some earlier call, and then the call that is compared with the same one on a fresh model."""

    words: str
    earlier: Run
    later: Run
    loads_weights: bool = False


@dataclass(frozen=True)
class StateLeak:
    """How a call differs, after an earlier one, from the same call on a fresh model."""

    error: float
    overwritten: bool  # the later call has changed what the earlier one returned
    lost: tuple[str, ...]  # the tensors that get a gradient on a fresh model, and none now
    location: Location | None
    kept: tuple[str, ...]  # the attributes that the earlier call has set or changed


def reused_masks(model: ModelCase) -> tuple[int, list[Location | None]]:
    """Return how many masks torch draws in a training step, and the lines at which a later step applies the same."""
    count = 0
    reused: list[Location | None] = []
    with model.session(model.in_training(model.images(model.batch), "in a second training step")) as session:
        earlier = session.trace()
        states = _generator_states(earlier)
        for _ in range(_LATER_STEPS):
            later = session.trace()
            states |= _generator_states(later)
            masks = random_draws(Scope(list(earlier.outputs.values())))[0]
            count = max(count, len(masks))
            reused += _applied_again(masks, later, states)
            earlier.discard()
            earlier = later
            if not states:  # nothing is drawn at all
                break
    earlier.discard()
    return count, reused


def _applied_again(masks: list[Mask], second: Trace, states: dict[Node, Tensor]) -> list[Location | None]:
    """List the lines at which the `second` step applies one of these masks again, drawn anew or not."""
    later = {(node.stack, node.module): node for node in reversed(second.nodes) if node.kind is Kind.RANDOM}
    applied = {(node.stack, node.module) for node in second.nodes}

    def is_reused(mask: Mask) -> bool:
        again, drawn = later.get((mask.drawn.stack, mask.drawn.module)), mask.drawn.output.tensor
        if again is None:
            return (mask.applied.stack, mask.applied.module) in applied
        if not (0 < mask.chance < 1 and torch.equal(again.output.tensor, drawn)):
            return False
        # A few samples often get the same mask twice by chance, but a generator never comes back to its state.
        chance = (mask.chance**2 + (1 - mask.chance) ** 2) ** drawn.numel()
        return chance < _NEVER or torch.equal(states[again], states[mask.drawn])

    return [mask.applied.location for mask in masks if is_reused(mask)]


def _generator_states(trace: Trace) -> dict[Node, Tensor]:
    """Return the present state of the generator of each draw."""
    draws = [node for node in trace.nodes if node.kind is Kind.RANDOM]
    return {node: (node.kwargs.get("generator") or torch.default_generator).get_state() for node in draws}


def histories(model: ModelCase) -> Iterator[History]:
    """Yield the pairs of calls to try. A cache may serve inference alone, so most are without gradients."""

    def call_on(count: int, salt: int = 0, size: Sequence[int] = ()) -> Run:
        return model.in_float64(model.images(count, salt, size), "on a batch", grad=False)

    count = model.batch
    usual, other, larger_batch = call_on(count), call_on(count, salt=3), call_on(count + 1)
    step, other_step = replace(usual, grad=True, train=True), replace(other, grad=True, train=True)
    yield History("a call on other images", other, usual)
    yield History("a call on a larger batch", larger_batch, other)
    yield History("a call on a smaller batch", other, larger_batch)
    yield History("a call and then load_state_dict", other, usual, loads_weights=True)
    yield History("a call under no_grad", other, replace(usual, grad=True))
    yield History("a call in eval mode", other, step)
    yield History("a training step", other_step, usual)
    yield History("a training step and then load_state_dict", other_step, step, loads_weights=True)
    if not model.built.traits:
        yield from _of_other_modes(model, other, step)
    for tiles in model.recovery.measured(Tiles):
        if len(tiles.grid) != 2:
            continue
        sizes = [(rows * tiles.size[0], columns * tiles.size[1]) for rows, columns in _GRIDS]
        wide, tall = call_on(count, size=sizes[0]), call_on(count, size=sizes[1])
        with suppress(Crash):  # it takes no such size
            words = f"a call on {sizes[0][0]}x{sizes[0][1]} images"
            _fresh(model, wide)
            yield History(words, wide, usual)
            _fresh(model, tall)
            yield History(words, wide, tall)
        with suppress(Crash):
            size = (tiles.grid[0] + 1) * tiles.size[0], (tiles.grid[1] + 1) * tiles.size[1]
            larger = call_on(count, size=size)
            _fresh(model, larger)
            yield History("a call at its own image size", usual, larger)
            yield History(f"a call on {size[0]}x{size[1]} images", larger, usual)
            yield History(f"a call under no_grad on {size[0]}x{size[1]} images", larger, replace(larger, grad=True))


def _of_other_modes(model: ModelCase, call: Run, step: Run) -> Iterator[History]:
    """Yield the pairs whose first call is under inference_mode or autocast, which people use on float32 weights."""
    call, step = replace(call, dtype=torch.float32), replace(step, dtype=torch.float32)
    for history in (
        History("a call under inference_mode", replace(call, inference=True), step),
        History("a call under autocast", replace(call, autocast=torch.bfloat16), call),
    ):
        try:
            _fresh(model, history.earlier)
        except (Crash, Unsupported):  # which is for equivalence.paths to tell
            continue
        yield history


def state_leak(model: ModelCase, history: History) -> StateLeak:
    """Compare the later call of a history with the same call on a fresh model.

    Raise Crash if the model crashes only after the earlier call, and Unverified if it does so without.
    """
    try:
        fresh, connected = _fresh(model, history.later, history.loads_weights)
    except Crash as crash:
        raise Unverified("The model crashes on a first call.", crash.location, "equivalence.paths") from None
    (outputs, now_connected), overwritten, kept = _after(model, history, _step)
    error = _distance(outputs, fresh)
    if error > TOLERANCE:
        again, _ = _fresh(model, history.later, history.loads_weights)
        if _distance(again, fresh) > TOLERANCE:
            because = None if history.later.train else "training.eval"
            raise Unverified("Two first calls differ as well.", None, because)
    lost = tuple(name for name in model.contents.tensors if name in connected - now_connected)
    location = _stale_at(model, history) if error > TOLERANCE or lost else None
    return StateLeak(error, overwritten, lost, location, kept)


@contextmanager
def _on_copies(model: ModelCase, run: Run, loads_weights: bool = False) -> Iterator[Session]:
    """Open a session with empty caches, on copies of the weights. A large model gets copies only if need be."""
    assert run.weights is not None
    if model.is_small or loads_weights or model.changes_weights(trains=False) or model.changes_weights(trains=True):
        run = replace(run, weights=copied(run.weights))
    modes = products(model) if run.autocast else nullcontext()
    with emptied(model.study(shared_caches)), model.session(run) as session, modes:
        yield session


def _fresh(model: ModelCase, run: Run, loads_weights: bool = False) -> tuple[Outputs, set[str]]:
    """Make a first call. Loading may rebuild a cache, so it loads its own weights if the other model loads any."""
    with _on_copies(model, run, loads_weights) as session:
        if loads_weights:
            model.built.model.load_state_dict(model.built.model.state_dict())
        return _step(session)


def _after(model: ModelCase, history: History, then: Callable[[Session], Later]) -> tuple[Later, bool, tuple[str, ...]]:
    """Make the earlier call of a history, and let `then` make the later one in the same session.

    Return what `then` gives, whether it has changed the earlier call's outputs, and the attributes which that call set.
    If the history loads weights, the earlier call runs on others, and the usual ones are loaded after it.
    """
    module, state = model.built.model, None
    weights: Mapping[str, Tensor] = model.weights
    if history.loads_weights:
        with model.session(replace(history.earlier, when="when it is saved", train=False)):
            state = module.state_dict()
            saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
        other, loadable = model.draw(OTHER_WEIGHTS), {}
        for name, tensor in model.contents.tensors.items():
            if id(tensor) in saved:  # only what a checkpoint holds can be loaded again
                loadable[name] = other[name]
        weights = {**weights, **loadable}
    earlier = replace(history.earlier, when=f"after {history.words}", weights=weights)
    with _on_copies(model, earlier, history.loads_weights) as session:
        before = _attributes(model)
        statistics = [(buffer, buffer.clone()) for buffer in module.buffers()]
        returned, _ = _step(session, copies=False)
        copies = {name: output.clone() for name, output in returned.items()}
        kept = tuple(name for name, mark in _attributes(model).items() if mark != before.get(name))
        if earlier.train:  # running statistics are meant to change in training
            _restore(statistics)
        if state is not None:
            module.load_state_dict(state)
        session.go_on_with(history.later)
        later = then(session)
        return later, state is None and _distance(returned, copies) > 0, kept


@torch.no_grad()
def _restore(buffers: list[tuple[Tensor, Tensor]]) -> None:
    for buffer, content in buffers:
        if not torch.equal(buffer, content):
            buffer.copy_(content)


def _step(session: Session, copies: bool = True) -> tuple[Outputs, set[str]]:
    """Call the model, and go backwards too if the run has gradients. Return the outputs, and what got one."""
    connected: set[str] = set()
    seed_generators(session.runner.seed)
    with (
        session.runner.contents.taking_gradients(lambda name, _: connected.add(name)),
        OneGenerator() if session.run.train else nullcontext(),
    ):
        outputs = session.call()
        if session.run.grad:
            session.backward([output.sum() for output in outputs.values() if output.requires_grad])
    outputs = {name: output.detach() for name, output in outputs.items()}
    if copies:
        outputs = {name: output.clone() for name, output in outputs.items()}
    return outputs, connected


def _distance(actual: Outputs, expected: Outputs) -> float:
    """Return the `distance`, where an output too many counts as well."""
    return distance(actual, expected) if actual.keys() == expected.keys() else math.inf


def _attributes(model: ModelCase) -> dict[str, object]:
    """Return a mark for each attribute and buffer, which changes when that is set, filled or written to."""
    marks = {}
    for path, module in model.contents.modules.items():
        for name, item in (*vars(module).items(), *module.named_buffers(recurse=False)):
            if name != "_buffers":
                marks[f"{path}.{name}".lstrip(".")] = _mark(item)
    return marks


def _mark(item: object) -> object:
    if isinstance(item, Tensor):
        return id(item), 0 if item.is_inference() else item._version
    if isinstance(item, dict | list):
        return id(item), len(item)
    return id(item)


def _stale_at(model: ModelCase, history: History) -> Location | None:
    """Find the first line that uses a tensor from the earlier call, or else that gives other numbers."""

    def trace(session: Session) -> Trace:
        seed_generators(model.seed)
        return session.trace(as_it_runs=True)

    with _on_copies(model, history.later) as session:
        fresh = trace(session)
    later = _after(model, history, trace)[0]
    usual = {node.stack for node in fresh.nodes if _takes_a_stranger(node.inputs)}
    strange = [node for node in later.nodes if node.stack not in usual and _takes_a_stranger(node.inputs)]
    suspects = strange or departures(later.outputs.values(), fresh)
    return suspects[0].location if suspects else None


def _takes_a_stranger(inputs: list[Value]) -> bool:
    """Tell whether some input is neither made in this call, nor a weight, nor the image."""
    return any(value.node is None and value.name is None and not value.varying for value in inputs)


@dataclass(frozen=True)
class Reloaded:
    error: float  # against the model that was saved
    unsaved: tuple[str, ...] = ()  # the tensors in use that differ between the two
    location: Location | None = None


def reloaded(builds: Builds) -> Reloaded:
    """Build the model anew from another seed, give it this one's state dict, and compare the two."""
    model = builds.model
    saved = {id(tensor) for tensor in model.built.model.state_dict(keep_vars=True).values()}
    ours, live = model.contents.tensors, first_uses(model.scope.nodes)
    outside = [name for name, tensor in ours.items() if name in live and id(tensor) not in saved]
    if model.built.borrowed:
        unsaved = f" No state dict holds {some([f'`{name}`' for name in outside])}." if outside else ""
        raise NotApplicable(f"It was given already built, so there is no fresh model to load.{unsaved}")
    twin = builds.changed(seed=model.seed + OTHER_SEED)
    images = model.images(model.batch if model.crash_alone else 1)
    with model.session(model.in_float64(images, "when it is saved")):
        state = model.built.model.state_dict()
    with _loaded(model, state, images) as session:  # since loading may also rebuild a cache
        expected = {name: output.detach() for name, output in session.call().items()}
    with _loaded(twin, state, images) as session:
        error = distance(session.call(), expected)
        if error <= TOLERANCE:
            return Reloaded(error)
        trace = session.trace(split=True)
    theirs = twin.contents.tensors
    differing = tuple(name for name in outside if name in theirs and not torch.equal(theirs[name], ours[name]))
    parted = [live[name] for name in differing] or departures(trace.outputs.values(), model.trace)
    return Reloaded(error, differing, parted[0].location if parted else None)


@contextmanager
def _loaded(model: ModelCase, state: Mapping[str, Any], images: Tensor) -> Iterator[Session]:
    with model.session(model.in_float64(images, "after load_state_dict", weights=copied(model.weights))) as session:
        model.built.model.load_state_dict(state)
        yield session
