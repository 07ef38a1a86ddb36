"""Read the arguments of a class, a factory function or a config object, without building a model."""

import ast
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
from vitspec.implementations.arguments.family_readings import is_of_a_family
from vitspec.implementations.arguments.roles import STRUCTURE, Role
from vitspec.implementations.arguments.signature import REQUIRED, ArgumentSlot, ConstructorSignature
from vitspec.implementations.arguments.vocabulary import evident, meanings

_DEEPEST = 4  # of nested configs, and of calls that pass **kwargs on
_VISION = "vision_config"


def of_callable(target: Callable[..., Any], depth: int = 0) -> ConstructorSignature:
    """Read the arguments of a class or a function, with those of its configs and those that **kwargs may reach."""
    random_keys = key_arguments(target)
    members: dict[str, ArgumentSlot | ConstructorSignature] = {}
    takes_any = False
    for parameter in _parameters(target):
        if parameter.name in random_keys:
            continue
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            members[parameter.name] = _member(target, parameter, depth)
        elif parameter.kind is parameter.VAR_KEYWORD:
            takes_any = True
    if takes_any and depth < _DEEPEST:
        for name, slot in _passed_on(target, depth).items():
            members.setdefault(name, slot)
    if isinstance(target, partial):
        for name in target.keywords:
            if isinstance(members.get(name), ConstructorSignature):  # a config that is bound stays as it is
                del members[name]
    return ConstructorSignature(f"{getattr(_bare(target), '__name__', 'model')}(", target, members, open=takes_any)


def of_config_class(kind: type, depth: int = 0) -> ConstructorSignature:
    """Read a dataclass or any class whose constructor takes the settings, or one that holds them as attributes."""
    signature = of_callable(kind, depth)
    if not signature.members and not signature.open and not inspect.isabstract(kind):
        return of_config(kind(), "", depth)

    members: dict[str, ArgumentSlot | ConstructorSignature] = {}
    # A size can also be a property that the constructor sets, as the number of labels is in transformers.
    for name, attribute in inspect.getmembers(kind):
        if isinstance(attribute, property) and attribute.fset and Role.CLASSES in meanings((name,)):
            members[name] = ArgumentSlot(1)
    for name, member in signature.members.items():
        is_guessed = isinstance(member, ArgumentSlot) and not member.named
        if not (is_guessed and name in members):
            members[name] = member
    if _VISION in getattr(kind, "sub_configs", ()) and depth < _DEEPEST:
        members |= towers_of(kind(), depth)
    return dataclasses.replace(signature, members=members)


def towers_of(config: Any, depth: int = 0) -> dict[str, ConstructorSignature]:
    """Read the configs inside that of a composite model of transformers, whose classes only an instance shows."""
    names = getattr(config, "sub_configs", ())
    if _VISION not in names:
        return {}
    towers = {}
    for name in names:
        inner = getattr(config, name, None)
        if inner is not None:
            towers[name] = _of_tower(inner, depth + 1)
    return towers


def _of_tower(config: Any, depth: int) -> ConstructorSignature:
    """Describe new configs of this one's class, which begin with its values and work out anew what it derived."""
    signature = of_config_class(type(config), depth)
    members, own = dict(signature.members), {}
    for name, member in signature.members.items():
        if isinstance(member, ArgumentSlot) and member.default is not None:
            value = getattr(config, name, member.default)
            if value != member.default:
                own[name] = value
                members[name] = dataclasses.replace(member, default=value)

    def make(**changes: Any) -> Any:
        if not changes:
            return copy.deepcopy(config)
        return type(config)(**own | changes)

    return dataclasses.replace(signature, make=make, members=members, required=False, is_tower=True)


def of_config(base: Any, name: str, depth: int = 0) -> ConstructorSignature:
    """Read a dict, namespace or config object that exists already. Its copies differ in the members that are set."""
    members = {key: _of_value(value, f"{name}.{key}", depth + 1) for key, value in entries(base).items()}
    if isinstance(base, Mapping):
        opening = f"dict({name}, " if name.isidentifier() else "dict("
    elif isinstance(base, type):
        opening = f"{base.__name__}("
    else:
        opening = f"{type(base).__name__}("
    return ConstructorSignature(opening, partial(_amended, base), members, open=isinstance(base, Mapping))


def entries(config: Any) -> dict[str, Any]:
    """Return the settings in a config object, or none if it is something else."""
    if is_model(config) or isinstance(config, Tensor | ModuleType | partial) or inspect.isroutine(config):
        return {}
    is_class = isinstance(config, type)
    if is_class and (is_model_kind(config) or dataclasses.is_dataclass(config)):
        return {}
    if dataclasses.is_dataclass(config):
        found = {field.name: getattr(config, field.name) for field in dataclasses.fields(config) if field.init}
    elif isinstance(config, tuple) and hasattr(config, "_fields"):
        found = dict(zip(config._fields, config, strict=True))
    elif not is_class and hasattr(type(config), "items") and hasattr(type(config), "__getitem__"):
        found = dict(config.items())
    elif hasattr(config, "__dict__"):
        attributes = dict(vars(config)) if is_class else {**vars(type(config)), **vars(config)}
        found = {key: value for key, value in attributes.items() if not hasattr(value, "__get__")}
    else:
        return {}
    return {key: value for key, value in found.items() if isinstance(key, str) and not key.startswith("_")}


def sizes_in(signature: ConstructorSignature) -> int:
    """Count the arguments whose names look like sizes of a ViT."""
    return sum(bool(STRUCTURE.intersection(meanings(path))) for path in signature.slots())


def namespace_of(target: Any) -> dict[str, Any]:
    """Return the globals that a function or a constructor sees."""
    return getattr(_function(target), "__globals__", {})


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the globals and attributes that some code names, also in the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def constants_in(code: CodeType) -> Iterator[Any]:
    """Yield the constants of some code, also those of the functions inside it."""
    for constant in code.co_consts:
        yield constant
        if isinstance(constant, CodeType):
            yield from constants_in(constant)


def _amended(base: Any, /, **changes: Any) -> Any:
    """Copy a config of any kind, with some settings changed."""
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


def _of_value(value: Any, name: str, depth: int) -> ArgumentSlot | ConstructorSignature:
    """Read a default as a config if it holds any size, and else as one value."""
    if depth < _DEEPEST and entries(value):
        config = of_config(value, name, depth)
        if any(meanings((name.rpartition(".")[2], *path)) for path in config.slots()):
            return dataclasses.replace(config, required=False)
    return ArgumentSlot(value)


def _member(owner: Any, parameter: inspect.Parameter, depth: int) -> ArgumentSlot | ConstructorSignature:
    """Read one parameter: as a config if its default or its annotation is one, and else as one value."""
    default, annotation = parameter.default, _resolved(parameter.annotation, owner)
    field = getattr(owner, "__dataclass_fields__", {}).get(parameter.name)
    if field and field.default_factory is not dataclasses.MISSING:
        default = field.default_factory()

    # A dataclass stands in for an instance of it, since both give their fields' defaults as attributes.
    if depth < _DEEPEST and isinstance(default, type) and dataclasses.is_dataclass(default) and _may_be_config(default):
        config = of_config_class(default, depth + 1)
        if sizes_in(config):
            return dataclasses.replace(config, required=False, is_class_default=True)
    if default is not REQUIRED and default is not None:
        return _of_value(default, _global_name(default, owner) or parameter.name, depth)

    kinds = [annotation, *get_args(annotation)]
    if parameter.name == "config":
        kinds.insert(1, getattr(owner, "config_class", None))
    for kind in kinds:
        if depth < _DEEPEST and _may_be_config(kind):
            config = of_config_class(kind, depth + 1)
            # An optional config of any kind, such as a backbone's, shows only the properties that all of them have.
            own = [path for path in config.slots() if default is REQUIRED or not _is_property(kind, path[0])]
            if any(meanings((parameter.name, *path)) for path in own):
                return dataclasses.replace(config, required=default is REQUIRED)
    return ArgumentSlot(default, annotation)


def _global_name(value: Any, owner: Any) -> str | None:
    for name, other in namespace_of(owner).items():
        if other is value:
            return name
    return None


def _is_property(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), property)


def _may_be_config(kind: Any) -> bool:
    if not isinstance(kind, type) or get_origin(kind) or is_model_kind(kind) or issubclass(kind, Tensor):
        return False
    if is_a_frameworks_own(kind):
        return False
    return kind.__module__.partition(".")[0] not in ("builtins", "typing", "torch", "collections", "pathlib", "types")


def _resolved(annotation: Any, owner: Any) -> Any:
    """Return an annotation as an object, or None if there is none."""
    if annotation is REQUIRED:
        return None
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, dict(namespace_of(owner)))
    except (NameError, AttributeError, SyntaxError, TypeError):  # as for a name that only type checkers import
        return None


def _bare(target: Any) -> Any:
    while isinstance(target, partial):
        target = target.func
    return target


def _function(target: Any) -> Any:
    """Return the function whose code runs when a class, a partial or a decorated function is called."""
    target = _bare(target)
    if inspect.isclass(target):
        target = target.__init__
    return inspect.unwrap(target)


def _parameters(target: Any) -> list[inspect.Parameter]:
    if framework_of(target):  # whose metaclasses hide the constructor
        _, *parameters = inspect.signature(target.__init__).parameters.values()
        return [parameter for parameter in parameters if not _is_added_by_linen(parameter)]
    has_no_constructor = inspect.isclass(target) and target.__init__ in (nn.Module.__init__, object.__init__)
    if has_no_constructor and not issubclass(target, tuple):
        return []
    try:
        return list(inspect.signature(target).parameters.values())
    except ValueError:  # written in C
        return []


def _is_added_by_linen(parameter: inspect.Parameter) -> bool:
    return parameter.name in ("parent", "name") and parameter.default is not REQUIRED


def _passed_on(target: Any, depth: int) -> dict[str, ArgumentSlot]:
    """Guess the sizes that **kwargs may reach: a base class's, those of something it calls, and keys that it reads."""
    target = _bare(target)
    code = getattr(_function(target), "__code__", None)
    if code is None:
        return {}
    candidates: dict[str, ArgumentSlot | ConstructorSignature] = {}
    for constant in code.co_consts:
        if isinstance(constant, str) and constant.isidentifier():
            candidates[constant] = ArgumentSlot(None)
    callees = [of_callable(callee, depth + 1) for callee in _callees(target, code)]
    if callees:
        candidates |= max(callees, key=sizes_in).members

    slots = {}
    for name, member in candidates.items():
        if isinstance(member, ArgumentSlot) and _may_be_hoped_for(name, member):
            slots[name] = dataclasses.replace(member, named=False)
    return slots


def _callees(target: Any, code: CodeType) -> list[Any]:
    """List what a constructor may pass its **kwargs to: its base class, and the models and functions that it names."""
    with_constructors = [kind for kind in getattr(target, "__mro__", ()) if "__init__" in vars(kind)]
    bases = with_constructors[1:2]
    if framework_of(target):  # whose **kwargs go to its base class
        return [base for base in bases if not is_a_frameworks_own(base)]
    scope = namespace_of(target)
    mentioned = [scope.get(name) for name in names_in(code)]
    for value in list(mentioned):
        if isinstance(value, ModuleType):
            mentioned += [vars(value).get(name) for name in code.co_names]
    return bases + [value for value in mentioned if _builds_models(value) and value is not target]


def _may_be_hoped_for(name: str, slot: ArgumentSlot) -> bool:
    is_size = bool(meanings((name,))) or is_of_a_family(name, slot.default)
    return is_size or (slot.default is REQUIRED and evident((name,), slot) is not REQUIRED)


def _builds_models(callee: Any) -> bool:
    if inspect.isclass(callee):
        return is_model_kind(callee) and not (callee.__module__.startswith("torch.") or is_a_frameworks_own(callee))
    return inspect.isfunction(callee) and not callee.__module__.startswith("torch.")


def with_examples(signature: ConstructorSignature) -> ConstructorSignature:
    """Give required arguments the values of the file's first call, or its argparse defaults. Nothing is run."""
    try:
        tree = ast.parse(inspect.getsource(inspect.getmodule(signature.make) or signature.make))
    except (OSError, TypeError):  # built in a notebook or a shell, so there is no file
        return signature
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    written = [*_argparse_defaults(calls), *_arguments_of_first_call(calls, signature)]

    scope, examples = namespace_of(signature.make), {}
    for name, node in written:
        if isinstance(node, ast.Name) and isinstance(scope.get(node.id), int | float):
            examples[name] = scope[node.id]
        else:
            with suppress(ValueError, TypeError):  # an expression, which only running the file would settle
                examples[name] = ast.literal_eval(node)
    for path, slot in signature.slots().items():
        if slot.default is REQUIRED and path[-1] in examples:
            signature = signature.having(path, dataclasses.replace(slot, default=examples[path[-1]], supplied=True))
    return signature


def _arguments_of_first_call(calls: list[ast.Call], signature: ConstructorSignature) -> list[tuple[str, ast.expr]]:
    for call in calls:
        if ast.unparse(call.func) == getattr(signature.make, "__name__", None):
            keywords = [(keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg]
            return [*zip(signature.members, call.args, strict=False), *keywords]
    return []


def _argparse_defaults(calls: list[ast.Call]) -> Iterator[tuple[str, ast.expr]]:
    for call in calls:
        flags = [node.value for node in call.args if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        if not flags or not ast.unparse(call.func).endswith(".add_argument"):
            continue
        name = max(flags, key=len).lstrip("-").replace("-", "_")
        for keyword in call.keywords:
            if keyword.arg == "default":
                yield name, keyword.value
