"""What the code of a class or function refers to, read without calling it."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from vitspec.frameworks.registry import is_a_frameworks_own, is_foreign, is_model_kind
from vitspec.implementations.arguments.signatures import constants_in, names_in
from vitspec.implementations.finding.signs import MATMUL, Signs, signs_of


def is_model_class(value: Any) -> bool:
    return is_model_kind(value) and not value.__module__.startswith("torch.")


def parts(model: Any) -> Iterator[Any]:
    """The classes that a class's code mentions, directly or through other classes and functions."""
    if isinstance(model, nn.Module):
        yield from list(model.modules())[1:]
    elif not is_foreign(model):
        yield from (one for one in _reached(model) if inspect.isclass(one) and one not in model.__mro__)


def mentions(owner: Any) -> Iterator[Any]:
    for function in _functions(owner):
        names = list(names_in(function.__code__))
        named = [function.__globals__.get(name) for name in names]
        modules = [one for one in named if isinstance(one, ModuleType) and not one.__name__.startswith("torch")]
        named += [one for module in modules for name in names if is_model_class(one := vars(module).get(name))]
        for each in (*named, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if is_model_class(each) or (inspect.isfunction(each) and each.__module__ == owner.__module__):
                yield each


def signs(owner: Any) -> Signs:
    """Of a class or a factory."""
    names = (name for one in _reached(owner) for function in _functions(one) for name in _names(function.__code__))
    return signs_of(names)


def _reached(owner: Any) -> list[Any]:
    found = list(getattr(owner, "__mro__", [owner]))
    for one in found:
        found += [each for each in dict.fromkeys(mentions(one)) if each not in found]
        found += [base for base in getattr(one, "__mro__", ()) if base not in found]
    return found


def _functions(owner: Any) -> Iterator[FunctionType]:
    if inspect.isclass(owner) and (not is_model_class(owner) or is_a_frameworks_own(owner)):
        return
    members = vars(owner).values() if inspect.isclass(owner) else [owner]
    functions = (getattr(each, "__func__", each) if isinstance(each, staticmethod) else each for each in members)
    unwrapped = (inspect.unwrap(each) for each in functions if inspect.isfunction(each))
    yield from (each for each in unwrapped if isinstance(each, FunctionType))


def _names(code: CodeType) -> Iterator[str]:
    yield from (*names_in(code), *code.co_varnames[: code.co_argcount])
    for one in (code, *(one for one in constants_in(code) if isinstance(one, CodeType))):
        if any(step.argrepr == MATMUL or "MATRIX_MULTIPLY" in step.opname for step in dis.get_instructions(one)):
            yield MATMUL
