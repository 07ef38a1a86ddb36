"""Questions about a trial that decide whether vitspec's call is the right one."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor, nn

from vitspec.config.settings import Settings
from vitspec.errors import OverLimit
from vitspec.implementations.arguments.trials import Trial
from vitspec.implementations.layouts import Layout
from vitspec.implementations.running.clips import reader
from vitspec.implementations.running.construction import Made, Refusal, construct
from vitspec.implementations.running.inputs import OneBatchOnly, other_batches
from vitspec.implementations.running.observation import run
from vitspec.implementations.sizes import Size, ladder

# Code that has numbers written into it most often has those of ViT-B/16.
_BASE = Size((14, 14), patch=16, channels=3, heads=12, head_size=64, depth=1, hidden=3072, classes=1000, batch=2)


def runs_otherwise(trial: Trial, settings: Settings) -> bool:
    """On another batch, on other pixels or at another size. If so, the call is right and the crash is the model's."""
    plan, shape, made = trial.plan, trial.plan.input_shape(trial.size), trial.made

    def runs(one: Made, shape: tuple[int, ...], batch: int) -> bool:
        return not isinstance(run(one, shape, settings, batch=batch), Exception)

    batches = dict.fromkeys([*other_batches(made.model), trial.size.batch])
    if isinstance(trial.outcome, OneBatchOnly) or any(runs(made, shape, batch) for batch in batches):
        return True
    if any(runs(_on_pixels(made, *one), shape, 2) for one in ((0, 255), (-2, 2))):
        return True
    usual = [(plan, size) for size in (*islice(ladder(trial.size), 1, None), _BASE)]
    seen = {(plan.blueprint.spell(plan.values(trial.size)), shape)}
    for one, size in [(plan.at_defaults(), replace(trial.size, dropout=False)), *usual]:
        values, shape = one.values(size), one.input_shape(size)
        if (key := (one.blueprint.spell(values), shape)) not in seen:
            seen.add(key)
            with suppress(Refusal, OverLimit):
                if runs(construct(one.blueprint, values, settings.seed, settings, quick=True), shape, 1):
                    return True
    return False


def may_be_a_layer(trial: Trial) -> bool:
    """Tokens can pass for a signal, or for an image whose last side is their width."""
    keeps_shape = isinstance(trial.outcome, list) and trial.outcome[:1] == [(2, *trial.plan.input_shape(trial.size))]
    return keeps_shape or trial.plan.family.layout is Layout.SIGNAL


def turns_its_input(trial: Trial, settings: Settings) -> bool:
    """Whether its first convolution gets the rows of the input for columns."""
    if (first := reader(trial.made.model)) is None:
        return False
    seen: list[bool] = []

    def watched(model: nn.Module, images: Tensor) -> Any:
        with first.register_forward_pre_hook(lambda _, given: seen.append(given[0].equal(images.mT))):
            return trial.made.forward(model, images)

    run(replace(trial.made, forward=watched), trial.plan.input_shape(trial.size), settings)
    return any(seen)


def _on_pixels(made: Made, low: float, high: float) -> Made:
    return replace(made, forward=lambda model, images: made.forward(model, low + (high - low) * images))
