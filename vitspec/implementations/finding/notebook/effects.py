"""What a statement may change, from its syntax and from that of the project's functions that it calls.

    for layer in model.layers:      # `layer` stands for something inside `model.layers`,
        layer.scale = 1.0           # so this changes `model`

The answer errs towards too much. A statement that is picked in vain is only run, under a watch. If it then fails,
damage.py looks at the real objects before anything is given up.
"""

import ast
import builtins
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from vitspec.compat import warnings_ignored
from vitspec.implementations.finding.notebook.cells import IPYTHON
from vitspec.implementations.finding.notebook.statements import (
    EVERYTHING,
    Comprehension,
    Definition,
    Function,
    bound,
    called_name,
    declared_global,
    local_names,
    now,
    parameters,
    read,
    root,
    text_name,
)

# Calls that leave a model's structure and a config's values alone, and so do their arguments'.
_ONLY_READS = re.compile(
    r"get|items|keys|values|index|count|join|format|copy|deepcopy|clone|(named_)?(parameters|buffers|modules|children)"
    r"|state_dict|forward|train|eval|zero_grad|backward|step|fit|evaluate|predict|to|cpu|cuda|summary|display|p?print"
    r"|(save|dump|export|write|log|plot|show|imshow)(s|fig|z|text|_\w+)?"
)
_GIVES_A_PART = re.compile(
    r"get(_submodule|_parameter|_buffer)?|items|values|pop|setdefault|(named_)?(parameters|buffers|modules|children)"
    r"|train|eval|to|cpu|cuda|float|double|half|detach|view|reshape|numpy"
)
_CHANGES_ITS_OBJECT = re.compile(
    r"pop\w*|(set|register|add)\w*|apply|update|append|extend|insert|remove|clear|sort|reverse|\w+_"
)
IN_PLACE = ("fill", "sort", "put", "shuffle", "copyto", "fill_diagonal", "setitem")  # and all that end in `_`
_COPIES = ("copy", "deepcopy", "clone", "len", "int", "float", "str", "bool", "range", "sum", "repr", "open")
_HOLDS_ITS_ARGUMENTS = ("append", "extend", "insert", "add", "update", "setdefault")
_WRITES_A_FILE = re.compile(r"(save|dump|export|write|to_|copy|move)\w*")
_SETS_UP_A_LIBRARY = re.compile(r"(?!set_default_(device|tensor))(set|use|enable|disable|register)_\w+|\w*seed|chdir")
_REACH_ANY_NAME = ("exec", "eval", "globals", "locals")
_RUN_UNASKED = ("__init__", "__post_init__", "__new__", "__enter__", "__exit__")


class How(Enum):
    BOUND = auto()  # the name gets another value
    SET = auto()  # an attribute or an item of the object is set or deleted
    CALLED = auto()  # one of its methods is called
    HANDED = auto()  # it is an argument of a call whose result is thrown away
    LENT = auto()  # it is an argument of a call whose result is used
    INSIDE = auto()  # a function of the project's changes the globals of its own module
    PERHAPS = auto()  # the statement is worth running, but nothing is held against the object if it fails


@dataclass(frozen=True)
class Place:
    """An object, as a name and the attributes that lead on from it."""

    name: str
    steps: tuple[str, ...] = ()
    is_exact: bool = True  # if not, it is that object or something inside it

    def within(self) -> "Place":
        return replace(self, is_exact=False)

    def then(self, rest: "Place") -> "Place":
        """Where `rest` leads if its name stands for this place."""
        return Place(self.name, self.steps + rest.steps, rest.is_exact) if self.is_exact else self


@dataclass(frozen=True)
class Change:
    place: Place
    how: How
    word: str = ""  # the attribute that is set, or the function or method that is called
    caller: str = ""  # for an argument, the name that the call begins with: `wandb` in `wandb.init(config=config)`
    by_keyword: bool = False


@dataclass(frozen=True)
class _Origin:
    place: Place
    is_held: bool = False  # the value was made with it and may hold it, as `Trainer(model)` holds `model`
    is_element: bool = False  # it is held since it was put into a list or a dict


Aliases = dict[str, set[_Origin]]  # what each variable may stand for


@dataclass(frozen=True)
class _Summary:
    """What a call of a function may change and return, in terms of its parameters and of globals."""

    changes: frozenset[Change] = frozenset()
    returns: frozenset[_Origin] = frozenset()


@dataclass(frozen=True)
class _Callee:
    module: "Effects"
    function: Function
    receiver: ast.expr | None = None  # what `self` is


class Effects:
    """Of the statements of one notebook or module. `folder` is where its project's own modules are."""

    def __init__(self, statements: Sequence[ast.stmt], folder: Path, others: "dict[Path, Effects] | None" = None):
        self._folder = folder
        self._local_modules = {file.stem for file in folder.glob("*.py")}
        self._local_modules |= {file.parent.name for file in folder.glob("*/__init__.py")}
        self._others = {} if others is None else others
        self._summaries: dict[Function, _Summary] = {}
        self._definitions: dict[str, list[Definition]] = {}
        self._methods: dict[str, list[Function]] = {}
        self.imported: dict[str, str] = {}  # each name, with its dotted path
        for statement in statements:
            for node in now(statement):
                self._register(node)

    def _register(self, node: ast.AST) -> None:
        if isinstance(node, Definition):
            self._definitions.setdefault(node.name, []).append(node)
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._register_other_name(target, node.value)
        elif isinstance(node, ast.For):
            self._register_other_name(node.target, node.iter)
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, Function):
                    self._methods.setdefault(member.name, []).append(member)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                first = alias.name.partition(".")[0]
                self.imported[alias.asname or first] = alias.name if alias.asname else first
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                self.imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"

    def is_harmless_loan(self, change: Change) -> bool:
        """Whether it only hands something to an installed library or an object, and its name tells of no change."""
        if change.how not in (How.HANDED, How.LENT) or _CHANGES_ITS_OBJECT.fullmatch(change.word):
            return False
        if change.word in IN_PLACE or self.is_projects(change.caller):
            return False
        library = self.imported.get(change.caller, "builtins").partition(".")[0]
        return library in sys.modules or find_spec(library) is not None

    def _register_other_name(self, target: ast.expr, value: ast.expr) -> None:
        """As in `step = lambda: ...` and `for step in (train, test):`."""
        meant: list[Definition] = []
        for element in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
            if isinstance(element, ast.Lambda):
                meant.append(_as_function(element))
            elif isinstance(element, ast.Name):
                meant += self._definitions.get(element.id, ())
        if meant and isinstance(target, ast.Name):
            self._definitions.setdefault(target.id, []).extend(meant)

    def is_projects(self, name: str) -> bool:
        """Whether the name was imported from a module beside the notebook."""
        first = self.imported.get(name, "").partition(".")[0]
        return first in self._local_modules

    def changes(self, nodes: Iterable[ast.AST], aliases: Aliases) -> set[Change]:
        """What the nodes of a statement may change, apart from the names that it binds itself."""
        nodes = list(nodes)
        unused = {node.value for node in nodes if _discards_its_value(node)}  # type: ignore[attr-defined]
        found: list[Change] = []
        for node in nodes:
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                found += self._setting(node)
            elif isinstance(node, ast.AugAssign):  # `sizes += [1]` changes the list itself
                found += self._at(node.target, How.CALLED, "__iadd__")
            elif isinstance(node, ast.Call):
                found += self._calling(node, is_used=node not in unused)
            elif isinstance(node, Definition):
                for decorator in node.decorator_list:
                    found += self._decorating(decorator, node)
        return set(_through(found, aliases))

    def aliases(self, nodes: Iterable[ast.AST]) -> Aliases:
        """What each variable that the nodes set may stand for."""
        found: Aliases = {}

        def link(target: ast.expr | None, origins: Iterable[_Origin]) -> None:
            if isinstance(target, ast.Name):
                found.setdefault(target.id, set()).update(origins)
            elif isinstance(target, ast.Tuple | ast.List):
                inside = _inside(origins)
                for element in target.elts:
                    link(element.value if isinstance(element, ast.Starred) else element, inside)
            elif target is not None:  # `table["first"] = layer`
                link(ast.Name(root(target)), _elements(origins))

        for node in nodes:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    link(target, self._origins(node.value))
            elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
                link(node.target, self._origins(node.value))
            elif isinstance(node, ast.For | ast.comprehension):
                link(node.target, _inside(self._origins(node.iter)))
            elif isinstance(node, ast.withitem):
                link(node.optional_vars, self._origins(node.context_expr))
            elif isinstance(node, ast.Call) and called_name(node.func) in _HOLDS_ITS_ARGUMENTS:
                link(ast.Name(root(node.func)), _elements(self._origins(ast.List(node.args))))
        return found

    def _origins(self, node: ast.AST) -> set[_Origin]:
        """The objects that the value of an expression may be, lie in or hold."""
        if isinstance(node, ast.Name):
            return {_Origin(Place(node.id))}
        if isinstance(node, ast.Attribute):
            step = Place("", (node.attr,))
            return {_followed(origin, step) for origin in self._origins(node.value)}
        if isinstance(node, ast.Subscript):
            return _inside(self._origins(node.value))
        if isinstance(node, ast.Call):
            return self._results(node)
        if isinstance(node, Comprehension):
            return _inside(self._origins(node.value if isinstance(node, ast.DictComp) else node.elt))
        if isinstance(node, ast.Lambda):
            return {_Origin(Place(name).within()) for name in read(node) if name.isidentifier()}
        origins = set().union(*map(self._origins, ast.iter_child_nodes(node)))
        if isinstance(node, ast.List | ast.Tuple | ast.Set | ast.Dict):
            return _inside(origins)
        return origins if isinstance(node, ast.IfExp | ast.BoolOp | ast.Starred | ast.NamedExpr) else set()

    def _results(self, call: ast.Call) -> set[_Origin]:
        word = called_name(call.func)
        if word in _COPIES:
            return set()
        if isinstance(call.func, ast.Name) and word in _REACH_ANY_NAME:
            return {_Origin(Place(EVERYTHING))}
        arguments = set().union(*(self._origins(argument) for argument in _arguments(call)))
        if self._is_builtin(call.func) or word == "partial":  # getattr, enumerate, zip, next, vars, type
            return _inside(arguments)
        results = set() if _GIVES_A_PART.fullmatch(word) else _held(arguments)
        if isinstance(call.func, ast.Attribute) and root(call.func) not in self.imported:
            inside = _inside(self._origins(call.func.value))
            results |= inside if _GIVES_A_PART.fullmatch(word) else _held(inside)
        elif any(isinstance(node, ast.ClassDef) for node in self._definitions.get(word, ())):
            results |= _held(self._origins(call.func))
        for callee in self._callees(call.func):
            for returned in callee.module._summary(callee.function).returns:
                for origin in self._at_the_call(returned.place, callee, call):
                    results.add(_Origin(origin.place, origin.is_held or returned.is_held))
        return results

    def _at(self, node: ast.expr, how: How, word: str = "", caller: str = "", by_keyword: bool = False) -> list[Change]:
        origins = self._origins(node)
        return [Change(origin.place, how, word, caller, by_keyword) for origin in origins if not origin.is_held]

    def _setting(self, target: ast.Attribute | ast.Subscript) -> list[Change]:
        found = self._at(target.value, How.SET, target.attr if isinstance(target, ast.Attribute) else "")
        if isinstance(target, ast.Subscript) and root(target) == IPYTHON:
            found = [Change(Place(EVERYTHING), How.PERHAPS)]
        if isinstance(target, ast.Subscript) and called_name(target.value) == "environ":
            found += [Change(Place(name), How.BOUND) for name in read(target.slice) if not name.isidentifier()]
        return found

    def _calling(self, call: ast.Call, is_used: bool) -> Iterator[Change]:
        word, caller = called_name(call.func), root(call.func)
        yield from _files_written(call)
        # A function that is handed over, as to `apply` or `map`, may be called on what is in the other arguments.
        for argument in _arguments(call):
            if isinstance(argument, ast.Name | ast.Lambda):
                others = ast.List([other for other in call.args if other is not argument])
                yield from self._known_changes(argument, ast.Call(argument, [others], []))
        if caller == IPYTHON:
            if word in ("run", "chdir"):
                yield Change(Place(EVERYTHING), How.BOUND if word == "run" else How.PERHAPS)
        elif self._is_builtin(call.func):
            if word in ("setattr", "delattr") and call.args:
                texts = [argument.value for argument in call.args[1:2] if isinstance(argument, ast.Constant)]
                yield from self._at(call.args[0], How.SET, str(texts[0]) if texts else "")
            elif word == "exec":
                yield Change(Place(EVERYTHING), How.BOUND)
        else:
            yield from self._known_changes(call.func, call)
            is_known = word in self._definitions or (caller in self.imported and bool(self._callees(call.func)))
            if not is_known and not _ONLY_READS.fullmatch(word):
                yield from self._unknown_changes(call, is_used)

    def _unknown_changes(self, call: ast.Call, is_used: bool) -> Iterator[Change]:
        """Of a call into a library, or of a method that may be one's."""
        word, caller = called_name(call.func), root(call.func)
        if word == "load_state_dict":  # it changes values, and no structure
            yield from self._at(call.func, How.PERHAPS, word)
            return
        is_a_setting = ast.unparse(call.func).startswith(("sys.path.", "os.environ."))
        if caller in self.imported and not self.is_projects(caller):
            if not is_used and (is_a_setting or _SETS_UP_A_LIBRARY.fullmatch(word)):
                yield Change(Place(EVERYTHING if is_a_setting or word == "chdir" else caller), How.PERHAPS)
        elif isinstance(call.func, ast.Attribute):
            is_for_its_value = is_used and not _CHANGES_ITS_OBJECT.fullmatch(word)
            is_summarised = word in self._methods and not any(hasattr(kind, word) for kind in (dict, list, nn.Module))
            is_factory = is_for_its_value and caller in self._definitions  # `ViT.load_from_checkpoint(path)`
            if not (is_summarised or is_factory):
                yield from self._at(call.func.value, How.LENT if is_for_its_value else How.CALLED, word)
        elif not is_used:  # a closure, or a partial
            yield from self._at(call.func, How.CALLED, "__call__")
        for keyword in call.keywords:
            if keyword.arg == "out":
                yield from self._at(keyword.value, How.SET)
        if call.args and caller in ("dict", "list", "set", "object"):  # `dict.update(config, ...)`
            yield from self._at(call.args[0], How.CALLED, word)
        elif word not in _HOLDS_ITS_ARGUMENTS or caller in self.imported:
            how = How.LENT if is_used else How.HANDED
            for argument in _arguments(call):
                is_a_view = isinstance(argument, ast.Call) and _ONLY_READS.fullmatch(called_name(argument.func))
                if not is_a_view:  # `clip_grad_norm_(model.parameters())` changes no structure
                    yield from self._at(argument, how, word, caller, by_keyword=argument not in call.args)

    def _decorating(self, decorator: ast.expr, definition: Definition) -> Iterator[Change]:
        """`@add_to_class(ViT)` is handed the class, and fastcore's `@patch` finds it in the annotation of `self`."""
        given: list[ast.expr] = []
        if isinstance(definition, Function) and definition.args.args and definition.args.args[0].annotation:
            given = [definition.args.args[0].annotation]
        if isinstance(decorator, ast.Call):
            yield from self._calling(decorator, is_used=False)
        else:
            yield from self._calling(ast.Call(decorator, [ast.Constant(None), *given], []), is_used=False)

    def _known_changes(self, function: ast.expr, call: ast.Call) -> Iterator[Change]:
        for callee in self._callees(function):
            for change in callee.module._summary(callee.function).changes:
                if callee.module is not self and change.place.name not in parameters(callee.function):
                    if change.how is not How.PERHAPS and change.place.name.isidentifier():
                        yield Change(Place(root(function)), How.INSIDE)
                    continue
                for origin in self._at_the_call(change.place, callee, call):
                    yield replace(change, place=origin.place, how=How.PERHAPS if origin.is_held else change.how)

    def _at_the_call(self, place: Place, callee: _Callee, call: ast.Call) -> set[_Origin]:
        """What a place in a function's summary is to its caller."""
        names = parameters(callee.function)
        if place.name not in names:
            return {_Origin(place)} if callee.module is self else set()
        positional = call.args if callee.receiver is None else [callee.receiver, *call.args]
        given = [keyword.value for keyword in call.keywords if keyword.arg == place.name or keyword.arg not in names]
        index, arguments = names.index(place.name), callee.function.args
        is_unpacked = any(isinstance(argument, ast.Starred) for argument in positional)
        if is_unpacked or (arguments.vararg and arguments.vararg.arg == place.name):
            given += positional
        else:
            given += positional[index : index + 1]
        if not given and callee.module is self:
            given = [default for default in (*arguments.defaults, *arguments.kw_defaults) if default]
        origins = set().union(*map(self._origins, given))
        is_deep = bool(place.steps) or not place.is_exact
        return {_followed(origin, place) for origin in origins if is_deep or not origin.is_held}

    def _callees(self, function: ast.expr) -> list[_Callee]:
        """The definitions in the project that a call may run."""
        if isinstance(function, ast.Lambda):
            return [_Callee(self, _as_function(function))]
        first, word = root(function), called_name(function)
        if first in self.imported and first not in self._definitions:
            dotted = self.imported[first] + ast.unparse(function).removeprefix(first)
            module, _, name = dotted.rpartition(".")
            other = self._module(self._folder / f"{module.replace('.', '/')}.py") if self.is_projects(first) else None
            return other._defined(name) if other else []
        if isinstance(function, ast.Attribute):
            return [_Callee(self, method, function.value) for method in self._methods.get(word, ())]
        return self._defined(word)

    def _defined(self, name: str) -> list[_Callee]:
        callees = []
        for node in self._definitions.get(name, ()):
            if isinstance(node, Function):
                callees.append(_Callee(self, node))
                continue
            for member in node.body:
                if isinstance(member, Function) and member.name in _RUN_UNASKED:
                    callees.append(_Callee(self, member, ast.Constant(None)))
        return callees

    def _module(self, file: Path) -> "Effects | None":
        if file not in self._others:
            with suppress(OSError, SyntaxError, ValueError), warnings_ignored():  # its import tells of that
                self._others[file] = Effects(ast.parse(file.read_bytes()).body, self._folder, self._others)
        return self._others.get(file)

    def _summary(self, function: Function) -> _Summary:
        """The functions that are defined inside it count as called, as a decorator's are."""
        if function in self._summaries:
            return self._summaries[function]
        self._summaries[function] = _Summary()  # for a recursive call
        nodes = [node for statement in function.body for node in ast.walk(statement)]
        inner = [node for node in nodes if isinstance(node, Function | ast.Lambda)]
        own = local_names(function).union(*(bound(node) for node in nodes if isinstance(node, ast.stmt)))
        own = own.union(*map(parameters, inner)) - set(parameters(function)) - declared_global(function)
        aliases = self.aliases(nodes)
        for node in inner:
            if isinstance(node, Function):
                aliases[node.name] = {_Origin(Place(name).within()) for name in read(node) if name.isidentifier()}
        changes = self.changes(nodes, aliases)
        changes |= {Change(Place(name), How.BOUND) for name in declared_global(function)}
        returned = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
        origins = set().union(*map(self._origins, returned))
        for _ in aliases:
            more = {_joined(earlier, origin) for origin in origins for earlier in aliases.get(origin.place.name, ())}
            if more <= origins:
                break
            origins |= more
        self._summaries[function] = _Summary(
            frozenset(change for change in changes if change.place.name not in own),
            frozenset(origin for origin in origins if origin.place.name not in own),
        )
        return self._summaries[function]

    def _is_builtin(self, function: ast.expr) -> bool:
        if not isinstance(function, ast.Name) or function.id in self._definitions or function.id in self.imported:
            return False
        return hasattr(builtins, function.id)


def may_set_weights(statement: ast.stmt, name: str) -> bool:
    """Whether it may train or load the model of that name, which leaves its structure alone."""
    for call in now(statement):
        if not isinstance(call, ast.Call):
            continue
        word = called_name(call.func)
        if root(call.func) == name and word in ("fit", "load_state_dict"):
            return True
        only_reads = hasattr(builtins, word) or (_ONLY_READS.fullmatch(word) and word not in ("train", "fit"))
        given = [root(argument) for argument in _arguments(call)]
        if name in given and not only_reads:
            return True
    return False


def _through(changes: Iterable[Change], aliases: Aliases) -> Iterator[Change]:
    """Each change, and the same again for all that its name may stand for."""
    pending, seen = list(changes), set()
    while pending:
        change = pending.pop()
        if change in seen:
            continue
        seen.add(change)
        yield change
        if change.how is How.BOUND:
            continue
        for origin in aliases.get(change.place.name, ()):
            if not origin.is_held:
                pending.append(replace(change, place=_followed(origin, change.place).place))
            elif change.how in (How.SET, How.CALLED) and (change.place.steps or not change.place.is_exact):
                # `trainer.net.scale = 1` may reach the net. `for part in parts: part.scale = 1` does reach each part.
                how = How.SET if origin.is_element and change.how is How.SET else How.PERHAPS
                pending.append(replace(change, place=origin.place.within(), how=how))


def _followed(origin: _Origin, rest: Place) -> _Origin:
    """A chain of attributes is cut short, so that `node = node.next` comes to an end."""
    if origin.is_held or len(origin.place.steps) + len(rest.steps) > 4:
        return replace(origin, place=origin.place.within())
    return _Origin(origin.place.then(rest))


def _joined(earlier: _Origin, later: _Origin) -> _Origin:
    return _Origin(_followed(earlier, later.place).place, earlier.is_held or later.is_held)


def _inside(origins: Iterable[_Origin]) -> set[_Origin]:
    return {replace(origin, place=origin.place.within()) for origin in origins}


def _held(origins: Iterable[_Origin]) -> set[_Origin]:
    return {replace(origin, is_held=True) for origin in origins}


def _elements(origins: Iterable[_Origin]) -> set[_Origin]:
    return {replace(origin, is_held=True, is_element=not origin.is_held) for origin in origins}


def _as_function(function: ast.Lambda) -> ast.FunctionDef:
    definition = ast.parse("def function(): ...").body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.args, definition.body = function.args, [ast.Expr(function.body), ast.Return(function.body)]
    return definition


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _discards_its_value(node: ast.AST) -> bool:
    if isinstance(node, ast.Assign):
        return all(isinstance(target, ast.Name) and target.id == "_" for target in node.targets)
    return isinstance(node, ast.Expr)


def _files_written(call: ast.Call) -> Iterator[Change]:
    """A later statement may read the file. It is known by its name, if that is spelt out in the call."""
    word = called_name(call.func)
    texts = [node.value for node in ast.walk(call) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    opens_to_write = word == "open" and any(re.fullmatch(r"[wax][bt+]*|r[bt]?\+[bt]?", text) for text in texts)
    if opens_to_write or _WRITES_A_FILE.fullmatch(word):
        for text in texts:
            if re.fullmatch(r".+\.\w+", text):
                yield Change(Place(text_name(text)), How.BOUND)
