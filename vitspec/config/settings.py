"""The options for examining one implementation. Nothing here imports torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vitspec.results import Facts


@dataclass(frozen=True)
class Settings:
    arguments: Mapping[str, Any] = field(default_factory=dict)  # fixed constructor or config arguments
    examples: int = 12  # distinct sizes to draw
    seed: int = 0
    device: str = "cpu"
    strict: bool = False
    input_shape: tuple[int, ...] | None = None  # of one sample, for a model whose input cannot be worked out
    time_limit: float = 120.0  # seconds for one import, construction or forward pass
    memory_limit: float = 8.0  # GB that examining one model may take
    waivers: Mapping[str, str] = field(default_factory=dict)  # clause id -> reason
    accept: Mapping[str, str] = field(default_factory=dict)  # an opaque part's name or module path -> reason
    locked: Facts | None = None  # this implementation's entry in the lock file
    like: str | None = None  # an implementation whose architecture this one must have
    in_process: bool = False  # with no worker, as a debugger needs
    offline: bool = False  # vitspec chose this code and the user did not name it, so it may open no connection
    options: bool = False  # also judge the model with each boolean or enumerated argument changed
    is_option_case: bool = False  # this is one of those runs
    call_arguments: Mapping[str, Any] = field(default_factory=dict)  # further arguments of `forward`
    call: str | Callable[..., Any] | None = None  # a function of the model and the images, or its name
    weights: str | None = None  # a checkpoint, on which the model is also run at its own size
    weights_key: str | None = None  # which of several sets of weights in it
