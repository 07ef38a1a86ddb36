"""The conditions under which people run a model, each of which may take it down another route."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from itertools import product

import torch
from torch import Tensor

from vitspec.measuring.case import ModelCase
from vitspec.naming import dtype_name
from vitspec.running.runner import Run
from vitspec.tracing.drawn_weights import copied


class Gradients(Enum):
    ON = ""
    OFF = "under no_grad"
    INFERENCE = "under inference_mode"


@dataclass(frozen=True)
class Condition:
    """One way to call a model. The default is the one in which it is compared with the reference."""

    dtype: torch.dtype = torch.float64
    autocast: bool = False  # the weights and the images are then in float32
    gradients: Gradients = Gradients.ON
    train: bool = False
    is_single: bool = False  # one image, and not a batch
    device: str = "cpu"

    def __str__(self) -> str:
        """Name what sets it apart, as in "in bfloat16, under no_grad, on one image"."""
        words = []
        if self.device != "cpu":
            words.append(f"on {self.device}")
        if self.autocast:
            words.append(f"under {dtype_name(self.dtype)} autocast")
        elif self.dtype is not torch.float64:
            words.append(f"in {dtype_name(self.dtype)}")
        if self.train:
            words.append("in train mode")
        if self.gradients.value:
            words.append(self.gradients.value)
        if self.is_single:
            words.append("on one image")
        return ", ".join(words) or "in float64"

    @property
    def in_float64(self) -> "Condition":
        """The same mode and batch, in float64 and with gradients."""
        return Condition(train=self.train, is_single=self.is_single)

    def simpler(self) -> Iterator["Condition"]:
        """Yield the conditions that lack one of the things which set this one apart."""
        others = [
            replace(self, device="cpu"),
            replace(self, dtype=torch.float64, autocast=False, device="cpu"),
            replace(self, dtype=torch.float32, autocast=False) if self.dtype is not torch.float64 else self,
            replace(self, autocast=False),
            replace(self, train=False),
            replace(self, gradients=Gradients.ON),
            replace(self, gradients=Gradients.OFF) if self.gradients is Gradients.INFERENCE else self,
            replace(self, is_single=False),
        ]
        return (other for other in others if other != self)

    def images(self, model: ModelCase) -> Tensor:
        return model.images(1 if self.is_single else model.batch)

    def run(self, model: ModelCase, eval_modules: Collection[str]) -> Run:
        """Describe the call, on drawn weights. In train mode, `eval_modules` stay in eval mode."""
        # Any other dtype gets copies anyway. Without gradients, torch lets a model write to its weights.
        is_shared = self.dtype is torch.float64 and self.gradients is not Gradients.ON
        weights = copied(model.weights) if is_shared and model.is_small else model.weights
        return Run(
            self.images(model),
            str(self),
            weights,
            torch.float32 if self.autocast else self.dtype,
            autocast=self.dtype if self.autocast else None,
            device=self.device,
            train=self.train,
            eval_modules=eval_modules,
            grad=self.gradients is Gradients.ON,
            inference=self.gradients is Gradients.INFERENCE,
            mean_dropout=False,
        )


_PRECISIONS = (
    (torch.float32, False),
    (torch.bfloat16, False),
    (torch.float16, False),
    (torch.bfloat16, True),
    (torch.float16, True),
)
# inference_mode comes last, so that it is never the first to fill a cache that outlives the model.
_MODES = (
    (False, Gradients.ON),
    (True, Gradients.ON),
    (False, Gradients.OFF),
    (True, Gradients.OFF),
    (False, Gradients.INFERENCE),
)
TRAIN = Condition(train=True)


def every_condition(device: str) -> Iterator[Condition]:
    """Yield each precision in each mode, on a batch and on one image. An accelerator is taken in eval mode."""
    yield TRAIN
    for (train, gradients), (dtype, autocast), is_single in product(_MODES, _PRECISIONS, (False, True)):
        yield Condition(dtype, autocast, gradients, train, is_single)
    if device != "cpu":
        for (dtype, autocast), gradients in product(_PRECISIONS, Gradients):
            yield Condition(dtype, autocast, gradients, device=device)


def usual_conditions(device: str) -> Iterator[Condition]:
    """Yield the ways in which most models are trained, validated and served."""
    yield TRAIN
    yield Condition(torch.bfloat16, autocast=True, train=True)
    yield Condition(torch.float32, gradients=Gradients.OFF)
    yield Condition(torch.bfloat16, gradients=Gradients.INFERENCE)
    if device != "cpu":
        yield Condition(torch.bfloat16, gradients=Gradients.OFF, device=device)
