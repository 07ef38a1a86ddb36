"""The model's rounding error in low precision, against the reference's own on the same inputs."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitspec.measuring.batch import batch
from vitspec.measuring.case import ModelCase, Outputs
from vitspec.measuring.verification import bound_outputs, verification
from vitspec.outcome import Crash, Outcome, Unverified, broken, held
from vitspec.results import TOLERANCE, Finding
from vitspec.tracing.graph import MEAN_DROPOUT
from vitspec.tracing.weights import cast

CLAUSE = "equivalence.precision"
MULTIPLE = 10.0  # correct models that order their sums differently stay within 3 times the reference's error
KERNELS = (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
NO_KERNEL = ("No available kernel", "No viable backend")


@dataclass(frozen=True)
class Rounding:
    dtype: str
    model: float
    reference: float  # at least half of the dtype's eps, lest a lucky reference set the bar

    def __str__(self) -> str:
        ratio = f", {self.model / self.reference:.0f} times the reference's" if self.is_excessive else ""
        return f"{self.model:.1e} in {self.dtype}{ratio}"

    @property
    def is_excessive(self) -> bool:
        return not self.model <= MULTIPLE * self.reference


def judge(model: ModelCase) -> Outcome:
    model.require_reference()
    if any((stage.error or 0) > TOLERANCE for stage in model.study(verification).stages):
        raise Unverified("The model differs from the reference in float64 already.", None, "equivalence.forward")
    if noisy := next((node for node in model.scope.nodes if node.name == MEAN_DROPOUT), None):
        raise Unverified("Dropout in eval mode hides the rounding error.", noisy.location, "training.eval")
    errors = []
    for dtype in _dtypes(model.settings.device):
        try:
            errors.append(measure(model, dtype))
        except Crash as crash:
            return broken(crash.finding(CLAUSE, "Give new tensors the dtype and device of the input."))
        if errors[-1].is_excessive:
            hint = f"At most {MULTIPLE:g} times is expected. Look for a narrowing cast, or large numbers that cancel."
            return broken(Finding(CLAUSE, f"The error is {errors[-1]}.", hint, model.trace.downcast_at))
    return held(f"The error is {' and '.join(map(str, errors))}, within {MULTIPLE:g} times the reference's.")


def on_each_kernel(model: ModelCase) -> Finding | None:
    """The fused kernels of an accelerator do not take float64, so they are held to the reference's rounding."""
    for dtype in _dtypes(model.settings.device):
        for kernel in KERNELS:
            try:
                error = measure(model, dtype, kernel)
            except Crash as crash:
                # Not every kernel takes every dtype and size; a crash on all of them is for the precision clause.
                if kernel is SDPBackend.MATH or any(text in str(crash) for text in NO_KERNEL):
                    continue
                return crash.finding("equivalence.paths")
            if error.is_excessive:
                return Finding(
                    "equivalence.paths", f"With the {kernel.name} kernel the error is {error}.", "Kernels must agree."
                )
    return None


def measure(model: ModelCase, dtype: torch.dtype, kernel: SDPBackend | None = None) -> Rounding:
    device, name = model.settings.device, str(dtype).removeprefix("torch.")
    images = model.images(model.batch if model.is_small else 1).to(device, dtype)
    exact = {output: tensor[: len(images)] for output, tensor in model.study(batch).outputs.items()}
    chosen = sdpa_kernel(kernel) if kernel else nullcontext()
    with model.running(cast(model.weights, dtype, device), f"in {name} on {device}"), torch.no_grad(), chosen:
        actual = model.call(images)
    least = Rounding(name, _error(model.by_image(actual, len(images)), exact), torch.finfo(dtype).eps / 2)
    if not least.is_excessive:
        return least  # whatever the reference's error, so it need not run
    with torch.no_grad():
        expected = bound_outputs(
            model.recovery.outputs, model.reference(model.weights).to(device, dtype).stages(images)
        )
    return Rounding(name, least.model, max(_error(expected, exact), least.reference))


def _dtypes(device: str) -> Iterator[torch.dtype]:
    yield from (torch.float32, torch.bfloat16)
    if device != "cpu":
        yield torch.float16


def _error(outputs: Outputs, exact: Outputs) -> float:
    """Root mean square, which luck moves less than a maximum."""
    errors = torch.stack([(outputs[name].cpu().double() - exact[name]).norm() / exact[name].norm() for name in exact])
    return float(errors.max())
