"""Mixed precision: float32 weights, with the products in 16 bits."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitspec.compat import full_float32
from vitspec.measuring.case import ModelCase, Outputs
from vitspec.measuring.precision import images_in, rms_error
from vitspec.measuring.verification import bound_outputs
from vitspec.results import Location
from vitspec.tracing.drawn_weights import Weights, cast
from vitspec.tracing.watcher import not_finite, noticing

SHARPENING = 10.0  # on both q and k. Drawn weights give logits of about 0.3, so these are of about 30
# torch's autocast gives these float32 or one dtype on CUDA, and leaves some of them as they are on a CPU.
_CAST_ON_A_GPU = {
    *("tensordot", "dot", "vdot", "bilinear", "addcmul", "addcdiv", "index_put", "scatter_add", "mv", "addmv", "addr"),
    *("layer_norm", "rms_norm", "group_norm", "softmax", "log_softmax", "sum", "cumsum", "norm", "normalize"),
    *("exp", "log", "pow", "rsqrt", "reciprocal", "logsumexp", "interpolate"),
}


@dataclass(frozen=True)
class Mixed:
    outputs: Outputs
    connected: frozenset[str] | None  # the tensors that get a finite gradient; None if no backward pass was made


class _AsOnAGpu(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _CAST_ON_A_GPU:
            args = [one.float() if isinstance(one, Tensor) and one.is_floating_point() else one for one in args]
        return func(*args, **kwargs or {})


def _outputs(model: ModelCase, images: Tensor, dtype: torch.dtype) -> Outputs:
    """To be called while the model runs. A crash that comes of the CPU's shorter lists of operators is no crash."""
    device = torch.device(model.settings.device).type
    with torch.autocast(device, dtype):
        with suppress(*[RuntimeError] * (device == "cpu")):
            return model.call(images)
        with _AsOnAGpu():
            return model.call(images)


def under_autocast(model: ModelCase, trains: bool = False) -> Mixed:
    """In bfloat16, with gradients on. A large model is spared the backward pass, which a CPU may take minutes over."""
    images, connected = images_in(model, torch.float32), None
    weights = cast(model.weights, torch.float32, model.settings.device)
    when = f"under bfloat16 autocast{' in train mode' * trains}"
    with model.running(weights, when, () if trains else None), full_float32():
        outputs = _outputs(model, images, torch.bfloat16)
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
    with model.running(cast(weights, torch.float32, device), "under float16 autocast"), torch.no_grad():
        actual = _outputs(model, images, torch.float16)
    reference = model.reference(weights).to(device, torch.float32)
    with torch.autocast(torch.device(device).type, torch.float16, cache_enabled=False):
        expected = bound_outputs(model.recovery.outputs, reference.stages(images))
    return rms_error(model.by_image(actual, len(images)), exact), rms_error(expected, exact)


def overflows_at(model: ModelCase) -> Location | None:
    """The first line that gives NaN or infinity in that run."""
    images, weights = images_in(model, torch.float32), cast(_sharpened(model), torch.float32, model.settings.device)
    with model.running(weights, "under float16 autocast"), torch.no_grad(), noticing(not_finite) as seen:
        _outputs(model, images, torch.float16)
    return seen[0][1] if seen else None


def parts_at(model: ModelCase) -> Location | None:
    """The first line at which a run under autocast takes another way than one without."""
    images, weights = images_in(model, torch.float32), cast(model.weights, torch.float32, model.settings.device)
    runs = []
    for call in (model.call, lambda images: _outputs(model, images, torch.bfloat16)):
        with model.running(weights, "under autocast"), noticing(lambda *_: True) as seen:
            call(images)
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
