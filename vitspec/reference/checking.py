"""Run-time shape checks: jaxtyping and beartype decide, and this module words the error."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, get_args

import torch
from beartype import beartype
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

    @functools.wraps(method)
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
            problem = next(_problems(method, arguments), None)
            if problem is None and isinstance(error, RuntimeError):
                raise
            raise ShapeError(f"{type(args[0]).__name__}.{method.__name__}: {problem or error}") from error

    return call


def _problems(method: Callable[..., Any], arguments: dict[str, Any]) -> Iterator[str]:
    layer = arguments["self"]
    weight = next(layer.parameters(), None)
    bound: dict[str, int] = {}
    for name, tensor in arguments.items():
        hint = method.__annotations__.get(name)
        axes = next((one.dim_str.split() for one in (hint, *get_args(hint)) if hasattr(one, "dim_str")), None)
        if axes is None or not isinstance(tensor, torch.Tensor):
            continue
        if not tensor.is_floating_point():
            yield f"`{name}` has dtype {tensor.dtype}, expected a floating-point dtype"
        yield from (f"`{name}` {problem}" for problem in _axis_problems(axes, tuple(tensor.shape), layer, bound))
        if weight is not None and weight.dtype != tensor.dtype and not torch.is_autocast_enabled(tensor.device.type):
            yield f"`{name}` has dtype {tensor.dtype}, expected {weight.dtype} like the layer's weights"


def _axis_problems(axes: list[str], shape: tuple[int, ...], layer: object, bound: dict[str, int]) -> Iterator[str]:
    layout = f"[{', '.join(axis.partition('=')[0] for axis in axes)}]"
    variadic = axes[0].startswith("*")
    named = axes[variadic:]
    if len(shape) < len(named) or (len(shape) > len(named) and not variadic):
        yield f"has shape {list(shape)}, expected the axes {layout}"
        return
    for axis, actual in zip(named, shape[len(shape) - len(named) :], strict=True):
        label, _, fixed = axis.partition("=")
        expected = int(fixed.format(self=layer)) if fixed else bound.setdefault(label, actual)
        if actual != expected:
            yield f"has {actual} on axis `{label}`, expected {expected} (shape {list(shape)}, axes {layout})"
