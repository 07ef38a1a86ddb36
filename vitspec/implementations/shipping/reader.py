"""Follow a factory's code on paper, to see which arguments it gives to some classes.

Only plain data is computed: numbers, texts, lists and dicts. The project's functions are followed into, and all else
gives UNKNOWN. So nothing is built, read or downloaded. In

    def vit_small(pretrained=True, **kwargs):
        options = dict(dim=384, norm=partial(nn.LayerNorm, eps=1e-6))
        options.update(kwargs)
        state = torch.hub.load_state_dict_from_url(URL)
        return ViT(window_size=7, **options)

`state` is UNKNOWN, and the call of `ViT` is noted with its three arguments. Where the way depends on something unknown,
as in `PRESETS[name]` or `if args.rope:`, the reader takes the way that `choices` says, and notes the others.
"""

import ast
import builtins
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from vitspec.implementations.shipping.sources import Imported, ProjectSources, SourceFile, imported_by
from vitspec.implementations.shipping.values import UNKNOWN, Bound, Class, Function, Instance, Member, Namespace

_MOST_STEPS = 20_000  # expressions, for one reading of one factory
_DEEPEST = 12  # calls
_LONGEST = 1_000  # of a list, a text or a loop; and the largest number that may be an exponent or repeat a list
_PURE = (dict, list, tuple, set, int, float, bool, str, len, range, min, max, round, abs, sum, sorted, zip, enumerate)
_METHODS: dict[type, list[str]] = {
    dict: ["update", "get", "pop", "setdefault", "copy", "items", "keys", "values"],
    list: ["append", "insert", "copy", "index"],
    str: ["lower", "upper", "split", "startswith", "endswith", "strip", "title"],
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, among: item in among,
    ast.NotIn: lambda item, among: item not in among,
}
_SUPER = "super().__init__"  # a name that no code can have
UNREAD = "**"  # stands among a call's keywords if it unpacks something unknown

Choices = Mapping[str, int]  # which way to take, by the text of the expression that decides it


class _Return(Exception):
    def __init__(self, value: Any) -> None:
        self.value = value


class _Stop(Exception):
    """The code raises, or the reading has taken too many steps."""


@dataclass(frozen=True)
class Scope:
    file: SourceFile
    names: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Reader:
    """One reading. The `instances` that it makes of the `wanted` classes have their arguments as attributes."""

    sources: ProjectSources
    model: Class
    wanted: Collection[Class]  # the model and its configs
    choices: Choices = field(default_factory=dict)
    instances: list[Instance] = field(default_factory=list)
    forks: dict[str, Sequence[Any]] = field(default_factory=dict)  # the ways at each choice that was met
    _globals: dict[tuple[SourceFile, str], Any] = field(default_factory=dict)
    _steps: int = 0
    _depth: int = 0

    def read(self, entry: Callable[[], object]) -> None:
        """Follow an entry as far as it goes."""
        try:
            entry()
        except (_Stop, _Return, RecursionError):
            return

    # Names

    def lookup(self, file: SourceFile, name: str) -> Any:
        """Return what a top-level name of a file stands for."""
        if (file, name) not in self._globals:
            self._globals[file, name] = UNKNOWN  # for names that are defined by each other
            self._globals[file, name] = self._defined(file, name)
        return self._globals[file, name]

    def has_used(self, file: SourceFile) -> bool:
        """Tell whether the reading has looked up one of a file's names, or the file itself as a module."""
        return any(holder is file or value is file for (holder, _), value in self._globals.items())

    def _defined(self, file: SourceFile, name: str) -> Any:
        match binding := file.bindings.get(name):
            case Imported():
                return self._imported(binding, file)
            case ast.FunctionDef():
                return Function(binding, file)
            case ast.ClassDef():
                return Class(binding, file)
            case ast.expr():
                return self.value(binding, Scope(file))
        for star in file.star_imports:
            module = self.sources.module(star, file)
            if module and self.lookup(module, name) is not UNKNOWN:
                return self.lookup(module, name)
        return self.sources.submodule(file, name) or UNKNOWN

    def _imported(self, imported: Imported, importer: SourceFile) -> Any:
        module = self.sources.module(imported, importer)
        if module is None:
            return UNKNOWN if imported.level else Member(".".join(filter(None, (imported.module, imported.name))))
        if imported.name is None:
            return module
        if module is importer:  # `from . import layers`, in a package's own file
            return self.sources.submodule(module, imported.name) or UNKNOWN
        return self.lookup(module, imported.name)

    def attribute(self, holder: Any, name: str) -> Any:
        match holder:
            case SourceFile():
                return Namespace(holder) if name == "__dict__" else self.lookup(holder, name)
            case Member():
                return Member(f"{holder.name}.{name}")
            case Instance() if name == "__dict__":
                return self.fields(holder)
            case Instance() if name in holder.attributes:
                return holder.attributes[name]
            case Instance():
                return self._member(holder.kind, name, holder)
            case Class():
                return self._member(holder, name, holder)
        return getattr(holder, name) if name in _METHODS.get(type(holder), ()) else UNKNOWN

    def ancestry(self, kind: Class) -> list[Class]:
        """List a class and those of its bases that are the project's, nearest first."""
        found = [kind]
        for known in found:  # which grows meanwhile
            bases = [self.value(base, Scope(known.file)) for base in known.node.bases]
            found += [base for base in bases if isinstance(base, Class) and base not in found]
        return found

    def _member(self, kind: Class, name: str, holder: Any) -> Any:
        for owner in self.ancestry(kind):
            for statement in owner.node.body:
                if isinstance(statement, ast.FunctionDef) and statement.name == name:
                    function, marks = Function(statement, owner.file), set(map(ast.unparse, statement.decorator_list))
                    if "classmethod" in marks:
                        return Bound(function, (kind,))
                    if "property" in marks:
                        return self.call(function, [holder], {})
                    return (
                        Bound(function, (holder,)) if holder is not kind and "staticmethod" not in marks else function
                    )
                if name == _assigned_name(statement) and getattr(statement, "value", None):
                    return self.value(statement.value, Scope(owner.file))  # type: ignore[attr-defined]
        return UNKNOWN

    def fields(self, instance: Instance) -> dict[str, Any]:
        """Return the attributes of an object, with those that its classes give a default."""
        names = [name for name in self._field_names(instance.kind) if name not in instance.attributes]
        return {name: self.attribute(instance, name) for name in names} | instance.attributes

    def _field_names(self, kind: Class) -> list[str]:
        names: list[str] = []
        for owner in reversed(self.ancestry(kind)):
            names += filter(None, map(_assigned_name, owner.node.body))
        return list(dict.fromkeys(names))

    # Calls

    def call(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        match callee:
            case Bound():
                return self.call(callee.callee, [*callee.args, *args], callee.kwargs | kwargs)
            case Function():
                return self._enter(callee, args, kwargs)
            case Class():
                return self._construct(Instance(callee), self.ancestry(callee), *args, **_named_only(kwargs))
            case partial():
                return callee(*args, **_named_only(kwargs))
            case Member():
                return self._of_a_library(callee.name, args, kwargs)
        is_update = getattr(callee, "__name__", "") in ("dict", "update", "get", "pop", "setdefault", "append")
        if not callable(callee) or (any(item is UNKNOWN for item in args) and not is_update):
            return UNKNOWN
        if callee is range and any(not isinstance(item, int) or abs(item) > _LONGEST for item in args):
            return UNKNOWN
        if getattr(callee, "__name__", "") in ("dict", "update") and args and args[0] is UNKNOWN:
            args, kwargs = (), {UNREAD: UNKNOWN, **kwargs}
        result = _computed(callee, *args, **kwargs)
        return list(result) if isinstance(result, range | Iterator) or "dict_" in type(result).__name__ else result

    def _of_a_library(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Stand in for the few functions of the standard library that factories are made of."""
        first = args[0] if args else None
        match name.removeprefix("builtins."), first:
            case "functools.partial", _ if args:
                return Bound(first, tuple(args[1:]), kwargs)
            case "dataclasses.field", _:
                return kwargs["default"] if "default" in kwargs else self.call(kwargs.get("default_factory"), (), {})
            case "dataclasses.replace" | "copy.copy" | "copy.deepcopy" | "copy.replace", Instance():
                return self._noted(replace(first, attributes=first.attributes | kwargs))
            case "copy.copy" | "copy.deepcopy", dict():
                return dict(first)
            case "dataclasses.asdict" | "vars", Instance():
                return self.fields(first)
            case "getattr", SourceFile() | Instance() if len(args) > 1 and isinstance(args[1], str):
                return self.attribute(first, args[1])
        return UNKNOWN

    def _construct(self, instance: Instance, classes: Sequence[Class], /, *args: Any, **kwargs: Any) -> Instance:
        """Follow the first constructor that one of `classes` has. That of a wanted class is noted, and not entered."""
        for place, kind in enumerate(classes):
            constructor = _method(kind, "__init__")
            if constructor is None:
                continue
            if kind in self.wanted:
                instance.attributes |= _by_name(constructor, args) | kwargs
                return self._noted(instance)
            inherited = {_SUPER: partial(self._construct, instance, classes[place + 1 :])}
            self._enter(Function(constructor, kind.file, inherited), [instance, *args], kwargs)
            return instance
        if classes:  # a dataclass
            instance.attributes |= dict(zip(self._field_names(instance.kind), args, strict=False)) | kwargs
        return self._noted(instance) if classes else instance

    def _noted(self, instance: Instance) -> Instance:
        """Note an object of a wanted class. A subclass of the model that has methods of its own is another model."""
        classes = self.ancestry(instance.kind)
        if self.model in classes:
            instance.is_built = True
            for kind in classes[: classes.index(self.model)]:
                methods = [member for member in kind.node.body if isinstance(member, ast.FunctionDef)]
                if any(method.name != "__init__" and not method.decorator_list for method in methods):
                    return instance
        if any(kind in self.wanted for kind in classes):
            self.instances.append(instance)
        return instance

    def _enter(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._depth >= _DEEPEST:
            return UNKNOWN
        scope = Scope(function.file, function.enclosing | self._parameters(function, args, dict(kwargs)))
        self._depth += 1
        try:
            if isinstance(function.node, ast.Lambda):
                return self.value(function.node.body, scope)
            self.run(function.node.body, scope)
        except _Return as returned:
            return returned.value
        finally:
            self._depth -= 1
        return None

    def _parameters(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Bind a call's arguments. A required one that is not given is unknown, or a dataclass at its defaults."""
        declared, outer = function.node.args, Scope(function.file, function.enclosing)
        by_place = [*declared.posonlyargs, *declared.args]
        defaults = [None] * (len(by_place) - len(declared.defaults)) + declared.defaults + declared.kw_defaults
        names = dict(zip([parameter.arg for parameter in by_place], args, strict=False))
        for parameter, default in zip([*by_place, *declared.kwonlyargs], defaults, strict=True):
            if parameter.arg in kwargs:
                names[parameter.arg] = kwargs.pop(parameter.arg)
            elif parameter.arg not in names and default is not None:
                names[parameter.arg] = self.value(default, outer)
            elif parameter.arg not in names:
                kind = self.value(parameter.annotation, outer) if parameter.annotation else None
                names[parameter.arg] = Instance(kind) if isinstance(kind, Class) and _is_a_dataclass(kind) else UNKNOWN
        if declared.vararg:
            names[declared.vararg.arg] = tuple(args[len(by_place) :])
        if declared.kwarg:
            names[declared.kwarg.arg] = kwargs
        return names

    # Statements

    def run(self, statements: Sequence[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            match statement:
                case ast.Return():
                    raise _Return(self.value(statement.value, scope) if statement.value else None)
                case ast.Raise():
                    raise _Stop
                case ast.Expr():
                    self.value(statement.value, scope)
                case ast.Assign() | ast.AnnAssign() if statement.value:
                    value = self.value(statement.value, scope)
                    for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                        self._assign(target, value, scope)
                case ast.AugAssign():
                    combined = ast.BinOp(statement.target, statement.op, statement.value)
                    self._assign(statement.target, self.value(combined, scope), scope)
                case ast.If():
                    self.run(statement.body if self._holds(statement.test, scope) else statement.orelse, scope)
                case ast.For():
                    for item in _items(self.value(statement.iter, scope)):
                        self._assign(statement.target, item, scope)
                        self.run(statement.body, scope)
                case ast.With() | ast.Try():
                    self.run(statement.body, scope)
                case ast.FunctionDef():
                    scope.names[statement.name] = Function(statement, scope.file, scope.names)
                case ast.Import() | ast.ImportFrom():
                    for name, imported in imported_by(statement).items():
                        scope.names[name] = self._imported(imported, scope.file)
                case ast.While() | ast.Match() | ast.Delete():  # what these may change is no longer known
                    for node in ast.walk(statement):
                        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                            scope.names[node.id] = UNKNOWN

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name():
                scope.names[target.id] = value
            case ast.Tuple() | ast.List():
                is_known = isinstance(value, list | tuple) and len(value) == len(target.elts)
                for place, part in enumerate(target.elts):
                    self._assign(part, value[place] if is_known else UNKNOWN, scope)
            case ast.Attribute():
                holder = self.value(target.value, scope)
                if isinstance(holder, Instance) and not holder.is_built:
                    holder.attributes[target.attr] = value
            case ast.Subscript():
                holder, key = self.value(target.value, scope), self.value(target.slice, scope)
                if isinstance(holder, dict | list):
                    _computed(operator.setitem, holder, UNREAD if key is UNKNOWN else key, value)

    def _holds(self, test: ast.expr, scope: Scope) -> bool:
        value = self.value(test, scope)
        return bool(self._chosen(test, (False, True)) if value is UNKNOWN else value)

    def _chosen(self, deciding: ast.expr, ways: Sequence[Any]) -> Any:
        text = ast.unparse(deciding)
        self.forks.setdefault(text, ways)
        return ways[self.choices.get(text, 0) % len(ways)]

    # Expressions

    def value(self, node: ast.expr, scope: Scope) -> Any:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise _Stop
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._named(node.id, scope)
            case ast.Attribute():
                return self.attribute(self.value(node.value, scope), node.attr)
            case ast.Call():
                return self._called(node, scope)
            case ast.Lambda():
                return Function(node, scope.file, scope.names)
            case ast.IfExp():
                return self.value(node.body if self._holds(node.test, scope) else node.orelse, scope)
            case ast.Subscript():
                return self._entry(node, scope)
            case ast.Slice():
                ends = [self.value(end, scope) if end else None for end in (node.lower, node.upper, node.step)]
                return UNKNOWN if UNKNOWN in ends else slice(*ends)
            case ast.List() | ast.Tuple() | ast.Set():
                entries = self._spread(node.elts, scope)
                return tuple(entries) if isinstance(node, ast.Tuple) else entries
            case ast.Dict():
                keys = [self.value(key, scope) if key else None for key in node.keys]
                return self._table(list(zip(keys, node.values, strict=True)), scope, node.keys)
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp() if len(node.generators) == 1:
                return self._comprehended(node, scope)
            case ast.BoolOp():
                for operand in node.values:
                    value = self.value(operand, scope)
                    if value is UNKNOWN or bool(value) is isinstance(node.op, ast.Or):
                        break
                return value
            case ast.UnaryOp():
                return _operated(node.op, self.value(node.operand, scope))
            case ast.BinOp():
                return _operated(node.op, self.value(node.left, scope), self.value(node.right, scope))
            case ast.Compare(ops=[comparison], comparators=[right]):
                return _operated(comparison, self.value(node.left, scope), self.value(right, scope))
        return UNKNOWN

    def _named(self, name: str, scope: Scope) -> Any:
        if name in scope.names:
            return scope.names[name]
        found = self.lookup(scope.file, name)
        if found is not UNKNOWN or name in scope.file.bindings:
            return found
        if getattr(builtins, name, None) in _PURE:
            return getattr(builtins, name)
        return Member(f"builtins.{name}") if hasattr(builtins, name) else UNKNOWN

    def _called(self, node: ast.Call, scope: Scope) -> Any:
        match node.func:
            case ast.Name(id="globals"):
                return Namespace(scope.file)
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr="__init__"):
                callee = scope.names.get(_SUPER, UNKNOWN)
            case _:
                callee = self.value(node.func, scope)
        args = self._spread(node.args, scope)
        names = [keyword.arg for keyword in node.keywords]
        kwargs = self._table([(keyword.arg, keyword.value) for keyword in node.keywords], scope, names)
        return self.call(callee, args, kwargs)

    def _spread(self, nodes: Sequence[ast.expr], scope: Scope) -> list[Any]:
        entries = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                entries += _items(self.value(node.value, scope))
            else:
                entries.append(self.value(node, scope))
        return entries

    def _table(self, pairs: Sequence[tuple[Any, ast.expr]], scope: Scope, written: Sequence[Any]) -> dict[Any, Any]:
        """Make a dict of keys and expressions. Where no key is `written`, the expression is unpacked."""
        table: dict[Any, Any] = {}
        for (key, node), is_written in zip(pairs, written, strict=True):
            value = self.value(node, scope)
            if is_written:
                _computed(operator.setitem, table, UNREAD if key is UNKNOWN else key, value)
            else:
                table |= value if isinstance(value, dict) else {UNREAD: UNKNOWN}
        return table

    def _entry(self, node: ast.Subscript, scope: Scope) -> Any:
        holder, key = self.value(node.value, scope), self.value(node.slice, scope)
        if isinstance(holder, Namespace):
            return self.lookup(holder.file, key) if isinstance(key, str) else UNKNOWN
        if isinstance(holder, dict) and holder and key is UNKNOWN:
            key = self._chosen(node.slice, list(holder))
        return _computed(operator.getitem, holder, key)

    def _comprehended(self, node: ast.ListComp | ast.GeneratorExp | ast.DictComp, scope: Scope) -> Any:
        (loop,), inner = node.generators, Scope(scope.file, dict(scope.names))
        items, entries = self.value(loop.iter, scope), []
        if not isinstance(items, list | tuple | dict):
            return UNKNOWN
        for item in _items(items):
            self._assign(loop.target, item, inner)
            tests = [self.value(test, inner) for test in loop.ifs]
            if UNKNOWN in tests:
                return UNKNOWN
            if all(tests):
                entry = ast.Tuple([node.key, node.value]) if isinstance(node, ast.DictComp) else node.elt
                entries.append(self.value(entry, inner))
        return _computed(dict, entries) if isinstance(node, ast.DictComp) else entries


def _computed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Apply one of Python's own functions to plain data. What it makes of anything else is unknown."""
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError):
        return UNKNOWN


def _operated(op: ast.AST, *operands: Any) -> Any:
    if type(op) not in _OPERATORS or any(operand is UNKNOWN for operand in operands):
        return UNKNOWN
    is_of_none = isinstance(op, ast.Is | ast.IsNot) and any(operand is None for operand in operands)
    if any(isinstance(operand, Member) for operand in operands) and not is_of_none:
        return UNKNOWN
    repeats = isinstance(op, ast.Mult) and any(isinstance(operand, Sized) for operand in operands)
    if (repeats or isinstance(op, ast.Pow)) and any(_is_long(operand) for operand in operands):
        return UNKNOWN
    result = _computed(_OPERATORS[type(op)], *operands)
    is_huge = isinstance(result, int) and result.bit_length() > _LONGEST
    return UNKNOWN if is_huge or (isinstance(result, Sized) and _is_long(result)) else result


def _is_long(value: Any) -> bool:
    length = len(value) if isinstance(value, Sized) else value
    return isinstance(length, int) and length > _LONGEST


def _items(value: Any) -> list[Any]:
    return list(value)[:_LONGEST] if isinstance(value, list | tuple | dict) else [UNKNOWN]


def _assigned_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _method(kind: Class, name: str) -> ast.FunctionDef | None:
    for member in kind.node.body:
        if isinstance(member, ast.FunctionDef) and member.name == name:
            return member
    return None


def _is_a_dataclass(value: Any) -> bool:
    return isinstance(value, Class) and any("dataclass" in ast.unparse(mark) for mark in value.node.decorator_list)


def _named_only(kwargs: dict[Any, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if isinstance(name, str)}


def _by_name(constructor: ast.FunctionDef, args: Sequence[Any]) -> dict[str, Any]:
    _, *parameters = [*constructor.args.posonlyargs, *constructor.args.args]
    return dict(zip([parameter.arg for parameter in parameters], args, strict=False))
