"""What the code of a class or function refers to, read without calling it."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from vitspec.frameworks.registry import is_a_frameworks_own, is_foreign, is_model_kind
from vitspec.implementations.arguments.introspection import constants_in, names_in
from vitspec.implementations.finding.signs import MATMUL, Signs, signs_of


def is_model_class(value: Any) -> bool:
    """Tell whether a value is a class of models or layers, other than torch's own."""
    return is_model_kind(value) and not value.__module__.startswith("torch.")


def parts(model: Any) -> list[Any]:
    """Return a built model's submodules, or the classes that a class's code mentions, directly or through others."""
    if isinstance(model, nn.Module):
        return list(model.modules())[1:]
    if is_foreign(model):
        return []
    return [code for code in _reached(model) if inspect.isclass(code) and code not in model.__mro__]


def mentions(owner: Any) -> Iterator[Any]:
    """Yield the model classes, and the functions of its own module, that a class or a function names directly."""
    for function in _functions_of(owner):
        for value in _values_named_by(function):
            if is_model_class(value) or (inspect.isfunction(value) and value.__module__ == owner.__module__):
                yield value


def signs(owner: Any) -> Signs:
    """Return what the names in a class or a factory, and in all the code that it mentions, say of it."""
    names: list[str] = []
    for code in _reached(owner):
        for function in _functions_of(code):
            names += _names_and_operators(function.__code__)
    return signs_of(names)


def _values_named_by(function: FunctionType) -> list[Any]:
    """Return the globals that a function names, the model classes that it may take from modules, and its defaults."""
    names = list(names_in(function.__code__))
    named_globals = [function.__globals__.get(name) for name in names]
    values = list(named_globals)
    for module in named_globals:
        if isinstance(module, ModuleType) and not module.__name__.startswith("torch"):
            members = [vars(module).get(name) for name in names]  # as in `layers.Block`
            values += filter(is_model_class, members)
    values += function.__defaults__ or ()
    values += (function.__kwdefaults__ or {}).values()
    return values


def _reached(owner: Any) -> list[Any]:
    """Return a class or a function, its bases, and all that those mention, at any remove."""
    found = list(getattr(owner, "__mro__", [owner]))
    for code in found:  # which grows meanwhile
        for other in (*mentions(code), *getattr(code, "__mro__", ())):
            if other not in found:
                found.append(other)
    return found


def _functions_of(owner: Any) -> Iterator[FunctionType]:
    """Yield a function itself, or the methods that a model class defines, without their decorators."""
    members = [owner]
    if inspect.isclass(owner):
        if not is_model_class(owner) or is_a_frameworks_own(owner):
            return
        members = list(vars(owner).values())
    for member in members:
        if isinstance(member, staticmethod):
            member = member.__func__
        if inspect.isfunction(member):
            function = inspect.unwrap(member)
            if isinstance(function, FunctionType):
                yield function


def _names_and_operators(code: CodeType) -> list[str]:
    """Return the names that some code uses and those of its arguments, with MATMUL if it has that operator."""
    names = [*names_in(code), *code.co_varnames[: code.co_argcount]]
    inner = [constant for constant in constants_in(code) if isinstance(constant, CodeType)]
    if any(map(_multiplies_matrices, [code, *inner])):
        names.append(MATMUL)
    return names


def _multiplies_matrices(code: CodeType) -> bool:
    for instruction in dis.get_instructions(code):
        # Python 3.10 has an instruction for it, and later releases one for all binary operators.
        if instruction.argrepr == MATMUL or "MATRIX_MULTIPLY" in instruction.opname:
            return True
    return False
