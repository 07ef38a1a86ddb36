"""Find each distinct set of arguments, sizes aside, with which a project builds a model class."""

import ast
import dis
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path as FilePath
from typing import Any

from vitspec.implementations.arguments.family_readings import is_of_a_family
from vitspec.implementations.arguments.plan import ArgumentPlan
from vitspec.implementations.arguments.signature import ArgumentSlot, ConstructorSignature, Path, dotted, literal
from vitspec.implementations.arguments.vocabulary import NOT_OF_THE_MODEL, bare_name, is_number, roles_for
from vitspec.implementations.shipping.reader import UNREAD, Choices, Reader, Scope
from vitspec.implementations.shipping.sources import ProjectSources, SourceFile
from vitspec.implementations.shipping.values import UNKNOWN, Bound, Class, Function, Instance, real
from vitspec.locations import is_projects, is_reference, locate, shown_path
from vitspec.results import Location

_ROUNDS = 6  # of entries that mention one which the last round has read
_MOST_READINGS = 40  # of one factory, each of which takes another way at one choice
_MOST_IDLE = 8  # a choice that has changed nothing in so many entries lies in a shared helper, and is left alone


@dataclass(frozen=True)
class Factory:
    """One way in which the project builds the class."""

    name: str
    location: Location
    arguments: Mapping[Path, Any]  # sizes too, where they are not the defaults
    unread: frozenset[Path] = frozenset()  # the arguments that only running it would tell


@dataclass(frozen=True)
class Configuration:
    """The factories that differ only in sizes. The first gives its name."""

    factories: tuple[Factory, ...]
    options: Mapping[Path, Any]  # what sets it apart from the defaults, with any size that switches something on or off
    is_guess: bool  # a flag or a choice could not be read, and has its default
    numbers: tuple[Path, ...] = ()  # the options that may suit only a factory's own sizes

    @property
    def words(self) -> str:
        return ", ".join(f"{dotted(path)}={_spelt(value)}" for path, value in self.options.items())


@dataclass(frozen=True, eq=False)
class _Entry:
    """A place at which a reading can start."""

    name: str
    node: ast.AST  # whose names tell whether it may lead to the class
    line: int
    follow: Callable[[Reader], object]


def configurations(plan: ArgumentPlan) -> list[Configuration]:
    """List the configurations of a class of the project, other than the one that its defaults give.

    The arguments that the user has fixed stay as they are, and so set no two apart.
    """
    groups: dict[frozenset[tuple[Path, str]], list[Factory]] = {}
    for factory in _factories(plan.signature):
        arguments = {path: value for path, value in factory.arguments.items() if path not in plan.given}
        factory = replace(factory, arguments=arguments, unread=factory.unread.difference(plan.given))
        key = frozenset((path, mark) for path, _, mark in _options(factory, plan))
        if key:
            groups.setdefault(key, []).append(factory)

    found = []
    for key, factories in groups.items():
        read = [factory for factory in factories if not _has_unread_switch(factory, plan)]
        complete = [factory for factory in factories if not factory.unread]
        if not complete and any(key < other for other in groups):
            continue  # a helper, whose callers say what it leaves open
        factories = sorted(complete or read or factories, key=_worst_name_last)
        options = {path: value for path, value, _ in _options(factories[0], plan)}
        numbers = tuple(path for path, value in options.items() if is_number(value) and not _is_size(path, value, plan))
        found.append(Configuration(tuple(factories), options, not read, numbers))
    return found


def _worst_name_last(factory: Factory) -> tuple[bool, bool]:
    """Order private helpers after public names, and a caller that looks a factory up after the factory."""
    return factory.name.startswith("_"), factory.name.endswith(")")


def _options(factory: Factory, plan: ArgumentPlan) -> Iterator[tuple[Path, Any, str]]:
    """Yield the arguments that are more than another size, each with a text that is equal where two act alike."""
    slots = plan.signature.slots()
    for path, value in factory.arguments.items():
        if not _is_size(path, value, plan):
            yield path, value, repr(value)
        elif path in slots and not _is_size(path, slots[path].default, plan):
            yield path, value, "on"


def _is_size(path: Path, value: Any, plan: ArgumentPlan) -> bool:
    is_understood = bool(roles_for(path, value)) or is_of_a_family(path[-1], value)
    return is_understood or (path in plan.roles and bool(value))


def _has_unread_switch(factory: Factory, plan: ArgumentPlan) -> bool:
    slots = plan.signature.slots()
    return any(path not in slots or isinstance(slots[path].default, bool | str) for path in factory.unread)


def _spelt(value: Any) -> str:
    if isinstance(value, partial):
        arguments = [literal(value.func), *(f"{name}={_spelt(item)}" for name, item in value.keywords.items())]
        return f"partial({', '.join(arguments)})"
    return literal(value)


def _factories(signature: ConstructorSignature) -> list[Factory]:
    """Read each entry that mentions the class or its module, and in turn those that mention one of these entries."""
    home = _file_of(signature.make)
    if home is None:
        return []
    sources = ProjectSources(_root(home))
    wanted = dict(_wanted(signature, sources))
    if () not in wanted.values():
        return []
    module = home.parent.name if home.stem == "__init__" else home.stem
    leads = {(kind.file, kind.node.name) for kind in wanted} | {(sources.file(home), module)}
    readings = _Readings(sources, wanted, signature)
    found: list[Factory] = []
    read: set[tuple[SourceFile, str]] = set()
    fresh = set(leads)
    for _ in range(_ROUNDS):
        files = [sources.file(home), *sources.mentioning({name for _, name in fresh})]
        fresh = set()
        for file in dict.fromkeys(files):
            names = file.names_for(leads)
            for entry in _entries(file):
                if (file, entry.name) not in read and not names.isdisjoint(file.names_in(entry.node)):
                    read.add((file, entry.name))
                    found += readings.factories(entry, file)
                    if entry in readings.related:  # and not just a user of the same name
                        fresh.add((file, entry.name.partition("[")[0].partition(".")[0]))
        fresh -= leads
        if not fresh:
            break
        leads |= fresh
    own = shown_path(str(home))
    return sorted(found, key=lambda factory: factory.location.file != own)


def _file_of(kind: Any) -> FilePath | None:
    """Return the file of a class, if it is a Python file of the project's."""
    file = getattr(inspect.getmodule(kind), "__file__", None) if inspect.isclass(kind) else None
    if not file or not file.endswith(".py") or not is_projects(file) or is_reference(file):
        return None
    return FilePath(file).resolve()


def _root(file: FilePath) -> FilePath:
    """Return the working directory if the file lies in it, and else the folder that holds the file's package."""
    if file.is_relative_to(FilePath.cwd().resolve()):
        return FilePath.cwd().resolve()
    folder = file.parent
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder


def _wanted(signature: ConstructorSignature, sources: ProjectSources) -> Iterator[tuple[Class, Path]]:
    """Yield the model's class and those of its configs, each with the path of its argument."""
    for path, member in [((), signature), *signature.walk()]:
        if not isinstance(member, ConstructorSignature):
            continue
        kind = member.make
        if isinstance(kind, partial) and kind.args:  # a config that exists already, and is copied
            kind = kind.args[0] if isinstance(kind.args[0], type) else type(kind.args[0])
        file = _file_of(kind)
        node = sources.file(file).bindings.get(kind.__name__) if file else None
        if file and isinstance(node, ast.ClassDef):
            yield Class(node, sources.file(file)), path


@dataclass(frozen=True)
class _Readings:
    """The readings of one project for one class."""

    sources: ProjectSources
    wanted: Mapping[Class, Path]
    signature: ConstructorSignature
    idle: Counter[str] = field(default_factory=Counter)  # for each choice, the entries in a row that it left unchanged
    related: set[_Entry] = field(default_factory=set)  # the entries whose reading has come to a wanted class's file

    def factories(self, entry: _Entry, file: SourceFile) -> list[Factory]:
        """Read an entry once for each way that it can take at any one choice."""
        found, forks = self._read(entry, file, {})
        left = _MOST_READINGS - 1
        for text, ways in forks.items():
            numbers = range(1, len(ways))[:left] if self.idle[text] < _MOST_IDLE else ()
            left -= len(numbers)
            before = len(found)
            for number in numbers:
                known = set(map(repr, found))
                found += [other for other in self._read(entry, file, {text: number})[0] if repr(other) not in known]
            if numbers:
                self.idle[text] = self.idle[text] + 1 if len(found) == before else 0
        return found

    def _read(self, entry: _Entry, file: SourceFile, choices: Choices) -> tuple[list[Factory], dict[str, Any]]:
        """Return what one reading builds, and the ways at each choice that it met."""
        model = next(kind for kind, path in self.wanted.items() if path == ())
        reader = Reader(self.sources, model, set(self.wanted), choices)
        reader.read(partial(entry.follow, reader))
        if any(reader.has_used(kind.file) for kind in self.wanted):
            self.related.add(entry)
        forks = dict(reader.forks)
        keys = [ways[choices.get(text, 0) % len(ways)] for text, ways in forks.items()]
        name = entry.name + "".join(f"({key!r})" for key in keys if isinstance(key, str))
        location = locate(str(file.path), entry.line, entry.name)
        calls = _calls(reader, self.wanted)
        return [_factory(name, location, arguments, reader, self.signature) for arguments in calls], forks


def _entries(file: SourceFile) -> Iterator[_Entry]:
    """Yield what may build a model in a file: functions, classes and their methods, tables, and script code."""
    for name, binding in file.bindings.items():
        if isinstance(binding, ast.FunctionDef | ast.ClassDef):
            yield _Entry(name, binding, binding.lineno, partial(_called, file=file, name=name))
        if isinstance(binding, ast.ClassDef):
            for method in binding.body:
                if isinstance(method, ast.FunctionDef) and method.name != "__init__":
                    follow = partial(_called, file=file, name=name, method=method.name)
                    mentions = binding if method.decorator_list else method  # a class method calls its class `cls`
                    yield _Entry(f"{name}.{method.name}", mentions, method.lineno, follow)
        elif isinstance(binding, ast.Dict):
            for key, value in zip(binding.keys, binding.values, strict=True):
                if key is not None:
                    follow = partial(_evaluated, file=file, node=value)
                    yield _Entry(f"{name}[{ast.unparse(key)}]", value, value.lineno, follow)
        elif isinstance(binding, ast.expr):
            yield _Entry(name, binding, binding.lineno, partial(_evaluated, file=file, node=binding))
    for statement in file.statements:
        if isinstance(statement, ast.If | ast.For | ast.With):
            follow = partial(_run_as_a_script, file=file, statement=statement)
            yield _Entry(f"{file.path.name}:{statement.lineno}", statement, statement.lineno, follow)


def _called(reader: Reader, file: SourceFile, name: str, method: str = "") -> None:
    callee = reader.lookup(file, name)
    if method:
        callee = reader.attribute(callee, method)
    reader.call(callee, (), {})


def _run_as_a_script(reader: Reader, file: SourceFile, statement: ast.stmt) -> None:
    reader.run([statement], Scope(file, {"__name__": "__main__"}))


def _evaluated(reader: Reader, file: SourceFile, node: ast.expr) -> None:
    value = reader.value(node, Scope(file))
    if isinstance(value, Bound | Function) and not isinstance(node, ast.Name):  # a name has an entry of its own
        reader.call(value, (), {})


def _calls(reader: Reader, wanted: Mapping[Class, Path]) -> Iterator[dict[str, Any]]:
    """Yield the arguments of each model that a reading has built. A preset that it only makes stands for a call."""
    models = [instance for instance in reader.instances if instance.is_built]
    for instance in models:
        yield instance.attributes
    if not models:
        for instance in reader.instances[-1:]:  # any before it were the ones that it was made from
            arguments: Any = instance
            for name in reversed(next(wanted[kind] for kind in reader.ancestry(instance.kind) if kind in wanted)):
                arguments = {name: arguments}
            yield arguments


def _factory(
    name: str, location: Location, given: dict[str, Any], reader: Reader, signature: ConstructorSignature
) -> Factory:
    arguments, unread = {}, set()
    for path, slot, value in _flattened(given, reader, signature):
        if NOT_OF_THE_MODEL.fullmatch(bare_name(path)):
            continue
        if value is UNKNOWN:
            unread.add(path)
        elif slot is None or (repr(value) != repr(slot.default) and not (is_number(value) and value == slot.default)):
            arguments[path] = value
    return Factory(name, location, arguments, frozenset(unread))


def _flattened(
    given: Mapping[Any, Any], reader: Reader, signature: ConstructorSignature, prefix: Path = ()
) -> Iterator[tuple[Path, ArgumentSlot | None, Any]]:
    """Yield the path, the slot and the real value of each argument, with those of a config one by one."""
    for name, value in given.items():
        member, path = signature.members.get(name), (*prefix, name)
        if isinstance(member, ConstructorSignature):
            if isinstance(value, Instance):
                fields = reader.fields(value).items()
                value = {key: item for key, item in fields if key in value.attributes or real(item) is not UNKNOWN}
            if isinstance(value, dict):
                yield from _flattened(value, reader, member, path)
        elif member or name == UNREAD or (signature.open and isinstance(name, str) and _reads_kwargs(signature.make)):
            yield path, member, real(value)


def _reads_kwargs(kind: Any) -> bool:
    """Tell whether a constructor does anything with its **kwargs. Many take them only to ignore them."""
    code = getattr(inspect.unwrap(getattr(kind, "__init__", kind)), "__code__", None)
    if code is None or not code.co_flags & inspect.CO_VARKEYWORDS:
        return True
    name = inspect.getargs(code).varkw
    return name in code.co_cellvars or any(name in _names_of(step.argval) for step in dis.get_instructions(code))


def _names_of(operand: Any) -> tuple[Any, ...]:
    return operand if isinstance(operand, tuple) else (operand,)
