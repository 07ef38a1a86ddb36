"""Run-time shape checks: the decorator, the switch, and where in a model a check has failed."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from traceback import walk_stack
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

import jaxtyping
import torch
from jaxtyping import Float, TypeCheckError, jaxtyped
from torch import Tensor, nn

from vitspec.reference.annotations import CallCheck, array_hints

P = ParamSpec("P")
R = TypeVar("R")

_MOST_FUNCTIONS = 1024  # whose checks are kept ready; a loop may define any number
_STREAM = Float[Tensor, "batch tokens width"]


class ShapeError(TypeCheckError):
    """A tensor has the wrong shape or dtype for a layer."""


class shape_checks:
    """Switch the checks on or off: for good as a call, or for a while as a context manager."""

    enabled = os.environ.get("VITSPEC_SHAPE_CHECKS") != "0"

    def __init__(self, enabled: bool) -> None:
        self._before = shape_checks.enabled
        shape_checks.enabled = enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        shape_checks.enabled = self._before


def shape_checked(function: Callable[P, R]) -> Callable[P, R]:
    """Check the arguments and the result of a function or a method against their jaxtyping annotations.

    An axis's name stands for one size throughout a call. Annotations that hold no array are left alone. A mismatch
    raises `ShapeError`, which names the argument, the axis, and the layer's path in the model that is running.
    """
    if isinstance(function, staticmethod | classmethod):
        return type(function)(shape_checked(function.__func__))
    if not inspect.isfunction(function):
        raise TypeError(f"shape_checked decorates a function or a method, such as a layer's forward, not {function!r}")

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if _is_checking():
            return _with_checks(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return _in_place_of(function, call)


def parts_keep_shape(*names: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a `forward`, so that the submodules with these names must return tokens of the shape that they get.

    Any other shape could be broadcast unnoticed. The check is a hook that lasts for one call, so it also holds a part
    that was swapped in later, and it comes after any hook of the user's.
    """

    def decorate(forward: Callable[P, R]) -> Callable[P, R]:
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if not _is_checking():
                return forward(*args, **kwargs)
            parts = [getattr(args[0], name) for name in names]
            # A scripted module refuses its own method, though it runs the hooks that it has.
            hooks = [nn.Module.register_forward_hook(part, _check_same_shape) for part in parts]
            try:
                return forward(*args, **kwargs)
            finally:
                for hook in hooks:
                    hook.remove()

        return _in_place_of(forward, call)

    return decorate


def _check_same_shape(part: nn.Module, inputs: tuple[Any, ...], result: Any) -> None:
    if not inputs or (isinstance(result, Tensor) and result.shape == inputs[0].shape) or not _is_checking():
        return
    with _jaxtyped("context"):
        check = CallCheck({})
        problem = check.problem(_STREAM, inputs[0], "its input") or check.problem(_STREAM, result, "the result")
    if problem:
        raise _error(f"{type(part).__name__}.forward", problem, part)


def _in_place_of(function: Callable[P, R], wrapper: Callable[P, R]) -> Callable[P, R]:
    """Give a wrapper the function's name, signature and docstring, and a code object of its own."""
    # torch.compile limits recompilations for each code object, so layers that shared one would share that limit.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__qualname__)
    return functools.wraps(function)(wrapper)


def _is_checking() -> bool:
    # jaxtyping's bookkeeping would break a compiled or exported graph.
    return not torch.compiler.is_compiling() and shape_checks.enabled and not jaxtyping.config.jaxtyping_disable


@functools.lru_cache(maxsize=_MOST_FUNCTIONS)
def _with_checks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function in its checks.

    This is done at the first call, when the names in annotations are defined. The result cannot be pickled, so it is
    kept in this cache and not with the function.
    """
    signature, hints = inspect.signature(function), array_hints(function)

    def checked(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        passed = [name for name in given.arguments if name in hints]  # a default may be a stand-in, such as 1.0
        given.apply_defaults()
        arguments, check = given.arguments, CallCheck(given.arguments)
        for name in passed:
            problem = check.problem(hints[name], arguments[name], f"`{name}`")
            if problem:
                raise _call_error(function, problem, arguments)
        try:
            result = function(*args, **kwargs)
        except RuntimeError as error:
            problem = _unlike_the_weights(arguments)
            if problem:
                raise _call_error(function, problem, arguments) from error
            raise
        problem = check.problem(hints.get("return"), result, "the result")
        if problem:
            raise _call_error(function, problem, arguments)
        return result

    # jaxtyped only opens the scope in which axes are bound, and in which `{self.dim}` finds the arguments.
    checked = inspect.unwrap(checked)  # jaxtyping's import hook would hide that scope behind one of its own
    bare = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in signature.parameters.values()]
    vars(checked)["__signature__"] = inspect.Signature(bare)
    checked.__name__, checked.__annotations__ = function.__name__, {}
    in_scope = _jaxtyped(typechecker=lambda unchecked: unchecked)(checked)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return in_scope(*args, **kwargs)
        except TypeError:
            if _can_take(signature, args, kwargs):
                raise
        return function(*args, **kwargs)  # Python's own error names the function

    return call


def _jaxtyped(*args: Any, **kwargs: Any) -> Any:
    """Call `jaxtyped`, and keep it from importing JAX, which it would spend over a second on to tidy JAX's errors."""
    if "jax" in sys.modules:
        return jaxtyped(*args, **kwargs)
    sys.modules["jax"] = None  # type: ignore[assignment]  # which makes that import fail
    try:
        return jaxtyped(*args, **kwargs)
    finally:
        del sys.modules["jax"]


def _can_take(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _unlike_the_weights(arguments: Mapping[str, Any]) -> str | None:
    """Say so if a layer's input has another dtype than its weights, which no annotation can rule out."""
    layer = arguments.get("self")
    names = [name for name, value in arguments.items() if isinstance(value, Tensor) and value.is_floating_point()]
    if not names or not isinstance(layer, nn.Module):
        return None
    given = arguments[names[0]]
    dtypes = [weight.dtype for weight in layer.parameters() if weight.is_floating_point()]
    if not dtypes or given.dtype in dtypes or torch.is_autocast_enabled(given.device.type):
        return None
    return f"`{names[0]}` has dtype {given.dtype}, expected {dtypes[0]} like the layer's weights"


def _call_error(function: Callable[..., Any], problem: str, arguments: Mapping[str, Any]) -> ShapeError:
    name = function.__name__
    if "self" in arguments:
        name = f"{type(arguments['self']).__name__}.{name}"
    return _error(name, problem, arguments.get("self"))


def _error(name: str, problem: str, layer: object) -> ShapeError:
    path = _path(layer)
    return ShapeError(f"{name}: {problem}, in {path}" if path else f"{name}: {problem}")


def _path(layer: object) -> str:
    """Find the path of a layer, or else of the innermost running one, in the outermost running module that holds it.

    The stack is asked, since a module does not know its parent, and the model's own class need not be checked.
    """
    owners = [frame.f_locals.get("self") for frame, _ in walk_stack(inspect.currentframe())]
    running = [owner for owner in (layer, *owners) if isinstance(owner, nn.Module)]
    for model in reversed(running):
        for path, module in model.named_modules():
            if module is running[0]:
                return path
    return ""
