"""Questions about one equation of a jaxpr: what it computes, and from which of the user's lines and modules."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from vitspec.locations import Line, SourcePlace, is_users

_JAX_FOLDER = str(Path(jax.__file__).parent)
_BODIES = ("jaxpr", "call_jaxpr", "fun_jaxpr")  # the parameters under which primitives keep an inner jaxpr
# The parameters that choose between the ways of a primitive's translation: by their values, and by whether each of
# their numbers is negative, 0, 1 or more.
_BY_VALUE = ("dimension_numbers", "permutation", "axes", "axis", "dimension", "broadcast_dimensions", "y", "mode")
_BY_SIZE = ("padding", "padding_config", "lhs_dilation", "rhs_dilation", "strides", "feature_group_count", "reverse")
_SCOPE_MARK = "vitspec:"  # tells the scopes that hold a module's path from the user's own
_TRACERS = ("trace_to_jaxpr", "traced_by_vitspec")  # the frames outside these functions are not the model's


def as_function(equation: Any, variables: list[Any]) -> Callable[..., Any]:
    """Return a JAX function of these variables that computes this one equation."""
    empty = jax.make_jaxpr(lambda *_: ())(*[0] * len(variables)).jaxpr
    jaxpr = empty.replace(invars=variables, outvars=equation.outvars, eqns=[equation], effects=equation.effects)
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, ()))


def body_of(equation: Any) -> Any:
    """Return the inner jaxpr of an equation that calls one."""
    for key in _BODIES:
        if key in equation.params:
            return equation.params[key]
    raise KeyError(f"The JAX primitive `{equation.primitive.name}` has none of the parameters {_BODIES}")


def is_jaxs_own(closed: Any) -> bool:
    """Return whether a jaxpr was traced from one of JAX's own functions."""
    if closed is None:
        return False
    jaxpr = getattr(closed, "jaxpr", closed)
    return _JAX_FOLDER in str(jaxpr.debug_info.func_src_info)


def is_key_dtype(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_key(atom: Any) -> bool:
    return is_key_dtype(atom.aval.dtype)


def is_float(atom: Any) -> bool:
    return jax.dtypes.issubdtype(atom.aval.dtype, np.floating) or atom.aval.dtype.name == "bfloat16"


def form_of(equation: Any) -> tuple[object, ...]:
    """Return all that decides which way an equation's translation goes. Each such form is proved once."""
    params = equation.params
    form: list[object] = [equation.primitive.name]
    for atom in equation.invars[:3]:
        form.append((atom.aval.ndim, atom.aval.dtype.name))
    for key in _BY_VALUE:
        if key in params:
            form.append(str(params[key]))
    for key in _BY_SIZE:
        if params.get(key) is not None:
            form.append(np.clip(np.array(params[key], int), -1, 2).tobytes())
    return tuple(form)


def place_of(equation: Any, around: SourcePlace) -> SourcePlace:
    """Return the user's lines and the module that an equation comes from.

    `around` is the place of the equation in whose body this one lies. The outer lines are taken from there, since JAX
    reuses a body together with the lines of its first caller.
    """
    lines = _users_lines(equation.source_info.traceback)
    # A body that was traced again, as by vmap, may bring the outer lines with it.
    if lines[: len(around.stack)] != around.stack:
        lines = (*around.stack, *lines)
    module = around.module
    for entry in equation.source_info.name_stack.stack:  # the innermost comes last
        name = getattr(entry, "name", "")
        if name.startswith(_SCOPE_MARK):
            module = name.removeprefix(_SCOPE_MARK)
    return SourcePlace(lines, module)


def _users_lines(traceback: Any) -> tuple[Line, ...]:
    """Return the user's lines in one of JAX's tracebacks, the outermost first."""
    if not traceback:
        return ()
    lines = []
    for code, instruction in zip(*traceback.raw_frames(), strict=True):
        if code.co_name.startswith(_TRACERS):
            break
        if is_users(code.co_filename):
            lines.append((code, traceback.code_addr2line(code, instruction)))
    return tuple(reversed(lines))


def module_scope(path: str) -> AbstractContextManager[None]:
    """Let the equations that are traced inside this context carry a module's path, for `place_of`."""
    return jax.named_scope(_SCOPE_MARK + path)


@contextmanager
def scoped_calls(modules: Mapping[str, Any]) -> Iterator[None]:
    """Let each of these modules run in the `module_scope` of its path, by wrapping the `__call__` of its classes."""
    paths = {id(module): path for path, module in modules.items()}

    def scoped(own_call: Any) -> Callable[..., Any]:
        @wraps(own_call)
        def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
            if id(self) not in paths:
                return own_call.__get__(self, type(self))(*args, **kwargs)
            with module_scope(paths[id(self)]):
                return own_call.__get__(self, type(self))(*args, **kwargs)

        return __call__

    own_calls = {}
    for module in modules.values():
        for base in type(module).__mro__:
            if "__call__" in vars(base):
                own_calls[base] = vars(base)["__call__"]
    for base, own_call in own_calls.items():
        type.__setattr__(base, "__call__", scoped(own_call))
    try:
        yield
    finally:
        for base, own_call in own_calls.items():
            type.__setattr__(base, "__call__", own_call)
