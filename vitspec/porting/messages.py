"""What a port asks of the process that holds a model, and the plain values that it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from vitspec.checkpoints.sets import Checkpoint
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.frameworks.registry import name_of
from vitspec.implementations.layouts import InputShape
from vitspec.numerics import Outputs
from vitspec.recovery.reading import Binding
from vitspec.recovery.sources import WeightMap
from vitspec.reference.part_list import PartList
from vitspec.results import Finding, Location
from vitspec.tracing.drawn_weights import Weights


class Unrecovered(VitspecError):
    """The model could be built, but its weights cannot be given roles."""


@dataclass(frozen=True)
class Request:
    """A model as the user names it."""

    target: str | nn.Module
    settings: Settings = field(default_factory=Settings)
    checkpoint: Checkpoint | None = None

    @property
    def name(self) -> str:
        return name_of(self.target)


@dataclass(frozen=True, eq=False)
class Contents:
    """A model at its own size."""

    weights: Weights  # each in the precision that it came in
    origin: str | None  # where the weights come from; None if they are as the constructor left them
    trainable: frozenset[str]
    saved: frozenset[str]  # the tensors that a checkpoint holds
    input_shape: InputShape
    device: str
    borrowed: bool  # it was built before vitspec came to it
    is_small: bool
    is_layer: bool  # in a scaffold, whose tensors are none of the user's
    framework: str | None  # if it is not PyTorch
    notes: tuple[str, ...]  # on code of its repository that was not run, and on what else its checkpoint holds
    is_by_key: bool  # its weights were chosen by --weights-key
    is_file: bool  # such as an ONNX file, which holds all of its tensors
    unwritten: frozenset[str]  # the saved tensors that loading has left as they were constructed, constants aside


@dataclass(frozen=True, eq=False)
class Roles:
    """What recovery has found, as far as it got."""

    parts: PartList  # as measured, deviations included
    roles: WeightMap
    sites: Mapping[str, Location]


@dataclass(frozen=True, eq=False)
class Recovered(Roles):
    """What recovery has found of a model that it has read whole."""

    outputs: Mapping[str, Binding]
    findings: tuple[Finding, ...]
    tokens: Mapping[str, int]  # how many the model computes at each stage. A last block may keep to the first few
    limits: frozenset[str]  # variants such as a clamped temperature, which drawn numbers never bring out


@dataclass(frozen=True, eq=False)
class Returned:
    """What a model gave for a batch."""

    outputs: Outputs  # by its own names, in float64
    dtype: torch.dtype = torch.float64  # in which it ran
    crash: str | None = None  # of a batch in float64
