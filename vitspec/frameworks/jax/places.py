"""The user's lines and the module that an equation comes from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any

import jax

from vitspec.locations import Place, is_users

_MARK = "vitspec:"
_TRACERS = ("trace_to_jaxpr", "traced_by_vitspec")


def scope(path: str) -> AbstractContextManager[None]:
    return jax.named_scope(_MARK + path)


def place_of(equation: Any, around: Place) -> Place:
    """`around` is that of the equation whose body this one is in. JAX reuses a body, with its first callers' lines."""
    info, lines = equation.source_info, []
    for code, instruction in zip(*info.traceback.raw_frames(), strict=True) if info.traceback else ():
        if code.co_name.startswith(_TRACERS):
            break
        if is_users(code.co_filename):
            lines.append((code, info.traceback.code_addr2line(code, instruction)))
    names = (getattr(one, "name", "") for one in reversed(info.name_stack.stack))
    module = next((name.removeprefix(_MARK) for name in names if name.startswith(_MARK)), around.module)
    inner = tuple(reversed(lines))
    # A body that was traced again, as by vmap, may bring the outer lines with it.
    return Place(inner if inner[: len(around.stack)] == around.stack else (*around.stack, *inner), module)


@contextmanager
def scoped_calls(modules: Mapping[str, Any]) -> Iterator[None]:
    """Let the equations of each of these modules carry its path."""
    paths = {id(module): path for path, module in modules.items()}

    def scoped(call: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(call)
        def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                if id(self) in paths:
                    stack.enter_context(scope(paths[id(self)]))
                return call.__get__(self, type(self))(*args, **kwargs)

        return __call__

    owners = {base for module in modules.values() for base in type(module).__mro__ if "__call__" in vars(base)}
    calls = {owner: vars(owner)["__call__"] for owner in owners}
    for owner, call in calls.items():
        type.__setattr__(owner, "__call__", scoped(call))
    try:
        yield
    finally:
        for owner, call in calls.items():
            type.__setattr__(owner, "__call__", call)
