"""The rounding error of a model, and of its reference, in low precision."""

from contextlib import nullcontext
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
from vitspec.outcome import Crash
from vitspec.recovery.views import relative_error
from vitspec.results import Location
from vitspec.torch_private import Operator
from vitspec.tracing.drawn_weights import cast
from vitspec.tracing.watcher import noticing

KERNELS = (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
_NO_KERNEL = ("No available kernel", "No viable backend")  # torch raises a plain RuntimeError for these
_FAR = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # beyond the rounding of a few operators


def dtypes(model: ModelCase) -> dict[str, torch.dtype]:
    on_cpu = {"float32": torch.float32, "bfloat16": torch.bfloat16}
    if traits := model.built.traits:
        return {name: dtype for name, dtype in on_cpu.items() if dtype in traits.dtypes}
    return on_cpu if model.settings.device == "cpu" else on_cpu | {"float16": torch.float16}


def own_error(model: ModelCase, dtype: torch.dtype, device: str, kernel: SDPBackend | None = None) -> float:
    with sdpa_kernel(kernel) if kernel else nullcontext():
        return error_of(model, model.by_image(_outputs(model, dtype, device), model.batch))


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
    with full_float32(), noticing(lambda *_: allows_tf32() or None) as seen:
        _outputs(model, torch.float32, model.settings.device)
    return bool(seen)


def device_departs_at(model: ModelCase, dtype: torch.dtype) -> Location | None:
    """The first line whose result on the device is far from what it gives on the CPU."""

    def notice(op: Operator, _: Any, result: Any) -> Tensor | None:
        first = result[0] if isinstance(result, tuple | list) and result else result
        return first if isinstance(first, Tensor) and first.is_floating_point() and not op.is_view else None

    last_results = []
    for device in ("cpu", model.settings.device):
        with noticing(notice) as seen:
            _outputs(model, dtype, device)
        # Kernels differ between devices, so only what each line ends with can be compared.
        last_results.append([list(results)[-1] for line, results in groupby(seen, lambda pair: pair[1]) if line])
    on_cpu: dict[Location | None, Tensor] = {}
    for result, line in last_results[0]:
        on_cpu.setdefault(line, result)
    for result, line in last_results[1]:
        expected = on_cpu.pop(line, None)
        is_comparable = expected is not None and expected.shape == result.shape
        if is_comparable and relative_error(result.cpu().double(), expected.double()) > _FAR[dtype]:  # type: ignore[union-attr]
            return line
    return None


def _outputs(model: ModelCase, dtype: torch.dtype, device: str) -> Outputs:
    running = model.running(cast(model.weights, dtype), f"in {dtype_name(dtype)} on {device}", device=device)
    images = model.images(model.batch).to(device, dtype)
    with running, torch.no_grad(), full_float32():
        return model.call(images)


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


def rms_error(outputs: Outputs, exact: Outputs) -> float:
    """Luck moves a root mean square less than a maximum."""
    errors = torch.stack([(outputs[name].cpu().double() - exact[name]).norm() / exact[name].norm() for name in exact])
    return float(errors.max().nan_to_num(float("inf")))
