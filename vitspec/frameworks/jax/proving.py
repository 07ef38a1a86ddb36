"""Hold the translation of a jaxpr to JAX's own outputs and gradients, on drawn weights and with JAX's random draws."""

from collections.abc import Mapping
from functools import cache, partial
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
from vitspec.frameworks.jax.program import Program, Slot
from vitspec.locations import where

Results = tuple[dict[str, Tensor], dict[str, Tensor]]  # the outputs, and the gradients

_QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_SMALL = 2_000_000  # parameters, below which compiling takes longer than running


def prove(closed: Any, tensors: Mapping[str, Tensor]) -> None:
    """`closed` takes the tensors, the images and a key. Raises VitspecError unless the two agree."""
    *variables, _ = closed.jaxpr.invars
    given = {
        f"`{name}`": proof.drawn_like(one.detach(), seed) if isinstance(one, nn.Parameter) else one.detach()
        for seed, (name, one) in enumerate(tensors.items(), 1)
    } | {"the input": proof.noise(variables[-1].aval.shape, 0)}
    types = dict(zip(given, variables, strict=True))
    given = {name: one.to(torch_dtype(types[name].aval.dtype)) for name, one in given.items()}
    floats = [name for name in given if is_float(types[name])]
    results = {place: var.aval for place, var in enumerate(closed.jaxpr.outvars) if is_float(var)}
    directions = {place: proof.noise(aval.shape, place) for place, aval in results.items()}
    key = jax.random.key(0)

    def named(outputs: Any, gradients: Any) -> Results:
        return (
            {f"output {place}": one for place, one in enumerate(outputs)},
            {f"the gradient of {name}": one for name, one in zip(floats, gradients, strict=True)},
        )

    def projected(moving: list[Any], others: dict[str, Any]) -> tuple[Any, Any]:
        arrays = others | dict(zip(floats, moving, strict=True))
        outputs = jaxpr_as_fun(closed)(*(arrays[name] for name in given), key)
        return sum(((outputs[place] * one.numpy()).sum() for place, one in directions.items()), np.float32(0)), outputs

    @cache
    def interpreted(wide: bool) -> Results:
        leaves = {name: (given[name].double() if wide else given[name]).detach().requires_grad_() for name in floats}
        outputs = Program(closed, [*(Slot() for _ in given), Slot(key)], wide).run(list((given | leaves).values()))
        sums = [(outputs[place] * one).sum() for place, one in directions.items() if outputs[place].requires_grad]
        if sums:
            sum(sums).backward()  # type: ignore[union-attr]
        gradients = (torch.zeros_like(one) if one.grad is None else one.grad for one in leaves.values())
        return named([one.detach() for one in outputs], gradients)

    arrays = {name: as_array(one, types[name].aval.dtype) for name, one in given.items()}
    options = _QUICKLY if sum(one.numel() for one in given.values()) < _SMALL else None
    try:
        differentiated = jax.jit(jax.grad(projected, has_aux=True), compiler_options=options)
        gradients, outputs = differentiated([arrays.pop(name) for name in floats], arrays)
    except Exception as error:
        raise VitspecError(
            f"JAX cannot run or differentiate the model, so vitspec's reading of it cannot be proved: "
            f"{one_line(error)}{where(error)}."
        ) from None
    native = named(map(as_tensor, outputs), map(as_tensor, gradients))
    del gradients, outputs
    try:
        ours = interpreted(True)
    except RuntimeError as crash:
        raise proof.mistranslated("JAX", f"only it raises {one_line(crash)}{where(crash)}") from None
    for which in (0, 1):
        proof.require_agreement(ours[which], native[which], partial(lambda n: interpreted(False)[n], which), "JAX")
