"""What one call leaves behind: in the caller's tensors, and in the model for the next call."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitspec.implementations.running.construction import seed_generators
from vitspec.implementations.running.outputs import tensors
from vitspec.measuring.case import ModelCase, Outputs
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.measurements import Tiles
from vitspec.recovery.views import relative_error
from vitspec.results import TOLERANCE, Location
from vitspec.tracing.differences import departures
from vitspec.tracing.graph import Trace
from vitspec.tracing.private import Operator, storage_id, writes_first_argument
from vitspec.tracing.promotion import Float64
from vitspec.tracing.watcher import noticing

OTHER_WEIGHTS = 104729  # added to the seed
_GRIDS = ((2, 3), (3, 2))  # as many patches, which a cache that is keyed by their number takes for the same


@dataclass(frozen=True)
class History:
    """Some earlier call, and then the call that is compared with the same one on a fresh model."""

    words: str
    images: Tensor
    earlier: Tensor
    trains_earlier: bool = False
    trains: bool = False
    grad_earlier: bool = True
    loads_weights: bool = False


@dataclass(frozen=True)
class Aftermath:
    error: float
    overwritten: bool  # the later call has changed what the earlier one returned
    lost: tuple[str, ...]  # the tensors that get a gradient on a fresh model, and none now
    location: Location | None
    kept: tuple[str, ...]  # the attributes that the earlier call has set or changed


def change_when_repeated(model: ModelCase, repeats: int, enough: float) -> float:
    """How far further calls in eval mode get from the first, with dropout left as it is."""
    images, error = model.images(model.batch if model.crash_alone else 1), 0.0
    with model.running(model.weights, "when it is called again"), Float64(mean_dropout=False).running():
        first = {name: output.detach().double() for name, output in model.call(images).items()}
        for _ in range(repeats):
            for name, output in model.call(images).items():
                is_alike = name in first and output.shape == first[name].shape
                error = max(error, relative_error(output.detach().double(), first[name]) if is_alike else float("inf"))
            if error > enough:
                break
    return error


def writes_to_image(model: ModelCase, trains: bool) -> list[Location | None]:
    """The lines that change the tensor that the model is given. It runs in its own dtype, in which a cast is no copy."""
    images = model.images(model.batch if model.is_small or model.crash_alone or trains else 1).to(model.like)
    given = images.clone()

    def notice(op: Operator, args: Any, _: Any) -> bool | None:
        is_write = writes_first_argument(op) and isinstance(args[0], Tensor)
        return (is_write and storage_id(args[0]) == storage_id(given)) or None

    with model.running(None, "in train mode" if trains else "on a batch", () if trains else None), torch.no_grad():
        with noticing(notice) as writes:
            model.call(given, copy=False)
    return [] if torch.equal(given, images) else [line for _, line in writes] or [None]


def histories(model: ModelCase) -> Iterator[History]:
    """A large model gets the one in which most can go stale."""
    count = model.batch if model.is_small or model.crash_alone else 1
    images, others = model.images(count), model.images(count, salt=3)
    reloading = History("a call and then load_state_dict", images, others, grad_earlier=False, loads_weights=True)
    if not model.is_small:
        yield reloading
        return
    yield History("a call on other images", images, others)
    yield History("a call on a larger batch", images, model.images(count + 1, salt=3))
    yield History("a call on a smaller batch", model.images(count + 1), others)
    yield History("a call under no_grad", images, others, grad_earlier=False)
    yield reloading
    yield History("a training step", images, others, trains_earlier=True)
    yield History("a training step and then load_state_dict", images, others, True, True, loads_weights=True)
    yield History("a call in eval mode", images, others, trains=True, grad_earlier=False)
    for tiles in model.recovery.measured(Tiles):
        with suppress(Crash):  # it takes one size
            sizes = [(rows * tiles.size[0], columns * tiles.size[1]) for rows, columns in _GRIDS]
            first, second = (model.images(count, size=size) for size in sizes)
            for one in (first, second):
                model.run(one, "at another size")
            yield History(f"a call on {sizes[0][0]}x{sizes[0][1]} images", second, first)
            yield History(f"a call on {sizes[0][0]}x{sizes[0][1]} images", images, first)


def aftermath(model: ModelCase, history: History) -> Aftermath:
    """Raises Crash if the model crashes only after the earlier call, and Unverified if it does so without."""
    try:
        fresh, connected = _fresh(model, history)
    except Crash as crash:
        raise Unverified("The model crashes on a first call.", crash.location, "equivalence.gradients") from None
    (outputs, now_connected), overwritten, kept = _after(
        model, history, lambda: _step(model, history.images, history.trains)
    )
    error = _distance(outputs, fresh)
    if error > TOLERANCE and _distance(_fresh(model, history)[0], fresh) > TOLERANCE:
        if not history.trains:
            raise Unverified("Two first calls differ as well.", None, "training.eval")
        error = 0.0  # it draws its masks from a generator of its own
    lost = tuple(name for name in model.contents.tensors if name in connected - now_connected)
    location = _stale_at(model, history) if error > TOLERANCE or lost else None
    return Aftermath(error, overwritten, lost, location, kept)


def _fresh(model: ModelCase, history: History) -> tuple[Outputs, set[str]]:
    with model.running(model.weights, "on a batch"), Float64().running():
        return _step(model, history.images, history.trains)


def _after(model: ModelCase, history: History, then: Callable[[], Any]) -> tuple[Any, bool, tuple[str, ...]]:
    """What `then` gives after the earlier call; whether it changed that call's outputs; and what that call set."""
    module, weights, state = model.built.model, model.weights, None
    if history.loads_weights:
        with model.running(weights, "when it is saved"):
            state = copy.deepcopy(module.state_dict())
            # Only what a checkpoint holds can be loaded again.
            held = {id(one) for one in module.state_dict(keep_vars=True).values()}
        other = model.contents.draw(model.seed + OTHER_WEIGHTS)
        weights = {
            name: other[name] if id(one) in held else weights[name] for name, one in model.contents.tensors.items()
        }
    with model.running(weights, f"after {history.words}", () if history.trains_earlier else None):
        before, statistics = _attributes(model), [(one, one.clone()) for one in module.buffers()]
        with Float64().running(), torch.set_grad_enabled(history.grad_earlier):
            returned = model.call(history.earlier)
            _backward(returned)
        copies = {name: one.detach().clone() for name, one in returned.items()}
        kept = tuple(name for name, mark in _attributes(model).items() if mark != before.get(name))
        with torch.no_grad():
            for buffer, content in statistics if history.trains_earlier else ():
                if not torch.equal(buffer, content):  # running statistics are meant to change in training
                    buffer.copy_(content)
        if state is not None:
            module.load_state_dict(state)
        if history.trains != history.trains_earlier:
            model.contents.set_mode(history.trains)
        with Float64().running():
            result = then()
        return result, _distance({name: one.detach() for name, one in returned.items()}, copies) > 0, kept


def _step(model: ModelCase, images: Tensor, trains: bool) -> tuple[Outputs, set[str]]:
    """The outputs, and the tensors that then get a gradient. A large model is spared the backward pass."""
    held = {name: one for name, one in model.contents.tensors.items() if one.is_leaf}
    if trains and not model.built.model.training:
        model.contents.set_mode(True)
    for tensor in held.values():
        tensor.grad = None
    seed_generators(model.seed)
    with torch.set_grad_enabled(model.is_small):
        outputs = model.call(images)
        _backward(outputs)
    connected = {name for name, one in held.items() if one.grad is not None}
    return {name: one.detach().clone() for name, one in outputs.items()}, connected


def _backward(outputs: Outputs) -> None:
    if sums := [one.sum() for one in tensors(outputs).values() if one.requires_grad]:
        torch.stack(sums).sum().backward()


def _distance(actual: Outputs, expected: Outputs) -> float:
    if {name: one.shape for name, one in actual.items()} != {name: one.shape for name, one in expected.items()}:
        return float("inf")
    return max((relative_error(actual[name].double(), one.double()) for name, one in expected.items()), default=0)


def _attributes(model: ModelCase) -> dict[str, object]:
    """A mark for each attribute and buffer, which changes when that is set, filled or written to."""

    def mark(item: object) -> object:
        if isinstance(item, Tensor):
            return id(item), item._version
        return (id(item), len(item)) if isinstance(item, dict | list) else id(item)

    return {
        f"{path}.{name}".lstrip("."): mark(item)
        for path, module in model.contents.modules.items()
        for name, item in (*vars(module).items(), *module.named_buffers(recurse=False))
        if name != "_buffers"
    }


def _stale_at(model: ModelCase, history: History) -> Location | None:
    """The first line that uses a tensor from the earlier call, or else that gives other numbers."""

    def trace() -> Trace:
        model.contents.set_mode(history.trains) if history.trains != model.built.model.training else None
        seed_generators(model.seed)
        return model.contents.trace(history.images, mean_dropout=True, split=False, most_gb=model.settings.memory_limit)

    with model.running(model.weights, "on a batch"):
        fresh = trace()
    later: Trace = _after(model, history, trace)[0]
    usual = {node.stack for node in fresh.nodes if _takes_a_stranger(node.inputs)}
    strange = [node for node in later.nodes if node.stack not in usual and _takes_a_stranger(node.inputs)]
    return next((node.location for node in (*strange, *departures(later.outputs.values(), fresh))), None)


def _takes_a_stranger(inputs: list[Any]) -> bool:
    return any(value.node is None and value.name is None and not value.varying for value in inputs)
