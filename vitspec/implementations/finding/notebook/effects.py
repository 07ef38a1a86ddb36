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
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from vitspec.compat import warnings_ignored
from vitspec.implementations.finding.notebook.cells import IPYTHON
from vitspec.implementations.finding.notebook.changes import (
    AccessPath,
    Aliases,
    How,
    Mutation,
    Referent,
    as_elements,
    binding,
    changes_through,
    held,
    inside,
    referents_through,
)
from vitspec.implementations.finding.notebook.statements import (
    EVERYTHING,
    Comprehension,
    Definition,
    Function,
    arguments_of,
    bound_by_any,
    called_name,
    declared_global,
    in_scope,
    is_variable,
    local_names,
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
_MODE_FOR_WRITING = re.compile(r"[wax][bt+]*|r[bt]?\+[bt]?")
_FILE_NAME = re.compile(r".+\.\w+")

# A statement that changes the environment, the working directory or `sys.path` is run whatever the model reads.
_CHANGES_THE_PROCESS = Mutation(AccessPath(EVERYTHING), How.PERHAPS)


@dataclass(frozen=True)
class _Summary:
    """What a call of a function may change and return, in terms of its parameters and of globals."""

    changes: frozenset[Mutation] = frozenset()
    returns: frozenset[Referent] = frozenset()


@dataclass(frozen=True)
class _Callee:
    """A function of the project's that a call may run."""

    module: "Effects"
    function: Function
    receiver: ast.expr | None = None  # what `self` is

    def summary(self) -> _Summary:
        return self.module.summary_of(self.function)


class Effects:
    """Works out what the statements of one notebook or module may change.

    `folder` is where the project's own modules are. Those that the statements call into are read as well, and `others`
    holds the ones that have been, by file.
    """

    def __init__(
        self, statements: Sequence[ast.stmt], folder: Path, others: "dict[Path, Effects] | None" = None
    ) -> None:
        self._folder = folder
        self._local_modules = {file.stem for file in folder.glob("*.py")}
        self._local_modules |= {file.parent.name for file in folder.glob("*/__init__.py")}
        self._others = {} if others is None else others
        self._summaries: dict[Function, _Summary] = {}
        self._definitions: dict[str, list[Definition]] = {}  # all that each name may stand for
        self._methods: dict[str, list[Function]] = {}  # of any class, by name
        self.imported: dict[str, str] = {}  # each name, with its dotted path
        for statement in statements:
            for node in in_scope(statement):
                self._register(node)

    # What the module defines and imports.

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
                if alias.asname:
                    self.imported[alias.asname] = alias.name
                else:
                    package = alias.name.partition(".")[0]
                    self.imported[package] = package
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                self.imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"

    def _register_other_name(self, target: ast.expr, value: ast.expr) -> None:
        """Note a further name of a function, as in `step = lambda: ...` and `for step in (train, test):`."""
        elements = value.elts if isinstance(value, ast.List | ast.Tuple) else [value]
        meant: list[Definition] = []
        for element in elements:
            if isinstance(element, ast.Lambda):
                meant.append(_as_function(element))
            elif isinstance(element, ast.Name):
                meant += self._definitions.get(element.id, ())
        if meant and isinstance(target, ast.Name):
            self._definitions.setdefault(target.id, []).extend(meant)

    def is_projects(self, name: str) -> bool:
        """Tell whether a name was imported from a module beside the notebook."""
        package = self.imported.get(name, "").partition(".")[0]
        return package in self._local_modules

    def _is_builtin(self, function: ast.expr) -> bool:
        if not isinstance(function, ast.Name) or function.id in self._definitions or function.id in self.imported:
            return False
        return hasattr(builtins, function.id)

    def _callees(self, function: ast.expr) -> list[_Callee]:
        """Return the functions in the project that a call of this expression may run."""
        if isinstance(function, ast.Lambda):
            return [_Callee(self, _as_function(function))]
        first_word = root(function)
        if first_word in self.imported and first_word not in self._definitions:
            return self._imported_callees(function)
        if isinstance(function, ast.Attribute):  # the object's class is not known, so it may be any class's method
            methods = self._methods.get(function.attr, ())
            return [_Callee(self, method, function.value) for method in methods]
        return self._callees_named(called_name(function))

    def _imported_callees(self, function: ast.expr) -> list[_Callee]:
        first_word = root(function)
        if not self.is_projects(first_word):
            return []
        dotted = self.imported[first_word] + ast.unparse(function).removeprefix(first_word)
        module, _, name = dotted.rpartition(".")
        other = self._module_at(self._folder / f"{module.replace('.', '/')}.py")
        if other is None:
            return []
        return other._callees_named(name)

    def _callees_named(self, name: str) -> list[_Callee]:
        """Return this module's functions of that name and, for a class, the methods that making an instance runs."""
        callees = []
        for node in self._definitions.get(name, ()):
            if isinstance(node, Function):
                callees.append(_Callee(self, node))
                continue
            for member in node.body:
                if isinstance(member, Function) and member.name in _RUN_UNASKED:
                    callees.append(_Callee(self, member, ast.Constant(None)))
        return callees

    def _module_at(self, file: Path) -> "Effects | None":
        if file not in self._others:
            with suppress(OSError, SyntaxError, ValueError), warnings_ignored():  # its import tells of that
                self._others[file] = Effects(ast.parse(file.read_bytes()).body, self._folder, self._others)
        return self._others.get(file)

    # What a variable or an expression may stand for.

    def aliases(self, nodes: Iterable[ast.AST]) -> Aliases:
        """Return what each variable that the nodes set may stand for."""
        found: Aliases = {}

        def link(target: ast.expr | None, referents: set[Referent]) -> None:
            if isinstance(target, ast.Name):
                found.setdefault(target.id, set()).update(referents)
            elif isinstance(target, ast.Tuple | ast.List):
                for element in target.elts:
                    if isinstance(element, ast.Starred):
                        element = element.value
                    link(element, inside(referents))
            elif target is not None:  # `table["first"] = layer`
                link(ast.Name(root(target)), as_elements(referents))

        for node in nodes:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    link(target, self._referents(node.value))
            elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
                link(node.target, self._referents(node.value))
            elif isinstance(node, ast.For | ast.comprehension):
                link(node.target, inside(self._referents(node.iter)))
            elif isinstance(node, ast.withitem):
                link(node.optional_vars, self._referents(node.context_expr))
            elif isinstance(node, ast.Call) and called_name(node.func) in _HOLDS_ITS_ARGUMENTS:
                link(ast.Name(root(node.func)), as_elements(self._referents(ast.List(node.args))))
        return found

    def _referents(self, node: ast.AST) -> set[Referent]:
        """Return the objects that the value of an expression may be, lie in or hold."""
        if isinstance(node, ast.Name):
            return {Referent(AccessPath(node.id))}
        if isinstance(node, ast.Attribute):
            attribute = AccessPath("", (node.attr,))
            return {referent.followed(attribute) for referent in self._referents(node.value)}
        if isinstance(node, ast.Subscript):
            return inside(self._referents(node.value))
        if isinstance(node, ast.Call):
            return self._referents_of_result(node)
        if isinstance(node, Comprehension):
            item = node.value if isinstance(node, ast.DictComp) else node.elt
            return inside(self._referents(item))
        if isinstance(node, ast.Lambda):
            return _captured_by(node)
        referents: set[Referent] = set()
        for child in ast.iter_child_nodes(node):
            referents |= self._referents(child)
        if isinstance(node, ast.List | ast.Tuple | ast.Set | ast.Dict):
            return inside(referents)
        if isinstance(node, ast.IfExp | ast.BoolOp | ast.Starred | ast.NamedExpr):
            return referents
        return set()  # arithmetic and the like make a new object

    def _referents_of_any(self, nodes: Iterable[ast.expr]) -> set[Referent]:
        referents: set[Referent] = set()
        for node in nodes:
            referents |= self._referents(node)
        return referents

    def _referents_of_result(self, call: ast.Call) -> set[Referent]:
        """Return the objects that a call's result may be, lie in or hold.

        `model.get_submodule("head")` lies in `model`. `Trainer(model)` holds it, and `deepcopy(model)` does neither.
        """
        word = called_name(call.func)
        if word in _COPIES:
            return set()
        if isinstance(call.func, ast.Name) and word in _REACH_ANY_NAME:
            return {Referent(AccessPath(EVERYTHING))}
        arguments = self._referents_of_any(arguments_of(call))
        if self._is_builtin(call.func) or word == "partial":  # getattr, enumerate, zip, next, vars, type
            return inside(arguments)

        gives_a_part = _GIVES_A_PART.fullmatch(word)
        results = set() if gives_a_part else held(arguments)
        if isinstance(call.func, ast.Attribute) and root(call.func) not in self.imported:
            in_receiver = inside(self._referents(call.func.value))
            results |= in_receiver if gives_a_part else held(in_receiver)
        elif any(isinstance(node, ast.ClassDef) for node in self._definitions.get(word, ())):
            results |= held(self._referents(call.func))  # an instance holds its class
        for callee in self._callees(call.func):
            for returned in callee.summary().returns:
                for referent in self._at_the_call(returned.path, callee, call):
                    results.add(Referent(referent.path, referent.is_held or returned.is_held))
        return results

    # What a statement may change.

    def changes(self, nodes: Iterable[ast.AST], aliases: Aliases) -> set[Mutation]:
        """Return what the nodes of a statement may change, apart from the names that it binds itself."""
        nodes = list(nodes)
        discarded = _discarded_values(nodes)
        found: list[Mutation] = []
        for node in nodes:
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                found += self._changes_by_setting(node)
            elif isinstance(node, ast.AugAssign):  # `sizes += [1]` changes the list itself
                found += self._changes_to(node.target, How.CALLED, "__iadd__")
            elif isinstance(node, ast.Call):
                found += self._changes_by_call(node, is_used=node not in discarded)
            elif isinstance(node, Definition):
                for decorator in node.decorator_list:
                    found += self._changes_by_call(_as_call(decorator, node), is_used=False)
        return changes_through(found, aliases)

    def is_harmless_loan(self, change: Mutation) -> bool:
        """Tell whether a change is only an argument to a library or an object, in a harmless-sounding call."""
        if change.how not in (How.HANDED, How.LENT) or _CHANGES_ITS_OBJECT.fullmatch(change.word):
            return False
        if change.word in IN_PLACE or self.is_projects(change.caller):
            return False
        library = self.imported.get(change.caller, "builtins").partition(".")[0]
        return library in sys.modules or find_spec(library) is not None

    def _changes_to(
        self, node: ast.expr, how: How, word: str = "", caller: str = "", by_keyword: bool = False
    ) -> Iterator[Mutation]:
        """Yield one change for each object that an expression may be or lie in."""
        for referent in self._referents(node):
            if not referent.is_held:
                yield Mutation(referent.path, how, word, caller, by_keyword)

    def _changes_by_setting(self, target: ast.Attribute | ast.Subscript) -> Iterator[Mutation]:
        if isinstance(target, ast.Attribute):
            yield from self._changes_to(target.value, How.SET, target.attr)
            return
        if root(target) == IPYTHON:  # `%env`
            yield _CHANGES_THE_PROCESS
        else:
            yield from self._changes_to(target.value, How.SET)
        if called_name(target.value) == "environ":
            for name in read(target.slice):
                if not is_variable(name):
                    yield binding(name)

    def _changes_by_call(self, call: ast.Call, is_used: bool) -> Iterator[Mutation]:
        """Yield what a call may change. `is_used` tells whether anything is done with its result."""
        word = called_name(call.func)
        caller = root(call.func)
        yield from _files_written(call)
        # A function that is handed over, as to `apply` or `map`, may be called on what is in the other arguments.
        for argument in arguments_of(call):
            if isinstance(argument, ast.Name | ast.Lambda):
                others = ast.List([other for other in call.args if other is not argument])
                yield from self._changes_by_projects_call(ast.Call(argument, [others], []))
        if caller == IPYTHON:
            if word == "run":
                yield binding(EVERYTHING)
            elif word == "chdir":
                yield _CHANGES_THE_PROCESS
        elif self._is_builtin(call.func):
            if word in ("setattr", "delattr") and call.args:
                yield from self._changes_to(call.args[0], How.SET, _attribute_named_in(call))
            elif word == "exec":
                yield binding(EVERYTHING)
        else:
            yield from self._changes_by_projects_call(call)
            is_known = word in self._definitions or (caller in self.imported and bool(self._callees(call.func)))
            if not is_known and not _ONLY_READS.fullmatch(word):
                yield from self._changes_by_unknown_call(call, is_used)

    def _changes_by_unknown_call(self, call: ast.Call, is_used: bool) -> Iterator[Mutation]:
        """Yield what a call may change whose code cannot be read: a library's function, or what may be its method."""
        word = called_name(call.func)
        if word == "load_state_dict":  # it changes values, and no structure
            yield from self._changes_to(call.func, How.PERHAPS, word)
            return
        yield from self._changes_to_what_is_called(call, is_used)
        yield from self._changes_to_arguments(call, is_used)

    def _changes_to_what_is_called(self, call: ast.Call, is_used: bool) -> Iterator[Mutation]:
        """Yield what an unknown call may do to its library, to the object whose method it is, or to a closure."""
        word = called_name(call.func)
        caller = root(call.func)
        if caller in self.imported and not self.is_projects(caller):
            if is_used:
                return
            if word == "chdir" or ast.unparse(call.func).startswith(("sys.path.", "os.environ.")):
                yield _CHANGES_THE_PROCESS
            elif _SETS_UP_A_LIBRARY.fullmatch(word):
                yield Mutation(AccessPath(caller), How.PERHAPS)
        elif isinstance(call.func, ast.Attribute):
            is_for_its_value = is_used and not _CHANGES_ITS_OBJECT.fullmatch(word)
            is_common_method = hasattr(dict, word) or hasattr(list, word) or hasattr(nn.Module, word)
            is_summarised = word in self._methods and not is_common_method
            is_factory = is_for_its_value and caller in self._definitions  # `ViT.load_from_checkpoint(path)`
            if not (is_summarised or is_factory):
                how = How.LENT if is_for_its_value else How.CALLED
                yield from self._changes_to(call.func.value, how, word)
        elif not is_used:  # a closure, or a partial
            yield from self._changes_to(call.func, How.CALLED, "__call__")

    def _changes_to_arguments(self, call: ast.Call, is_used: bool) -> Iterator[Mutation]:
        """Yield what an unknown call may do to the objects that it is given."""
        word = called_name(call.func)
        caller = root(call.func)
        for keyword in call.keywords:
            if keyword.arg == "out":
                yield from self._changes_to(keyword.value, How.SET)
        if call.args and caller in ("dict", "list", "set", "object"):  # `dict.update(config, ...)`
            yield from self._changes_to(call.args[0], How.CALLED, word)
        elif word not in _HOLDS_ITS_ARGUMENTS or caller in self.imported:
            how = How.LENT if is_used else How.HANDED
            for argument in arguments_of(call):
                is_a_view = isinstance(argument, ast.Call) and _ONLY_READS.fullmatch(called_name(argument.func))
                if not is_a_view:  # `clip_grad_norm_(model.parameters())` changes no structure
                    yield from self._changes_to(argument, how, word, caller, by_keyword=argument not in call.args)

    # Calls of the project's own functions.

    def _changes_by_projects_call(self, call: ast.Call) -> Iterator[Mutation]:
        """Yield what the project's functions that a call may run would change, in the caller's terms."""
        for callee in self._callees(call.func):
            for change in callee.summary().changes:
                if callee.module is not self and change.path.name not in parameters(callee.function):
                    # A global of another module, which is known here only through the name that was imported.
                    if change.how is not How.PERHAPS and is_variable(change.path.name):
                        yield Mutation(AccessPath(root(call.func)), How.INSIDE)
                    continue
                for referent in self._at_the_call(change.path, callee, call):
                    how = How.PERHAPS if referent.is_held else change.how
                    yield replace(change, path=referent.path, how=how)

    def _at_the_call(self, path: AccessPath, callee: _Callee, call: ast.Call) -> set[Referent]:
        """Return what a path in a function's summary is to its caller.

        For `def widen(config): config.mlp.width *= 2`, the path `config.mlp` is `small.mlp` in `widen(small)`.
        """
        if path.name not in parameters(callee.function):  # it is a global
            return {Referent(path)} if callee.module is self else set()
        given = _passed_as(path.name, callee, call)
        if not given and callee.module is self:
            signature = callee.function.args
            given = [default for default in (*signature.defaults, *signature.kw_defaults) if default]
        found = set()
        for referent in self._referents_of_any(given):
            if path.goes_past_its_name or not referent.is_held:
                found.add(referent.followed(path))
        return found

    def summary_of(self, function: Function) -> _Summary:
        """Return what a call of one of this module's functions may change and return.

        The functions that are defined inside it count as called, as a decorator's are. What concerns only its local
        variables is left out, once it has been carried over to the parameters and globals that they stand for.
        """
        if function in self._summaries:
            return self._summaries[function]
        self._summaries[function] = _Summary()  # for a recursive call
        nodes: list[ast.AST] = []
        for statement in function.body:
            nodes += ast.walk(statement)
        aliases = self.aliases(nodes)
        for node in nodes:
            if isinstance(node, Function):
                aliases[node.name] = _captured_by(node)

        changes = self.changes(nodes, aliases)
        changes |= {binding(name) for name in declared_global(function)}
        returned = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
        returns = referents_through(self._referents_of_any(returned), aliases)
        private = _private_names(function, nodes)
        self._summaries[function] = _Summary(
            frozenset(change for change in changes if change.path.name not in private),
            frozenset(referent for referent in returns if referent.path.name not in private),
        )
        return self._summaries[function]


def may_set_weights(statement: ast.stmt, name: str) -> bool:
    """Tell whether a statement may train or load the model of that name, which leaves its structure alone."""
    for call in in_scope(statement):
        if not isinstance(call, ast.Call):
            continue
        word = called_name(call.func)
        if root(call.func) == name and word in ("fit", "load_state_dict"):
            return True
        only_reads = hasattr(builtins, word) or (_ONLY_READS.fullmatch(word) and word not in ("train", "fit"))
        given = [root(argument) for argument in arguments_of(call)]
        if name in given and not only_reads:
            return True
    return False


def _private_names(function: Function, nodes: Sequence[ast.AST]) -> set[str]:
    """Return the variables that no caller sees: a function's locals, and all those of the functions inside it."""
    names = local_names(function) | bound_by_any(node for node in nodes if isinstance(node, ast.stmt))
    for node in nodes:
        if isinstance(node, Function | ast.Lambda):
            names.update(parameters(node))
    return names - set(parameters(function)) - declared_global(function)


def _captured_by(function: Function | ast.Lambda) -> set[Referent]:
    """Return the objects that a closure may reach through the variables around it."""
    return {Referent(AccessPath(name).within()) for name in read(function) if is_variable(name)}


def _passed_as(parameter: str, callee: _Callee, call: ast.Call) -> list[ast.expr]:
    """Return the arguments of a call that may arrive in this parameter. With `*` or `**`, there can be several."""
    names = parameters(callee.function)
    given = [keyword.value for keyword in call.keywords if keyword.arg == parameter or keyword.arg not in names]
    positional = list(call.args)
    if callee.receiver is not None:
        positional.insert(0, callee.receiver)
    starred = callee.function.args.vararg
    takes_the_rest = starred is not None and starred.arg == parameter
    if takes_the_rest or any(isinstance(argument, ast.Starred) for argument in positional):
        return given + positional
    index = names.index(parameter)
    return given + positional[index : index + 1]


def _as_function(function: ast.Lambda) -> ast.FunctionDef:
    """Write a lambda as a function. Its body stands twice, since it may be called for its effect or for its value."""
    definition = ast.parse("def function(): ...").body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.args = function.args
    definition.body = [ast.Expr(function.body), ast.Return(function.body)]
    return definition


def _as_call(decorator: ast.expr, definition: Definition) -> ast.Call:
    """Write a decorator as a call on the class that it may change.

    `@add_to_class(ViT)` is handed the class, and fastcore's `@patch` finds it in the annotation of `self`.
    """
    if isinstance(decorator, ast.Call):
        return decorator
    arguments: list[ast.expr] = [ast.Constant(None)]  # in place of the definition
    if isinstance(definition, Function) and definition.args.args and definition.args.args[0].annotation:
        arguments.append(definition.args.args[0].annotation)
    return ast.Call(decorator, arguments, [])


def _attribute_named_in(call: ast.Call) -> str:
    """Return the attribute in a call of `setattr` or `delattr`, or "" if it is not spelt out."""
    if len(call.args) > 1 and isinstance(call.args[1], ast.Constant):
        return str(call.args[1].value)
    return ""


def _discarded_values(nodes: Iterable[ast.AST]) -> set[ast.expr]:
    """Return the expressions that stand alone as statements, or are assigned to `_`."""
    discarded = set()
    for node in nodes:
        if isinstance(node, ast.Expr) or (isinstance(node, ast.Assign) and all(map(_is_underscore, node.targets))):
            discarded.add(node.value)
    return discarded


def _is_underscore(target: ast.expr) -> bool:
    return isinstance(target, ast.Name) and target.id == "_"


def _files_written(call: ast.Call) -> Iterator[Mutation]:
    """Yield a binding of each file that a call may write, if it spells out the name. A later statement may read it."""
    word = called_name(call.func)
    texts = [node.value for node in ast.walk(call) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    opens_to_write = word == "open" and any(map(_MODE_FOR_WRITING.fullmatch, texts))
    if opens_to_write or _WRITES_A_FILE.fullmatch(word):
        for text in texts:
            if _FILE_NAME.fullmatch(text):
                yield binding(text_name(text))
