"""Questions about a trial that decide how the model is to be called: as a whole or a part, with a tensor or a dict."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from torch import Tensor, nn

from vitspec.errors import OverLimit
from vitspec.implementations.access import Access, parameters_of
from vitspec.implementations.arguments.trials import Trial
from vitspec.implementations.finding.processors import through_processor
from vitspec.implementations.layouts import InputLayout, InputShape
from vitspec.implementations.running.construction import BuiltModel, ConstructorRefusal, made_of
from vitspec.implementations.running.inputs import OneBatchOnly, likely_shapes, other_batches
from vitspec.implementations.running.observation import reader, run, tilings
from vitspec.implementations.running.stages import OUTPUT, attention_steps, steps_of
from vitspec.implementations.sizes import Size, ladder

# Code that has numbers written into it most often has those of ViT-B/16.
_BASE = Size((14, 14), patch=16, channels=3, heads=12, head_size=64, depth=1, hidden=3072, classes=1000, batch=2)
_PIXEL_RANGES = ((0, 255), (-2, 2))
_MOST_SHAPES = 24  # tried on each part
_MOST_KEYS = 3  # dicts within dicts


def runs_otherwise(trial: Trial) -> bool:
    """Tell whether a model that crashed runs on another batch, on other pixels or at another size.

    If so, the call is right and the crash is the model's.
    """

    def runs(made: BuiltModel, shape: InputShape, batch: int) -> bool:
        return not isinstance(run(made, shape, trial.settings, batch=batch), Exception)

    if isinstance(trial.outcome, OneBatchOnly):
        return True
    for batch in dict.fromkeys([*other_batches(trial.made.model), trial.size.batch]):
        if runs(trial.made, trial.input_shape, batch):
            return True
    for low, high in _PIXEL_RANGES:
        if runs(_on_pixels(trial.made, low, high), trial.input_shape, batch=2):
            return True

    others = [(trial.plan.at_defaults(), replace(trial.size, dropout=False))]
    others += [(trial.plan, size) for size in (*ladder(trial.size), _BASE)]
    seen = {trial.plan.identity(trial.size)}
    for plan, size in others:
        if plan.identity(size) in seen:
            continue
        seen.add(plan.identity(size))
        try:
            made = trial.builder.build(plan.signature, plan.values(size), quick=True)
            if runs(made, plan.input_shape(size), batch=1):
                return True
        except (ConstructorRefusal, OverLimit):
            continue
    return False


def _on_pixels(made: BuiltModel, low: int, high: int) -> BuiltModel:
    return replace(made, forward=lambda model, images: made.forward(model, low + (high - low) * images))


def may_be_a_layer(trial: Trial) -> bool:
    """Tell whether what ran may have been tokens, which pass for a signal or for an image as wide as they are."""
    keeps_shape = isinstance(trial.outcome, list) and trial.outcome[:1] == [(2, *trial.input_shape)]
    return keeps_shape or trial.plan.family.layout is InputLayout.SIGNAL


def turns_its_input(trial: Trial) -> bool:
    """Tell whether the model's first convolution gets the rows of the input for columns."""
    return _first_convolution_gets(trial, lambda images: images.mT)


def takes_a_side_for_channels(trial: Trial) -> bool:
    """Tell whether a model that runs on channels-last images does so by chance, since it never moves them."""
    return _first_convolution_gets(trial, lambda images: images.movedim(1, -1))


def _first_convolution_gets(trial: Trial, arranged: Callable[[Tensor], Tensor]) -> bool:
    first = reader(trial.made.model)
    if first is None:
        return False
    seen: list[bool] = []

    def watched(model: nn.Module, images: Tensor) -> Any:
        with first.register_forward_pre_hook(lambda _, given: seen.append(given[0].equal(arranged(images)))):
            return trial.made.forward(model, images)

    run(replace(trial.made, forward=watched), trial.input_shape, trial.settings)
    return any(seen)


def has_no_forward(model: nn.Module) -> bool:
    return getattr(model.forward, "__func__", None) is nn.Module.forward


def needs_more(trial: Trial) -> bool:
    """Tell whether the model needs more than images, so that a part of it may be judged in its place.

    A model that takes images alone, and crashes, must not pass for the sake of a sound part of it.
    """
    access = trial.plan.signature.access
    model, method = access.find(trial.made.whole)
    if method or access.function:
        return False
    if access.lacking(model) or has_no_forward(model):
        return True
    inputs = parameters_of(model)
    has_optional_input = any(parameter.default is None for parameter in inputs[1:])
    has_words = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
    if has_optional_input and (inputs[0].default is None or has_words):
        return True
    keyed = keyed_call(trial)
    return keyed is not None and _missing_key(trial, keyed) is not None


def towers(trial: Trial) -> list[Access]:
    """List the outermost submodules that take images and compute attention."""
    return list(_towers_inside(trial, Access(trial.plan.signature.access.names)))


def _towers_inside(trial: Trial, outer: Access) -> Iterator[Access]:
    module, _ = outer.find(trial.made.whole)
    for name, child in module.named_children():
        if reader(child) is None and not tilings(child):
            continue
        access = replace(outer, names=(*outer.names, name))
        for way in (access, through_processor(child, access)):
            if way and _is_a_vit(trial, way):
                yield way
                break
        else:
            yield from _towers_inside(trial, access)


def _is_a_vit(trial: Trial, access: Access) -> bool:
    """Tell whether a part computes attention on the first image that it takes, and gives no such image back."""
    made = made_of(trial.made.whole, access, trial.made.borrowed)
    if access.lacking(made.model) or has_no_forward(made.model):
        return False
    side = 2 * (access.cell or 1)
    tiled = [(channels, side * height, side * width) for channels, height, width in tilings(made.model)[:1]]
    for shape in islice(chain([trial.input_shape], tiled, likely_shapes(made.model)), _MOST_SHAPES):
        steps = steps_of(made, shape, trial.settings)
        if steps:
            keeps_shape = any(name == OUTPUT and result[1:] == shape for name, result in steps)
            return bool(attention_steps(steps)) and not keeps_shape
    return False


@dataclass(frozen=True)
class Keyed:
    """The call `model({"camera": {"left": images}})`, for the keys "camera" and "left"."""

    keys: tuple[str, ...]
    is_empty: bool = False  # an empty dict stands in the place of the images

    def __call__(self, model: Any, images: Tensor, **arguments: Any) -> Any:
        return model(self.batch({} if self.is_empty else images), **arguments)

    def batch(self, value: Any) -> Any:
        for key in reversed(self.keys):
            value = {key: value}
        return value

    def __str__(self) -> str:
        return repr(self.batch(...)).replace("Ellipsis", "images")


def keyed_call(trial: Trial) -> Keyed | None:
    """Find where a model looks for its images in a dict: give it an empty one, and one more for each missing key."""
    keys: tuple[str, ...] = ()
    while len(keys) < _MOST_KEYS:
        key = _missing_key(trial, Keyed(keys, is_empty=True))
        if not key:
            break
        if key in keys or _missing_key(trial, Keyed((*keys, key))):
            return Keyed((*keys, key))  # it wants a second input, so this call will not run
        keys = (*keys, key)
    return Keyed(keys) if keys else None


def _missing_key(trial: Trial, call: Keyed) -> str | None:
    """Return the key that the model looks for in vain under this call."""
    access = replace(trial.plan.signature.access, function=call)
    outcome = run(made_of(trial.made.whole, access, trial.made.borrowed), trial.input_shape, trial.settings)
    if isinstance(outcome, KeyError) and outcome.args and isinstance(outcome.args[0], str):
        return outcome.args[0]
    return None
