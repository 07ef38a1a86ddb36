"""Run-time shape checks: jaxtyping and beartype decide, and this module words the error."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from types import NoneType, TracebackType
from typing import Any, ParamSpec, TypeVar, get_args

import torch
from beartype import beartype
from beartype.roar import BeartypeCallHintReturnViolation
from jaxtyping import TypeCheckError, jaxtyped

P = ParamSpec("P")
R = TypeVar("R")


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


def shape_checked(method: Callable[P, R]) -> Callable[P, R]:
    """Check a layer's tensor arguments and result against their jaxtyping annotations."""
    checked = jaxtyped(typechecker=beartype)(method)

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        # jaxtyping's bookkeeping would break a compiled or exported graph.
        if torch.compiler.is_compiling() or not shape_checks.enabled:
            return method(*args, **kwargs)
        try:
            return checked(*args, **kwargs)
        except ShapeError:
            raise
        except (TypeCheckError, RuntimeError) as error:
            arguments = inspect.signature(method).bind(*args, **kwargs).arguments
            problem = next(_problems(method, arguments | _rejected_result(error)), None)
            if problem is None and isinstance(error, RuntimeError):
                raise
            raise ShapeError(f"{type(args[0]).__name__}.{method.__name__}: {problem or error}") from error

    # torch.compile limits recompilations for each code object, so layers that shared one would share that limit.
    call.__code__ = call.__code__.replace(co_name=method.__qualname__)
    return functools.wraps(method)(call)


def _rejected_result(error: Exception) -> dict[str, object]:
    # Read from beartype's own error, since running the layer again would draw other random numbers and refire hooks.
    violation = error.__context__
    return {"return": violation.culprits[0]} if isinstance(violation, BeartypeCallHintReturnViolation) else {}


def _problems(method: Callable[..., Any], values: dict[str, Any]) -> Iterator[str]:
    layer = values["self"]
    weight = next(layer.parameters(), None)
    bound: dict[str, Any] = {}
    for name, value in values.items():
        hint: Any = method.__annotations__.get(name)
        options = (hint, *get_args(hint))
        axes = next((one.dim_str.split() for one in options if hasattr(one, "dim_str")), None)
        if axes is None or (value is None and NoneType in options):
            continue
        subject = "the result" if name == "return" else f"`{name}`"
        if not isinstance(value, torch.Tensor):
            # beartype keeps only the repr of a result such as a tuple, so its type is not known.
            yield f"{subject} is not a tensor" if name == "return" else f"{subject} is {type(value)}, expected a tensor"
            continue
        if not value.is_floating_point():
            yield f"{subject} has dtype {value.dtype}, expected a floating-point dtype"
        yield from (f"{subject} {problem}" for problem in _axis_problems(axes, list(value.shape), layer, bound))
        if weight is not None and weight.dtype != value.dtype and not torch.is_autocast_enabled(weight.device.type):
            yield f"{subject} has dtype {value.dtype}, expected {weight.dtype} like the layer's weights"


def _axis_problems(axes: list[str], shape: list[int], layer: object, bound: dict[str, Any]) -> Iterator[str]:
    layout = f"[{', '.join(axis.partition('=')[0] for axis in axes)}]"
    sizes: list[int | list[int]] = list(shape)
    for index, axis in enumerate(axes):
        if axis.startswith("*") and len(shape) >= len(axes) - 1:
            span = slice(index, index + len(shape) - len(axes) + 1)
            sizes[span] = [shape[span]]
    if len(sizes) != len(axes):
        yield f"has shape {shape}, expected the axes {layout}"
        return
    for axis, actual in zip(axes, sizes, strict=True):
        label, _, fixed = axis.partition("=")
        expected = int(fixed.format(self=layer)) if fixed else bound.setdefault(label, actual)
        if actual != expected:
            yield f"has {actual} on axis `{label}`, expected {expected} (shape {shape}, axes {layout})"
