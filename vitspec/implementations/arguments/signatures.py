"""Read a blueprint off a class, a factory function or a config object."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, ModuleType
from typing import Any, get_args, get_origin

from torch import Tensor, nn

from vitspec.frameworks.registry import framework_of, is_a_frameworks_own, is_model, is_model_kind, key_arguments
from vitspec.implementations.arguments.blueprint import REQUIRED, Blueprint, Slot
from vitspec.implementations.arguments.family_names import is_of_a_family
from vitspec.implementations.arguments.roles import STRUCTURE, Role
from vitspec.implementations.arguments.vocabulary import evident, meanings

_DEEPEST = 4  # of nested configs, and of calls that pass **kwargs on
_VISION = "vision_config"


def of_callable(target: Callable[..., Any], depth: int = 0) -> Blueprint:
    keys = key_arguments(target)
    parameters = [each for each in _parameters(target) if each.name not in keys]
    members: dict[str, Slot | Blueprint] = {}
    for each in parameters:
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            members[each.name] = _member(target, each, depth)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    if takes_any and depth < _DEEPEST:
        members |= {name: slot for name, slot in _passed_on(target, depth).items() if name not in members}
    if isinstance(target, partial):
        members = {
            name: each for name, each in members.items() if name not in target.keywords or isinstance(each, Slot)
        }
    return Blueprint(f"{getattr(_bare(target), '__name__', 'model')}(", target, members, open=takes_any)


def of_config_class(kind: type, depth: int = 0) -> Blueprint:
    """For a dataclass or any class whose constructor takes the settings, or one that holds them as attributes."""
    blueprint = of_callable(kind, depth)
    if not blueprint.members and not blueprint.open and not inspect.isabstract(kind):
        return of_config(kind(), "", depth)
    # A size can also be a property that the constructor sets, as the number of labels is in transformers.
    properties = [name for name, each in inspect.getmembers(kind) if isinstance(each, property) and each.fset]
    settable = {name: Slot(1) for name in properties if Role.CLASSES in meanings((name,))}
    guessed = {name for name, each in blueprint.members.items() if isinstance(each, Slot) and not each.named}
    members = {name: each for name, each in blueprint.members.items() if name not in guessed & settable.keys()}
    towers = towers_of(kind(), depth) if _VISION in getattr(kind, "sub_configs", ()) and depth < _DEEPEST else {}
    return dataclasses.replace(blueprint, members={**settable, **members, **towers})


def towers_of(config: Any, depth: int = 0) -> dict[str, Blueprint]:
    """The configs inside that of a composite model of transformers, whose classes only an instance shows."""
    names = getattr(config, "sub_configs", ())
    inner = {name: getattr(config, name, None) for name in names} if _VISION in names else {}
    return {name: _like(one, depth + 1) for name, one in inner.items() if one is not None}


def _like(config: Any, depth: int) -> Blueprint:
    """For new configs of that class, which begin with the values of this one and work out anew what it derived."""
    blueprint = of_config_class(type(config), depth)
    slots = {name: one for name, one in blueprint.members.items() if isinstance(one, Slot) and one.default is not None}
    own = {
        name: getattr(config, name) for name, one in slots.items() if getattr(config, name, one.default) != one.default
    }
    members = {**blueprint.members, **{name: dataclasses.replace(slots[name], default=own[name]) for name in own}}

    def make(**changes: Any) -> Any:
        return type(config)(**own | changes) if changes else copy.deepcopy(config)

    return dataclasses.replace(blueprint, make=make, members=members, required=False, is_tower=True)


def of_config(base: Any, name: str, depth: int = 0) -> Blueprint:
    """For a dict, namespace or config object that exists already: its copies differ in the members that are set."""
    members = {key: _held(value, f"{name}.{key}", depth + 1) for key, value in entries(base).items()}
    if isinstance(base, Mapping):
        opening = f"dict({name}, " if name.isidentifier() else "dict("
    else:
        opening = f"{(base if isinstance(base, type) else type(base)).__name__}("
    return Blueprint(opening, partial(_amended, base), members, open=isinstance(base, Mapping))


def entries(config: Any) -> dict[str, Any]:
    """The settings in a config object; none if it is something else."""
    if is_model(config) or isinstance(config, Tensor | ModuleType | partial) or inspect.isroutine(config):
        return {}
    if isinstance(config, type) and (is_model_kind(config) or dataclasses.is_dataclass(config)):
        return {}
    if dataclasses.is_dataclass(config):
        found = {field.name: getattr(config, field.name) for field in dataclasses.fields(config) if field.init}
    elif isinstance(config, tuple) and hasattr(config, "_fields"):
        found = dict(zip(config._fields, config, strict=True))
    elif not isinstance(config, type) and all(hasattr(type(config), each) for each in ("items", "__getitem__")):
        found = dict(config.items())
    elif hasattr(config, "__dict__"):
        found = {**({} if isinstance(config, type) else vars(type(config))), **vars(config)}
        found = {key: value for key, value in found.items() if not hasattr(value, "__get__")}
    else:
        return {}
    return {key: value for key, value in found.items() if isinstance(key, str) and not key.startswith("_")}


def sizes_in(blueprint: Blueprint) -> int:
    """How many members look like sizes of a ViT."""
    return sum(bool(STRUCTURE.intersection(meanings(path))) for path in blueprint.slots())


def namespace_of(target: Any) -> dict[str, Any]:
    """The globals that a function or a constructor sees."""
    return getattr(_function(target), "__globals__", {})


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def constants_in(code: CodeType) -> Iterator[Any]:
    for constant in code.co_consts:
        yield constant
        if isinstance(constant, CodeType):
            yield from constants_in(constant)


def _amended(base: Any, /, **changes: Any) -> Any:
    if isinstance(base, type):
        return type(base.__name__, (base,), changes)
    if hasattr(base, "__dataclass_fields__"):
        return dataclasses.replace(base, **changes)
    if isinstance(base, tuple):
        return base._replace(**changes)  # type: ignore[attr-defined]
    config = copy.deepcopy(base)
    for key, value in changes.items():
        if hasattr(config, "__setitem__"):
            config[key] = value
        else:
            setattr(config, key, value)
    return config


def _held(value: Any, name: str, depth: int) -> Slot | Blueprint:
    if depth < _DEEPEST and entries(value):
        config = of_config(value, name, depth)
        if any(meanings((name.rpartition(".")[2], *path)) for path in config.slots()):
            return dataclasses.replace(config, required=False)
    return Slot(value)


def _member(owner: Any, parameter: inspect.Parameter, depth: int) -> Slot | Blueprint:
    default, annotation = parameter.default, _resolved(parameter.annotation, owner)
    field = getattr(owner, "__dataclass_fields__", {}).get(parameter.name)
    if field and field.default_factory is not dataclasses.MISSING:
        default = field.default_factory()
    # A dataclass stands in for an instance of it, since both give their fields' defaults as attributes.
    is_dataclass = isinstance(default, type) and dataclasses.is_dataclass(default) and _may_be_config(default)
    if is_dataclass and depth < _DEEPEST and sizes_in(config := of_config_class(default, depth + 1)):
        return dataclasses.replace(config, required=False, is_class_default=True)
    if default is not REQUIRED and default is not None:
        name = next((key for key, value in namespace_of(owner).items() if value is default), parameter.name)
        return _held(default, name, depth)
    kinds = [annotation, *get_args(annotation)]
    if parameter.name == "config":
        kinds.insert(0 if annotation is None else 1, getattr(owner, "config_class", None))
    for kind in kinds:
        if depth < _DEEPEST and _may_be_config(kind):
            config = of_config_class(kind, depth + 1)
            # An optional config of any kind, such as a backbone's, shows only the properties that all of them have.
            own = [path for path in config.slots() if default is REQUIRED or not _is_property(kind, path[0])]
            if any(meanings((parameter.name, *path)) for path in own):
                return dataclasses.replace(config, required=default is REQUIRED)
    return Slot(default, annotation)


def _is_property(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), property)


def _may_be_config(kind: Any) -> bool:
    if not isinstance(kind, type) or get_origin(kind) or is_model_kind(kind) or issubclass(kind, Tensor):
        return False
    if is_a_frameworks_own(kind):
        return False
    return kind.__module__.partition(".")[0] not in ("builtins", "typing", "torch", "collections", "pathlib", "types")


def _resolved(annotation: Any, owner: Any) -> Any:
    if isinstance(annotation, str):
        # A name that is imported only for type checkers says nothing at run time.
        with suppress(NameError, AttributeError, SyntaxError, TypeError):
            return eval(annotation, dict(namespace_of(owner)))
        return None
    return None if annotation is REQUIRED else annotation


def _bare(target: Any) -> Any:
    return _bare(target.func) if isinstance(target, partial) else target


def _function(target: Any) -> Any:
    target = _bare(target)
    return inspect.unwrap(target.__init__ if inspect.isclass(target) else target)


def _parameters(target: Any) -> list[inspect.Parameter]:
    if framework_of(target):  # whose metaclasses hide the constructor. linen adds these two to every module
        own = list(inspect.signature(target.__init__).parameters.values())[1:]
        return [each for each in own if each.name not in ("parent", "name") or each.default is REQUIRED]
    if inspect.isclass(target) and target.__init__ in (nn.Module.__init__, object.__init__):
        return list(inspect.signature(target).parameters.values()) if issubclass(target, tuple) else []
    try:
        return list(inspect.signature(target).parameters.values())
    except ValueError:  # written in C
        return []


def _passed_on(target: Any, depth: int) -> dict[str, Slot | Blueprint]:
    """The sizes that **kwargs may reach: a base class's, those of something it calls, and keys that it reads."""
    target = _bare(target)
    code = getattr(_function(target), "__code__", None)
    if code is None:
        return {}
    owners = [kind for kind in getattr(target, "__mro__", ()) if "__init__" in vars(kind)]
    scope = namespace_of(target)
    mentioned = [scope.get(name) for name in names_in(code)]
    mentioned += [vars(each).get(name) for each in mentioned if isinstance(each, ModuleType) for name in code.co_names]
    callees: list[Any] = [*owners[1:2], *(each for each in mentioned if _builds_models(each) and each is not target)]
    if framework_of(target):  # whose **kwargs go to its base class
        callees = [owner for owner in owners[1:2] if not is_a_frameworks_own(owner)]
    found = max((of_callable(callee, depth + 1) for callee in callees), key=sizes_in, default=None)
    keys = {key: Slot(None) for key in code.co_consts if isinstance(key, str) and key.isidentifier()}
    return {
        name: dataclasses.replace(slot, named=False)
        for name, slot in {**keys, **(found.members if found else {})}.items()
        if isinstance(slot, Slot) and _may_be_hoped_for(name, slot)
    }


def _may_be_hoped_for(name: str, slot: Slot) -> bool:
    is_size = bool(meanings((name,))) or is_of_a_family(name, slot.default)
    return is_size or (slot.default is REQUIRED and evident((name,), slot) is not REQUIRED)


def _builds_models(callee: Any) -> bool:
    if inspect.isclass(callee):
        return is_model_kind(callee) and not (callee.__module__.startswith("torch.") or is_a_frameworks_own(callee))
    return inspect.isfunction(callee) and not callee.__module__.startswith("torch.")
