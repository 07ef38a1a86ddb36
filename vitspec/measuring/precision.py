"""The rounding error of a model, and of its reference, in low precision."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitspec.compat import allows_tf32, full_float32
from vitspec.measuring.batch import batch
from vitspec.measuring.case import ModelCase, Outputs
from vitspec.measuring.verification import bound_outputs
from vitspec.naming import dtype_name
from vitspec.numerics import rms_error
from vitspec.outcome import Crash
from vitspec.recovery.views import relative_error
from vitspec.results import Location
from vitspec.running.runner import Run, Session
from vitspec.torch_private import Operator
from vitspec.tracing.watcher import first_result

KERNELS = (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
_NO_KERNEL = ("No available kernel", "No viable backend")  # torch raises a plain RuntimeError for these
_FAR = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # beyond the rounding of a few operators


def dtypes(model: ModelCase) -> dict[str, torch.dtype]:
    on_cpu = {"float32": torch.float32, "bfloat16": torch.bfloat16}
    if traits := model.built.traits:
        return {name: dtype for name, dtype in on_cpu.items() if dtype in traits.dtypes}
    return on_cpu if model.settings.device == "cpu" else on_cpu | {"float16": torch.float16}


def own_error(model: ModelCase, dtype: torch.dtype, device: str, kernel: SDPBackend | None = None) -> float:
    with _session(model, dtype, device) as session, sdpa_kernel(kernel) if kernel else nullcontext():
        outputs = session.call()
    return error_of(model, model.by_image(outputs, model.batch))


def error_on_kernel(model: ModelCase, dtype: torch.dtype, kernel: SDPBackend | None) -> float | None:
    """None if the kernel does not take this dtype and size."""
    try:
        return own_error(model, dtype, model.settings.device, kernel)
    except Crash as crash:
        if kernel and any(text in str(crash) for text in _NO_KERNEL):
            return None
        raise


def asks_for_tf32(model: ModelCase) -> bool:
    """Whether the model itself switches TF32 on for some operator, as `torch.backends.cudnn.flags` does by default."""
    with _session(model, torch.float32, model.settings.device) as session:
        _, seen = session.watch(lambda *_: allows_tf32() or None)
    return bool(seen)


def device_departs_at(model: ModelCase, dtype: torch.dtype) -> Location | None:
    """The first line whose result on the device is far from the CPU's, or the one before, if the CPU skips that."""
    on_cpu, previous = _results_by_line(model, dtype, "cpu"), None
    for line, result in _results_by_line(model, dtype, model.settings.device).items():
        expected = on_cpu.get(line)
        if expected is not None and expected.shape == result.shape and relative_error(result, expected) > _FAR[dtype]:
            return previous if previous and previous not in on_cpu else line
        previous = line
    return None


def _results_by_line(model: ModelCase, dtype: torch.dtype, device: str) -> dict[Location, Tensor]:
    """What each line ends with when it first runs. Within a line, the kernels differ between devices."""

    def notice(op: Operator, _: Any, result: Any) -> Tensor | None:
        first = first_result(result)
        return first if first is not None and first.is_floating_point() and not op.is_view else None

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
    with full_float32():
        stages = model.reference(model.weights).to(model.settings.device, dtype).stages(images_in(model, dtype))
    return error_of(model, bound_outputs(model.recovery.outputs, stages))


def images_in(model: ModelCase, dtype: torch.dtype) -> Tensor:
    return model.images(model.batch).to(model.settings.device, dtype)


def error_of(model: ModelCase, outputs: Outputs) -> float:
    """Of the outputs for the first images of the batch, against float64."""
    return rms_error(outputs, {name: one[: len(outputs[name])] for name, one in model.study(batch).outputs.items()})
