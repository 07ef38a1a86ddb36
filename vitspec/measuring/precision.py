"""Rounding errors in low precision, the model's and the reference's: on each kernel, under autocast, and in angles."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from vitspec.compat import allows_tf32, full_float32
from vitspec.measuring.batch import batch
from vitspec.measuring.case import ModelCase
from vitspec.measuring.verification import bound_outputs
from vitspec.naming import dtype_name
from vitspec.numerics import Outputs, largest, relative_error, rms_error
from vitspec.outcome import Crash
from vitspec.results import Location
from vitspec.running.runner import Run, Session
from vitspec.torch_private import Mode, Operator, base_name, written_by
from vitspec.tracing.drawn_weights import DrawnWeights
from vitspec.tracing.graph import substitute
from vitspec.tracing.watcher import first_result, not_finite, noticing

KERNELS = (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
_NO_KERNEL = ("No available kernel", "No viable backend")  # torch raises a plain RuntimeError for these
_FAR = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # beyond the rounding of a few operators

SHARPENING = 10.0  # on both q and k. Drawn weights give logits of about 0.3, so these are of about 30
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
# torch's autocast gives these float32 or one dtype on CUDA, and leaves some of them as they are on a CPU.
_CAST_ON_A_GPU = {
    *("tensordot", "dot", "vdot", "bilinear", "addcmul", "addcdiv", "index_put", "scatter_add", "mv", "addmv", "addr"),
    *("layer_norm", "rms_norm", "group_norm", "softmax", "log_softmax", "sum", "cumsum", "norm", "normalize"),
    *("exp", "log", "pow", "rsqrt", "reciprocal", "logsumexp", "interpolate"),
}
_CAST_ONLY_ON_A_CPU = {"cat", "concat", "stack", "index_copy"}  # where they refuse the other 16-bit dtype


def dtypes(model: ModelCase) -> dict[str, torch.dtype]:
    """Return the dtypes below float64 that the model can be run in, by name."""
    on_cpu = {"float32": torch.float32, "bfloat16": torch.bfloat16}
    traits = model.built.traits
    if traits:
        return {name: dtype for name, dtype in on_cpu.items() if dtype in traits.dtypes}
    if model.settings.device == "cpu":
        return on_cpu
    return on_cpu | {"float16": torch.float16}


def own_error(model: ModelCase, dtype: torch.dtype, device: str, kernel: SDPBackend | None = None) -> float:
    """Return the model's error in `dtype` on a device, against its own result in float64."""
    with _session(model, dtype, device) as session, sdpa_kernel(kernel) if kernel else nullcontext():
        outputs = session.call()
    return error_of(model, model.by_image(outputs, model.batch))


def error_on_kernel(model: ModelCase, dtype: torch.dtype, kernel: SDPBackend | None) -> float | None:
    """Return the error on one attention kernel of the device, or None if that does not take this dtype and size."""
    try:
        return own_error(model, dtype, model.settings.device, kernel)
    except Crash as crash:
        if kernel and any(text in str(crash) for text in _NO_KERNEL):
            return None
        raise


def asks_for_tf32(model: ModelCase) -> bool:
    """Tell whether the model itself switches TF32 on anywhere, as `torch.backends.cudnn.flags` does by default."""
    with _session(model, torch.float32, model.settings.device) as session:
        _, seen = session.watch(lambda *_: allows_tf32() or None)
    return bool(seen)


def device_departs_at(model: ModelCase, dtype: torch.dtype) -> Location | None:
    """Find the first line whose result on the device is far from the CPU's, or the one before if the CPU skips it."""
    on_cpu, previous = _results_by_line(model, dtype, "cpu"), None
    for line, result in _results_by_line(model, dtype, model.settings.device).items():
        expected = on_cpu.get(line)
        if expected is not None and expected.shape == result.shape and relative_error(result, expected) > _FAR[dtype]:
            return previous if previous and previous not in on_cpu else line
        previous = line
    return None


def _results_by_line(model: ModelCase, dtype: torch.dtype, device: str) -> dict[Location, Tensor]:
    """Return what each line ends with when it first runs. Within a line, the kernels differ between devices."""

    def notice(op: Operator, _: Any, result: Any) -> Tensor | None:
        first = first_result(result)
        if first is None or not first.is_floating_point() or op.is_view:
            return None
        return first

    with _session(model, dtype, device) as session:
        _, seen = session.watch(notice)
    results: dict[Location, Tensor] = {}
    for line, run in groupby(seen, lambda pair: pair[1]):
        if line and line not in results:
            results[line] = list(run)[-1][0].cpu().double()
    return results


@contextmanager
def _session(model: ModelCase, dtype: torch.dtype, device: str) -> Iterator[Session]:
    when = f"in {dtype_name(dtype)} on {device}"
    run = Run(model.images(model.batch), when, model.weights, dtype, device=device, grad=False)
    with model.session(run) as session, full_float32():
        yield session


@torch.no_grad()
def reference_error(model: ModelCase, dtype: torch.dtype) -> float:
    """Return the reference's error in `dtype`, on the model's weights and device."""
    with full_float32():
        stages = model.reference(model.weights).to(model.settings.device, dtype).stages(images_in(model, dtype))
    return error_of(model, bound_outputs(model.recovery.outputs, stages))


def images_in(model: ModelCase, dtype: torch.dtype) -> Tensor:
    return model.images(model.batch).to(model.settings.device, dtype)


def error_of(model: ModelCase, outputs: Outputs) -> float:
    """Return the error of the outputs of the batch, by image, against the model's own in float64."""
    return rms_error(outputs, model.study(batch).outputs)


@dataclass(frozen=True)
class Mixed:
    """What a run under autocast gives."""

    outputs: Outputs
    connected: frozenset[str]  # the tensors that get a finite gradient


class _AsOnAGpu(TorchFunctionMode):
    """Give float32 to the functions that autocast gives it to on CUDA, and leave alone those that it leaves."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _CAST_ONLY_ON_A_CPU:
            with torch.autocast("cpu", enabled=False):
                return func(*args, **kwargs or {})
        if name in _CAST_ON_A_GPU:
            args = [_in_float32(argument) for argument in args]
        return func(*args, **kwargs or {})


def _in_float32(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.is_floating_point():
        return argument.float()
    return argument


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


def _mixed(model: ModelCase, dtype: torch.dtype | None, when: str, weights: DrawnWeights) -> Run:
    return Run(model.images(model.batch), when, weights, torch.float32, autocast=dtype, device=model.settings.device)


@contextmanager
def _mixed_session(model: ModelCase, run: Run) -> Iterator[Session]:
    with model.session(run) as session, full_float32(), products(model):
        yield session


def products(model: ModelCase) -> AbstractContextManager[Any]:
    """Return the mode in which a large model's 16-bit products take no longer on a CPU than those in float32."""
    if model.is_small or model.settings.device != "cpu":
        return nullcontext()
    return _ProductsInFloat32()


@contextmanager
def as_on_a_gpu(model: ModelCase) -> Iterator[None]:
    """Let autocast on the CPU cast for all the operators that it does on a GPU."""
    with products(model), _AsOnAGpu():
        yield


def _outputs(session: Session) -> Outputs:
    """Call the model. A crash that comes of the CPU's shorter lists of operators is no crash."""
    if torch.device(session.run.device).type == "cpu":
        with suppress(RuntimeError):
            return session.call()
    with _AsOnAGpu():
        return session.call()


def under_autocast(model: ModelCase, eval_modules: Collection[str] | None = None) -> Mixed:
    """Run forwards and backwards under bfloat16 autocast. With `eval_modules`, all others are in train mode."""
    is_finite: dict[str, bool] = {}

    def take(name: str, gradient: Tensor) -> None:
        is_finite[name] = is_finite.get(name, True) and bool(gradient.isfinite().all())

    run = _mixed(model, torch.bfloat16, "under bfloat16 autocast", model.weights)
    if eval_modules is not None:
        run = replace(run, when="under bfloat16 autocast in train mode", train=True, eval_modules=eval_modules)
    with _mixed_session(model, run) as session, model.contents.taking_gradients(take):
        outputs = _outputs(session)
        session.backward([output.float().square().sum() for output in outputs.values() if output.requires_grad])
    connected = frozenset(name for name in is_finite if is_finite[name])
    return Mixed({name: output.detach() for name, output in outputs.items()}, connected)


@torch.no_grad()
def errors_with_large_logits(model: ModelCase) -> tuple[float, float]:
    """Return the model's and the reference's error under float16 autocast, on weights that give large logits."""
    device, weights, images = model.settings.device, _sharpened(model), images_in(model, torch.float32)
    exact = model.run(model.images(model.batch), "with large logits", weights=weights, grad=False)
    exact = model.by_image(exact, len(images))
    with _mixed_session(model, _with_large_logits(model, weights)) as session:
        actual = _outputs(session)
    reference = model.reference(weights).to(device, torch.float32)
    with torch.autocast(torch.device(device).type, torch.float16, cache_enabled=False), products(model):
        expected = bound_outputs(model.recovery.outputs, reference.stages(images))
    return rms_error(model.by_image(actual, len(images)), exact), rms_error(expected, exact)


def float16_overflows_at(model: ModelCase) -> Location | None:
    """Find the first line that gives NaN or infinity under float16 autocast with large logits."""
    with _mixed_session(model, _with_large_logits(model, _sharpened(model))) as session, noticing(not_finite) as seen:
        _outputs(session)
    return seen[0][1] if seen else None


def _with_large_logits(model: ModelCase, weights: DrawnWeights) -> Run:
    return replace(_mixed(model, torch.float16, "under float16 autocast", weights), grad=False)


def _sharpened(model: ModelCase) -> DrawnWeights:
    """Return the drawn weights, with the elements that make queries and keys scaled up."""
    factors: dict[str, Tensor] = {}
    for role, source in model.recovery.weights.items():
        if not role.endswith(("attn.query.weight", "attn.key.weight")):
            continue
        for piece in source.pieces:
            if isinstance(piece.origin, str):
                factor = factors.setdefault(piece.origin, torch.ones(model.weights[piece.origin].shape))
                factor.view(-1)[piece.index[piece.index >= 0]] = SHARPENING
    return model.weights | {name: model.weights[name] * factor for name, factor in factors.items()}


@dataclass(frozen=True)
class Angles:
    error: float  # in radians, at worst
    location: Location | None
    made_real: tuple[str, ...]  # the complex tensors of which the cast has left the real part alone


def angles_in_bfloat16(model: ModelCase) -> Angles:
    """Measure what `.to(torch.bfloat16)` does to the angles of rotary positions.

    The model's own `to` makes the cast, since it may keep some tensors as they are.
    """
    complex_buffers = [name for name, buffer in model.built.model.named_buffers() if buffer.is_complex()]
    exact, _ = _angles(model, torch.float32, ())
    rounded, made_real = _angles(model, torch.bfloat16, complex_buffers)
    errors = []
    for (ours, line), (theirs, _) in zip(rounded, exact, strict=False):
        if ours.shape == theirs.shape and ours.numel():
            errors.append((largest(ours - theirs), line))
    error, location = max(errors, key=lambda pair: pair[0], default=(0.0, None))
    return Angles(error, location, made_real)


def _angles(
    model: ModelCase, dtype: torch.dtype, complex_buffers: Sequence[str]
) -> tuple[list[tuple[Tensor, Location | None]], tuple[str, ...]]:
    """Return the angles of each sin, cos and polar with its line, and the buffers that the cast has made real."""

    def notice(op: Operator, args: Any, _: Any) -> Tensor | None:
        place = {"sin": 0, "cos": 0, "polar": 1}.get(base_name(op))
        return None if place is None else args[place].double()

    module, images = model.built.model, model.images(2 if model.crash_alone else 1)
    with model.session(Run(images, f"after .to({dtype})", grad=False)) as session:
        if dtype != model.contents.like.dtype:
            module.to(dtype)
        made_real = tuple(name for name in complex_buffers if not module.get_buffer(name).is_complex())
        if made_real:
            return [], made_real
        _, seen = session.watch(notice, images.to(model.contents.like.device, dtype))
    return seen, ()
