"""Questions about one equation of a jaxpr."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

_JAX = str(Path(jax.__file__).parent)


def alone(equation: Any, variables: list[Any]) -> Callable[..., Any]:
    """The equation as a JAX function of these variables."""
    empty = jax.make_jaxpr(lambda *_: ())(*(0 for _ in variables)).jaxpr
    alone = empty.replace(invars=variables, outvars=equation.outvars, eqns=[equation], effects=equation.effects)
    return jaxpr_as_fun(ClosedJaxpr(alone, ()))


def body_of(params: dict[str, Any]) -> Any:
    return next(params[key] for key in ("jaxpr", "call_jaxpr", "fun_jaxpr") if key in params)


def is_jaxs_own(closed: Any) -> bool:
    return closed is not None and _JAX in str(getattr(closed, "jaxpr", closed).debug_info.func_src_info)


def is_key(atom: Any) -> bool:
    return jax.dtypes.issubdtype(atom.aval.dtype, jax.dtypes.prng_key)


def is_float(atom: Any) -> bool:
    return jax.dtypes.issubdtype(atom.aval.dtype, np.floating) or atom.aval.dtype.name == "bfloat16"


def form_of(equation: Any) -> tuple[object, ...]:
    """All that decides which way a primitive's translation goes."""
    params = equation.params
    told = ("dimension_numbers", "permutation", "axes", "axis", "dimension", "broadcast_dimensions", "y", "mode")
    flags = ("padding", "padding_config", "lhs_dilation", "rhs_dilation", "strides", "feature_group_count", "reverse")
    kinds = tuple((atom.aval.ndim, atom.aval.dtype.name) for atom in equation.invars[:3])
    signs = (np.clip(np.array(params[key], int), -1, 2).tobytes() for key in flags if params.get(key) is not None)
    return equation.primitive.name, kinds, *(str(params[key]) for key in told if key in params), *signs
