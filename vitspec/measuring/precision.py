"""The rounding error of a model, and of its reference, in low precision."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitspec.compat import full_float32
from vitspec.measuring.batch import batch
from vitspec.measuring.case import ModelCase, Outputs
from vitspec.measuring.verification import bound_outputs
from vitspec.naming import dtype_name
from vitspec.outcome import Crash
from vitspec.tracing.drawn_weights import cast

KERNELS = (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
_NO_KERNEL = ("No available kernel", "No viable backend")  # torch raises a plain RuntimeError for these


def dtypes(model: ModelCase) -> dict[str, torch.dtype]:
    on_cpu = {"float32": torch.float32, "bfloat16": torch.bfloat16}
    if traits := model.built.traits:
        return {name: dtype for name, dtype in on_cpu.items() if dtype in traits.dtypes}
    return on_cpu if model.settings.device == "cpu" else on_cpu | {"float16": torch.float16}


def own_error(model: ModelCase, dtype: torch.dtype, kernel: SDPBackend | None = None) -> float:
    device, name, images = model.settings.device, dtype_name(dtype), images_in(model, dtype)
    chosen = sdpa_kernel(kernel) if kernel else nullcontext()
    running = model.running(cast(model.weights, dtype, device), f"in {name} on {device}")
    with running, torch.no_grad(), chosen, full_float32():
        actual = model.call(images)
    return error_of(model, model.by_image(actual, len(images)))


def error_on_kernel(model: ModelCase, dtype: torch.dtype, kernel: SDPBackend) -> float | None:
    """None if the kernel does not take this dtype and size, or if no kernel does."""
    try:
        return own_error(model, dtype, kernel)
    except Crash as crash:
        if kernel is SDPBackend.MATH or any(text in str(crash) for text in _NO_KERNEL):
            return None
        raise


@torch.no_grad()
def reference_error(model: ModelCase, dtype: torch.dtype) -> float:
    with full_float32():
        stages = model.reference(model.weights).to(model.settings.device, dtype).stages(images_in(model, dtype))
    return error_of(model, bound_outputs(model.recovery.outputs, stages))


def images_in(model: ModelCase, dtype: torch.dtype) -> Tensor:
    return model.images(model.cheap_batch).to(model.settings.device, dtype)


def error_of(model: ModelCase, outputs: Outputs) -> float:
    """Of the outputs for the first images of the batch, against float64."""
    return rms_error(outputs, {name: one[: len(outputs[name])] for name, one in model.study(batch).outputs.items()})


def rms_error(outputs: Outputs, exact: Outputs) -> float:
    """Luck moves a root mean square less than a maximum."""
    errors = torch.stack([(outputs[name].cpu().double() - exact[name]).norm() / exact[name].norm() for name in exact])
    return float(errors.max().nan_to_num(float("inf")))
