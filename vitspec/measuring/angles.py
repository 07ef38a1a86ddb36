"""What `.to(torch.bfloat16)` does to the angles of rotary positions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitspec.measuring.case import ModelCase
from vitspec.results import Location
from vitspec.running.runner import Run
from vitspec.torch_private import Operator, base_name


@dataclass(frozen=True)
class Angles:
    error: float  # in radians, at worst
    location: Location | None
    made_real: tuple[str, ...]  # the complex tensors of which the cast has left the real part alone


def angles_in_bfloat16(model: ModelCase) -> Angles:
    """The model's own `to` makes the cast, since it may keep some tensors as they are."""
    module = model.built.model
    turns = [name for name, one in module.named_buffers() if one.is_complex()]
    exact, _ = _angles(model, torch.float32, ())
    rounded, made_real = _angles(model, torch.bfloat16, turns)
    errors = [
        (float((ours - theirs).abs().max()), line)
        for (ours, line), (theirs, _) in zip(rounded, exact, strict=False)
        if ours.shape == theirs.shape and ours.numel()
    ]
    return Angles(*max(errors, key=lambda pair: pair[0], default=(0.0, None)), made_real)


def _angles(
    model: ModelCase, dtype: torch.dtype, turns: Any
) -> tuple[list[tuple[Tensor, Location | None]], tuple[str, ...]]:
    def notice(op: Operator, args: Any, _: Any) -> Tensor | None:
        place = {"sin": 0, "cos": 0, "polar": 1}.get(base_name(op))
        return None if place is None else args[place].double()

    module, images = model.built.model, model.images(2 if model.crash_alone else 1)
    with model.session(Run(images, f"after .to({dtype})", grad=False)) as session:
        if dtype != model.contents.like.dtype:
            module.to(dtype)
        if made_real := tuple(name for name in turns if not module.get_buffer(name).is_complex()):
            return [], made_real
        _, seen = session.watch(notice, images.to(model.contents.like.device, dtype))
    return seen, ()
