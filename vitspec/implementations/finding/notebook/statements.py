"""What a statement binds and reads, from its syntax alone."""

import ast
from collections.abc import Iterable, Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

EVERYTHING = "*"  # stands for any name, as `from settings import *` binds them
BLOCKS = ("body", "orelse", "finalbody")  # the fields of a statement that hold other statements


def text_name(text: str) -> str:
    """Return what stands among the names for a file or an environment variable: its name in quotes.

    So a statement that writes "config.json" binds a name, which one that opens "config.json" reads.
    """
    return repr(text.removeprefix("./"))


def is_variable(name: str) -> bool:
    """Tell a variable's name from a `text_name` and from EVERYTHING."""
    return name.isidentifier()


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the node and all in it that runs in the same scope, so not the bodies of functions and classes."""
    yield node
    for field, value in ast.iter_fields(node):
        if field == "body" and isinstance(node, Definition | ast.Lambda):
            continue
        children = value if isinstance(value, list) else [value]
        for child in children:
            if isinstance(child, ast.AST):
                yield from in_scope(child)


def bound(node: ast.AST) -> set[str]:
    """Return the names that a node sets or deletes in its own scope."""
    parts = list(in_scope(node))
    loop_variables: set[ast.AST] = set()  # those of a comprehension do not outlive it
    for part in parts:
        if isinstance(part, ast.comprehension):
            loop_variables.update(ast.walk(part.target))
    names = set()
    for part in parts:
        if isinstance(part, Definition):
            names.add(part.name)
        elif isinstance(part, ast.alias):
            names.add((part.asname or part.name).partition(".")[0])
        elif isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load) and part not in loop_variables:
            names.add(part.id)
        elif isinstance(part, ast.MatchAs | ast.MatchStar) and part.name:
            names.add(part.name)
    return names


def bound_by_any(statements: Iterable[ast.stmt]) -> set[str]:
    names: set[str] = set()
    for statement in statements:
        names |= bound(statement)
    return names


def parameters(function: Function | ast.Lambda) -> list[str]:
    """Return the names of a function's parameters. Those that can be given by position come first."""
    arguments = function.args
    every = (*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg)
    return [argument.arg for argument in every if argument is not None]


def local_names(function: Function) -> set[str]:
    return (set(parameters(function)) | bound_by_any(function.body)) - declared_global(function)


def declared_global(function: Function) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Global):
            names.update(node.names)
    return names


def read(node: ast.AST) -> set[str]:
    """Return the global names that a node may read, now or when one of its functions is called.

    Each string in it counts as a `text_name`, and so does the file of each module that it imports.
    """
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    if isinstance(node, ast.Constant):
        return {text_name(node.value)} if isinstance(node.value, str) else set()
    if isinstance(node, ast.Import):
        return {_file_of(alias.name) for alias in node.names}
    if isinstance(node, ast.ImportFrom):
        return {_file_of(node.module or "")}
    if isinstance(node, Function):
        return _read_by_function(node)
    if isinstance(node, ast.Lambda):
        return (read(node.body) - set(parameters(node))) | read(node.args)
    names: set[str] = set()
    for child in ast.iter_child_nodes(node):
        names |= read(child)
    if isinstance(node, Comprehension):
        for loop in node.generators:
            names -= {part.id for part in ast.walk(loop.target) if isinstance(part, ast.Name)}
        names |= read(node.generators[0].iter)  # which is evaluated outside, as in `[x for x in x]`
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        names.add(node.target.id)
    return names


def _read_by_function(function: Function) -> set[str]:
    names: set[str] = set()
    for statement in function.body:
        names |= read(statement)
    names -= local_names(function)
    # Defaults, decorators and annotations are evaluated outside the function, where its locals hide nothing.
    for part in (function.args, *function.decorator_list, function.returns):
        if part is not None:
            names |= read(part)
    return names


def _file_of(module: str) -> str:
    return text_name(module.replace(".", "/") + ".py")


def root(node: ast.AST) -> str:
    """Return the name that a chain of attributes, items and calls begins with, or "" if it begins with no name."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    if isinstance(node, ast.Name):
        return node.id
    return ""


def called_name(callee: ast.expr) -> str:
    """Return the last word of what is called: `save` for `torch.save`."""
    if isinstance(callee, ast.Attribute):
        return callee.attr
    if isinstance(callee, ast.Name):
        return callee.id
    return ""


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return call.args + [keyword.value for keyword in call.keywords]
