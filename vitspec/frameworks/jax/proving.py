"""Hold the translation of a jaxpr to JAX's own outputs and gradients, on drawn weights and with JAX's random draws."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
import torch
from jax.extend.core import jaxpr_as_fun
from torch import Tensor, nn

from vitspec.errors import VitspecError, one_line
from vitspec.frameworks import proof
from vitspec.frameworks.arrays import as_array, as_tensor, torch_dtype
from vitspec.frameworks.jax.equations import is_float
from vitspec.frameworks.jax.jaxprs import JaxValue, translate
from vitspec.locations import where

_QUICK_COMPILATION = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_SMALL = 2_000_000  # parameters, below which compiling takes longer than running


def prove(closed: Any, tensors: Mapping[str, Tensor]) -> None:
    """Raise VitspecError unless JAX and the translation agree on a jaxpr of the tensors, the images and a key."""
    trial = _GradientTrial(closed, tensors)
    native = trial.in_jax()
    try:
        ours = trial.in_torch(wide=True)
    except RuntimeError as crash:
        raise proof.crashed_alone("JAX", crash) from None
    rounded = cache(lambda: trial.in_torch(wide=False))
    proof.require_agreement(ours.outputs, native.outputs, lambda: rounded().outputs, "JAX")
    proof.require_agreement(ours.gradients, native.gradients, lambda: rounded().gradients, "JAX")


@dataclass(frozen=True)
class _OutputsAndGradients:
    """Each tensor is under the words by which an error names it."""

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]


class _GradientTrial:
    """Drawn arguments for a jaxpr, and a scalar to differentiate: the sum of its float outputs times fixed noise."""

    def __init__(self, closed: Any, tensors: Mapping[str, Tensor]) -> None:
        self.closed = closed
        self.key = jax.random.key(0)
        *variables, _ = closed.jaxpr.invars

        learned = {name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        weights = proof.redrawn({name: tensor.detach() for name, tensor in tensors.items()}, learned)
        drawn = {f"`{name}`": tensor for name, tensor in weights.items()}
        drawn["the input"] = proof.noise(variables[-1].aval.shape, 0)

        self.arguments: dict[str, Tensor] = {}
        self.dtypes: dict[str, Any] = {}  # JAX's
        self.floats: list[str] = []  # the arguments that get a gradient
        for (name, tensor), variable in zip(drawn.items(), variables, strict=True):
            self.arguments[name] = tensor.to(torch_dtype(variable.aval.dtype))
            self.dtypes[name] = variable.aval.dtype
            if is_float(variable):
                self.floats.append(name)

        self.directions: dict[int, Tensor] = {}  # by the number of an output
        for number, variable in enumerate(closed.jaxpr.outvars):
            if is_float(variable):
                self.directions[number] = proof.noise(variable.aval.shape, number)

    def in_jax(self) -> _OutputsAndGradients:
        def projected(floats: list[Any], others: dict[str, Any]) -> tuple[Any, Any]:
            arrays = others | dict(zip(self.floats, floats, strict=True))
            outputs = jaxpr_as_fun(self.closed)(*[arrays[name] for name in self.arguments], self.key)
            total = np.float32(0)
            for number, direction in self.directions.items():
                total = total + (outputs[number] * direction.numpy()).sum()
            return total, outputs

        others = {name: as_array(tensor, self.dtypes[name]) for name, tensor in self.arguments.items()}
        floats = [others.pop(name) for name in self.floats]
        is_small = sum(map(Tensor.numel, self.arguments.values())) < _SMALL
        options = _QUICK_COMPILATION if is_small else None
        try:
            differentiated = jax.jit(jax.grad(projected, has_aux=True), compiler_options=options)
            gradients, outputs = differentiated(floats, others)
        except Exception as error:
            raise VitspecError(
                f"JAX cannot run or differentiate the model, so vitspec's reading of it cannot be proved: "
                f"{one_line(error)}{where(error)}."
            ) from None
        return self._named(map(as_tensor, outputs), map(as_tensor, gradients))

    def in_torch(self, wide: bool) -> _OutputsAndGradients:
        """Run the translation, in float64 if `wide`. The key is a constant to it, so it has JAX's random draws."""
        arguments = dict(self.arguments)
        for name in self.floats:
            leaf = arguments[name].double() if wide else arguments[name]
            arguments[name] = leaf.detach().requires_grad_()
        inputs = [JaxValue() for _ in arguments]
        outputs = translate(self.closed, [*inputs, JaxValue(self.key)], wide).run(list(arguments.values()))

        terms = []
        for number, direction in self.directions.items():
            if outputs[number].requires_grad:
                terms.append((outputs[number] * direction).sum())
        if terms:
            torch.autograd.backward(terms)  # of their sum
        gradients = []
        for name in self.floats:
            gradient = arguments[name].grad
            gradients.append(torch.zeros_like(arguments[name]) if gradient is None else gradient)
        return self._named([output.detach() for output in outputs], gradients)

    def _named(self, outputs: Iterable[Tensor], gradients: Iterable[Tensor]) -> _OutputsAndGradients:
        return _OutputsAndGradients(
            {f"output {number}": output for number, output in enumerate(outputs)},
            {f"the gradient of {name}": gradient for name, gradient in zip(self.floats, gradients, strict=True)},
        )
