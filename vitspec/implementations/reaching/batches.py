"""Find the key under which a model looks for its images in a batch that is a dict."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vitspec.config.settings import Settings
from vitspec.implementations.arguments.trials import Trial
from vitspec.implementations.running.construction import made_of
from vitspec.implementations.running.observation import run

_DEEPEST = 3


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


def keyed_call(trial: Trial, settings: Settings) -> Keyed | None:
    """Give it an empty dict, and then one more for each key that it asks for."""
    keys: tuple[str, ...] = ()
    while len(keys) < _DEEPEST and (key := missing_key(trial, Keyed(keys, is_empty=True), settings)):
        if key in keys or missing_key(trial, Keyed((*keys, key)), settings):
            return Keyed((*keys, key))  # it wants a second input, so this call will not run
        keys = (*keys, key)
    return Keyed(keys) if keys else None


def missing_key(trial: Trial, call: Keyed, settings: Settings) -> str | None:
    made = made_of(trial.made.whole, trial.plan.blueprint.through(function=call).access, trial.made.borrowed)
    outcome = run(made, trial.plan.input_shape(trial.size), settings)
    key = outcome.args[0] if isinstance(outcome, KeyError) and outcome.args else None
    return key if isinstance(key, str) else None
