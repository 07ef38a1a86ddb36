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

from vitspec.reference.annotations import Scope, array_hints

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
        return _checking(function)(*args, **kwargs) if _is_checking() else function(*args, **kwargs)

    # torch.compile limits recompilations for each code object, so layers that shared one would share that limit.
    call.__code__ = call.__code__.replace(co_name=function.__qualname__)
    return functools.wraps(function)(call)


def keeping_shape(part: nn.Module) -> Callable[..., Tensor]:
    """The part, held to return tokens of the shape that it is given. Any other shape could be broadcast unnoticed."""

    def call(x: Tensor, **options: Any) -> Tensor:
        result = part(x, **options)
        if not (isinstance(result, Tensor) and result.shape == x.shape):
            with _jaxtyped("context"):
                scope = Scope({})
                problem = scope.problem(_STREAM, x, "its input") or scope.problem(_STREAM, result, "the result")
            if problem:
                raise _error(f"{type(part).__name__}.forward", problem, part)
        return result

    return call if _is_checking() else part


def _is_checking() -> bool:
    # jaxtyping's bookkeeping would break a compiled or exported graph.
    return not torch.compiler.is_compiling() and shape_checks.enabled and not jaxtyping.config.jaxtyping_disable


@functools.lru_cache(maxsize=_MOST_FUNCTIONS)
def _checking(function: Callable[..., Any]) -> Callable[..., Any]:
    """Made at the first call, when the names in annotations are defined. It cannot be pickled, so it is kept here."""
    signature, hints = inspect.signature(function), array_hints(function)

    def checked(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        passed = [name for name in given.arguments if name in hints]  # a default may be a stand-in, such as 1.0
        given.apply_defaults()
        arguments, scope = given.arguments, Scope(given.arguments)
        for name in passed:
            if problem := scope.problem(hints[name], arguments[name], f"`{name}`"):
                raise failure(problem, arguments)
        try:
            result = function(*args, **kwargs)
        except RuntimeError as error:
            if problem := _unlike_the_weights(arguments):
                raise failure(problem, arguments) from error
            raise
        if problem := scope.problem(hints.get("return"), result, "the result"):
            raise failure(problem, arguments)
        return result

    def failure(problem: str, arguments: Mapping[str, Any]) -> ShapeError:
        owner = f"{type(arguments['self']).__name__}." if "self" in arguments else ""
        return _error(f"{owner}{function.__name__}", problem, arguments.get("self"))

    # jaxtyped only opens the scope in which axes are bound, and in which `{self.dim}` finds the arguments.
    plain = [one.replace(annotation=inspect.Parameter.empty) for one in signature.parameters.values()]
    vars(checked)["__signature__"] = inspect.Signature(plain)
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
    """`jaxtyped`. Its first call imports JAX if that is installed, which takes over a second, to tidy JAX's errors."""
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
    """Why an operator may have refused a layer's input, which no annotation can say."""
    layer = arguments.get("self")
    weights = [one for one in layer.parameters() if one.is_floating_point()] if isinstance(layer, nn.Module) else []
    floats = ((name, one) for name, one in arguments.items() if isinstance(one, Tensor) and one.is_floating_point())
    name, first = next(floats, ("", None))
    if first is None or not weights or torch.is_autocast_enabled(first.device.type):
        return None
    if any(weight.dtype == first.dtype for weight in weights):
        return None
    return f"`{name}` has dtype {first.dtype}, expected {weights[0].dtype} like the layer's weights"


def _error(name: str, problem: str, layer: object) -> ShapeError:
    path = _path(layer)
    return ShapeError(f"{name}: {problem}" + (f", in {path}" if path else ""))


def _path(layer: object) -> str:
    """Of the layer, or else of the innermost running one, within the outermost running module that holds it.

    The stack is asked, since a module does not know its parent, and the model's own class need not be checked.
    """
    owners = (frame.f_locals.get("self") for frame, _ in walk_stack(inspect.currentframe()))
    running = [owner for owner in (layer, *owners) if isinstance(owner, nn.Module)]
    paths = (path for model in reversed(running) for path, one in model.named_modules() if one is running[0])
    return next(paths, "")
