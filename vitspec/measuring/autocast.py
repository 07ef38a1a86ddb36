"""Mixed precision: float32 weights, with the products in 16 bits."""

from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from vitspec.compat import full_float32
from vitspec.measuring.case import ModelCase, Outputs
from vitspec.measuring.precision import images_in, rms_error
from vitspec.measuring.verification import bound_outputs
from vitspec.results import Location
from vitspec.tracing.watcher import not_finite, noticing
from vitspec.tracing.weights import Weights, cast

SHARPENING = 10.0  # on both q and k. Drawn weights give logits of about 0.3, so these are of about 30


@dataclass(frozen=True)
class Mixed:
    outputs: Outputs
    connected: frozenset[str] | None  # the tensors that get a finite gradient; None if no backward pass was made


def under_autocast(model: ModelCase, trains: bool = False) -> Mixed:
    """In bfloat16, with gradients on. A large model is spared the backward pass, which a CPU may take minutes over."""
    device, images, connected = model.settings.device, images_in(model, torch.float32), None
    weights, when = cast(model.weights, torch.float32, device), f"under bfloat16 autocast{' in train mode' * trains}"
    with model.running(weights, when, () if trains else None), full_float32():
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            outputs = model.call(images)
        if model.is_small and (sums := [one.float().square().sum() for one in outputs.values() if one.requires_grad]):
            torch.stack(sums).sum().backward()
            leaves = ((name, one) for name, one in model.contents.tensors.items() if one.is_leaf)
            connected = frozenset(name for name, one in leaves if one.grad is not None and one.grad.isfinite().all())
    return Mixed({name: one.detach() for name, one in outputs.items()}, connected)


@torch.no_grad()
def errors_with_large_logits(model: ModelCase) -> tuple[float, float]:
    """Under float16 autocast, the model's and the reference's."""
    device, weights, images = model.settings.device, _sharpened(model), images_in(model, torch.float32)
    exact = model.by_image(model.run(images.cpu().double(), "with large logits", weights), len(images))
    half = torch.autocast(torch.device(device).type, torch.float16)
    with model.running(cast(weights, torch.float32, device), "under float16 autocast"), torch.no_grad(), half:
        actual = model.by_image(model.call(images), len(images))
    reference = model.reference(weights).to(device, torch.float32)
    with half:
        expected = bound_outputs(model.recovery.outputs, reference.stages(images))
    return rms_error(actual, exact), rms_error(expected, exact)


def overflows_at(model: ModelCase) -> Location | None:
    """The first line that gives NaN or infinity in that run."""
    device, images = model.settings.device, images_in(model, torch.float32)
    running = model.running(cast(_sharpened(model), torch.float32, device), "under float16 autocast")
    with (
        running,
        torch.no_grad(),
        torch.autocast(torch.device(device).type, torch.float16),
        noticing(not_finite) as seen,
    ):
        model.call(images)
    return seen[0][1] if seen else None


def parts_at(model: ModelCase) -> Location | None:
    """The first line at which a run under autocast takes another way than one without."""
    device, images, runs = model.settings.device, images_in(model, torch.float32), []
    for enabled in (False, True):
        running = model.running(cast(model.weights, torch.float32, device), "under autocast")
        with (
            running,
            torch.autocast(torch.device(device).type, torch.bfloat16, enabled),
            noticing(lambda *_: 1) as seen,
        ):
            model.call(images)
        runs.append([line for line, _ in groupby(line for _, line in seen)])
    return next((theirs for ours, theirs in zip(*runs, strict=False) if ours != theirs), model.trace.downcast_at)


def _sharpened(model: ModelCase) -> Weights:
    factors: dict[str, Tensor] = {}
    for role, source in model.recovery.weights.items():
        for piece in source.pieces if role.endswith(("attn.query.weight", "attn.key.weight")) else ():
            if isinstance(piece.origin, str):
                factor = factors.setdefault(piece.origin, torch.ones(model.weights[piece.origin].shape).double())
                factor.view(-1)[piece.index[piece.index >= 0]] = SHARPENING
    return model.weights | {name: model.weights[name] * factor for name, factor in factors.items()}
