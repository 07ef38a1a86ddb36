"""Find the part that takes images, in a model that needs more than images."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from torch import nn

from vitspec.config.settings import Settings
from vitspec.implementations.access import Access, parameters_of
from vitspec.implementations.arguments.trials import Trial
from vitspec.implementations.finding.processors import through_processor
from vitspec.implementations.reaching.batches import keyed_call, missing_key
from vitspec.implementations.running.clips import reader
from vitspec.implementations.running.construction import made_of
from vitspec.implementations.running.inputs import likely_shapes
from vitspec.implementations.running.observation import tilings
from vitspec.implementations.running.stages import attention_steps, steps_of

_MOST_TRIES = 24


def needs_more(trial: Trial, settings: Settings) -> bool:
    """A model that takes images alone, and crashes, must not pass for the sake of a sound part of it."""
    access = trial.plan.blueprint.access
    model, method = access.find(trial.made.whole)
    if method or access.function:
        return False
    if access.lacking(model) or has_no_forward(model):
        return True
    inputs = parameters_of(model)
    has_words = any(isinstance(one, nn.Embedding | nn.EmbeddingBag) for one in model.modules())
    if any(one.default is None for one in inputs[1:]) and (inputs[0].default is None or has_words):
        return True
    keyed = keyed_call(trial, settings)
    return keyed is not None and missing_key(trial, keyed, settings) is not None


def has_no_forward(model: nn.Module) -> bool:
    return getattr(model.forward, "__func__", None) is nn.Module.forward


def towers(trial: Trial, settings: Settings) -> list[Access]:
    """The outermost submodules that take images and compute attention."""
    access = trial.plan.blueprint.access
    return list(_inside(trial, Access(access.names), settings))


def _inside(trial: Trial, outer: Access, settings: Settings) -> Iterator[Access]:
    for name, child in outer.find(trial.made.whole)[0].named_children():
        if reader(child) is None and not tilings(child):
            continue
        access = replace(outer, names=(*outer.names, name))
        options = [access, through_processor(child, access)]
        found = next((one for one in options if one and _is_a_vit(trial, one, settings)), None)
        yield from [found] if found else _inside(trial, access, settings)


def _is_a_vit(trial: Trial, access: Access, settings: Settings) -> bool:
    made = made_of(trial.made.whole, access, trial.made.borrowed)
    if access.lacking(made.model) or has_no_forward(made.model):
        return False
    cell = access.cell or 1
    shapes = chain(
        [trial.plan.input_shape(trial.size)],
        ((channels, 2 * cell * height, 2 * cell * width) for channels, height, width in tilings(made.model)[:1]),
        likely_shapes(made.model),
    )
    for shape in islice(shapes, _MOST_TRIES):
        if steps := steps_of(made, shape, settings):
            keeps_shape = any(name == "output" and result[1:] == shape for name, result in steps)
            return bool(attention_steps(steps)) and not keeps_shape
    return False
