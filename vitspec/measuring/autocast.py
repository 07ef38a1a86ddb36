"""Mixed precision: float32 weights, with the products in 16 bits."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitspec.compat import full_float32
from vitspec.measuring.case import ModelCase, Outputs
from vitspec.measuring.precision import images_in
from vitspec.measuring.verification import bound_outputs
from vitspec.numerics import rms_error
from vitspec.results import Location
from vitspec.running.runner import Run, Session
from vitspec.torch_private import Mode, Operator, base_name, written_by
from vitspec.tracing.drawn_weights import Weights
from vitspec.tracing.graph import substitute
from vitspec.tracing.watcher import not_finite, noticing

SHARPENING = 10.0  # on both q and k. Drawn weights give logits of about 0.3, so these are of about 30
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
# torch's autocast gives these float32 or one dtype on CUDA, and leaves some of them as they are on a CPU.
_CAST_ON_A_GPU = {
    *("tensordot", "dot", "vdot", "bilinear", "addcmul", "addcdiv", "index_put", "scatter_add", "mv", "addmv", "addr"),
    *("layer_norm", "rms_norm", "group_norm", "softmax", "log_softmax", "sum", "cumsum", "norm", "normalize"),
    *("exp", "log", "pow", "rsqrt", "reciprocal", "logsumexp", "interpolate"),
}


@dataclass(frozen=True)
class Mixed:
    outputs: Outputs
    connected: frozenset[str]  # the tensors that get a finite gradient


class _AsOnAGpu(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _CAST_ON_A_GPU:
            args = [one.float() if isinstance(one, Tensor) and one.is_floating_point() else one for one in args]
        return func(*args, **kwargs or {})


class _ProductsInFloat32(Mode):
    """Give 16-bit products as a GPU does: summed in float32, and rounded once. Many a CPU takes minutes over them."""

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtypes = {argument.dtype for argument in args if isinstance(argument, Tensor)}
        if base_name(op) not in _PRODUCTS or dtypes not in ({torch.bfloat16}, {torch.float16}):
            return op(*args, **kwargs or {})
        if written_by(op, args, kwargs or {}):
            return op(*args, **kwargs or {})
        (dtype,) = dtypes
        result = op(*substitute(args, Tensor.float, Tensor), **kwargs or {})
        return substitute(result, lambda tensor: tensor.to(dtype), Tensor)


def _mixed(model: ModelCase, dtype: torch.dtype | None, when: str, weights: Weights) -> Run:
    return Run(model.images(model.batch), when, weights, torch.float32, autocast=dtype, device=model.settings.device)


@contextmanager
def _session(model: ModelCase, run: Run) -> Iterator[Session]:
    with model.session(run) as session, full_float32(), _products(model):
        yield session


def _products(model: ModelCase) -> AbstractContextManager[Any]:
    return nullcontext() if model.is_small or model.settings.device != "cpu" else _ProductsInFloat32()


def _outputs(session: Session) -> Outputs:
    """Call the model. A crash that comes of the CPU's shorter lists of operators is no crash."""
    if torch.device(session.run.device).type == "cpu":
        with suppress(RuntimeError):
            return session.call()
    with _AsOnAGpu():
        return session.call()


def under_autocast(model: ModelCase, eval_modules: Collection[str] | None = None) -> Mixed:
    """In bfloat16, forwards and backwards. With `eval_modules`, all other modules are in train mode."""
    is_finite: dict[str, bool] = {}

    def take(name: str, gradient: Tensor) -> None:
        is_finite[name] = is_finite.get(name, True) and bool(gradient.isfinite().all())

    run = _mixed(model, torch.bfloat16, "under bfloat16 autocast", model.weights)
    if eval_modules is not None:
        run = replace(run, when="under bfloat16 autocast in train mode", train=True, eval_modules=eval_modules)
    with _session(model, run) as session, model.contents.taking_gradients(take):
        outputs = _outputs(session)
        session.backward([output.float().square().sum() for output in outputs.values() if output.requires_grad])
    connected = frozenset(name for name in is_finite if is_finite[name])
    return Mixed({name: output.detach() for name, output in outputs.items()}, connected)


@torch.no_grad()
def errors_with_large_logits(model: ModelCase) -> tuple[float, float]:
    """Under float16 autocast, the model's and the reference's."""
    device, weights, images = model.settings.device, _sharpened(model), images_in(model, torch.float32)
    exact = model.run(model.images(model.batch), "with large logits", weights=weights, grad=False)
    exact = model.by_image(exact, len(images))
    with _session(model, _with_large_logits(model, weights)) as session:
        actual = _outputs(session)
    reference = model.reference(weights).to(device, torch.float32)
    with torch.autocast(torch.device(device).type, torch.float16, cache_enabled=False), _products(model):
        expected = bound_outputs(model.recovery.outputs, reference.stages(images))
    return rms_error(model.by_image(actual, len(images)), exact), rms_error(expected, exact)


def overflows_at(model: ModelCase) -> Location | None:
    """The first line that gives NaN or infinity in that run."""
    with _session(model, _with_large_logits(model, _sharpened(model))) as session, noticing(not_finite) as seen:
        _outputs(session)
    return seen[0][1] if seen else None


def parts_at(model: ModelCase) -> Location | None:
    """The first line at which a run under autocast takes another way than one without."""
    runs = []
    for dtype in (None, torch.bfloat16):
        run = _mixed(model, dtype, "under autocast", model.weights)
        with _session(model, run) as session, noticing(lambda *_: True) as seen:
            _outputs(session)
        runs.append([line for line, _ in groupby(line for _, line in seen)])
    return next((theirs for ours, theirs in zip(*runs, strict=False) if ours != theirs), model.trace.downcast_at)


def _with_large_logits(model: ModelCase, weights: Weights) -> Run:
    return replace(_mixed(model, torch.float16, "under float16 autocast", weights), grad=False)


def _sharpened(model: ModelCase) -> Weights:
    factors: dict[str, Tensor] = {}
    for role, source in model.recovery.weights.items():
        for piece in source.pieces if role.endswith(("attn.query.weight", "attn.key.weight")) else ():
            if isinstance(piece.origin, str):
                factor = factors.setdefault(piece.origin, torch.ones(model.weights[piece.origin].shape))
                factor.view(-1)[piece.index[piece.index >= 0]] = SHARPENING
    return model.weights | {name: model.weights[name] * factor for name, factor in factors.items()}
