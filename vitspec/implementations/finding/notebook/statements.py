"""What a statement binds and reads, from its syntax alone."""

import ast
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

EVERYTHING = "*"  # stands for any name, as `from settings import *` binds them
BLOCKS = ("body", "orelse", "finalbody")  # the fields of a statement that hold other statements


def text_name(text: str) -> str:
    """What stands among the names for a file or an environment variable. With its quotes, it is no variable's."""
    return repr(text.removeprefix("./"))


def now(node: ast.AST) -> Iterator[ast.AST]:
    """The node and all in it that runs in the same scope, which leaves out the bodies of functions and classes."""
    yield node
    for field, value in ast.iter_fields(node):
        if field == "body" and isinstance(node, Definition | ast.Lambda):
            continue
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from now(child)


def bound(node: ast.AST) -> set[str]:
    """The names that it sets or deletes in its own scope."""
    names = set()
    parts = list(now(node))
    loops = [part for part in parts if isinstance(part, ast.comprehension)]
    private = {target for loop in loops for target in ast.walk(loop.target)}
    for part in parts:
        if isinstance(part, Definition):
            names.add(part.name)
        elif isinstance(part, ast.alias):
            names.add((part.asname or part.name).partition(".")[0])
        elif isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load) and part not in private:
            names.add(part.id)
        elif isinstance(part, ast.MatchAs | ast.MatchStar) and part.name:
            names.add(part.name)
    return names


def parameters(function: Function | ast.Lambda) -> list[str]:
    """Those that can be given by position come first."""
    arguments = function.args
    every = (*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg)
    return [argument.arg for argument in every if argument is not None]


def local_names(function: Function) -> set[str]:
    names = set(parameters(function)).union(*map(bound, function.body))
    return names - declared_global(function)


def declared_global(function: Function) -> set[str]:
    return {name for node in ast.walk(function) if isinstance(node, ast.Global) for name in node.names}


def read(node: ast.AST) -> set[str]:
    """The global names that it may read, now or when one of its functions is called, and the texts that it holds."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    if isinstance(node, ast.Constant):
        return {text_name(node.value)} if isinstance(node.value, str) else set()
    if isinstance(node, Import):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
        return {text_name(f"{module.replace('.', '/')}.py") for module in modules}
    if isinstance(node, Function):
        outside = [node.args, *node.decorator_list, *filter(None, [node.returns])]
        return (set().union(*map(read, node.body)) - local_names(node)).union(*map(read, outside))
    if isinstance(node, ast.Lambda):
        return (read(node.body) - set(parameters(node))) | read(node.args)
    names = set().union(*map(read, ast.iter_child_nodes(node)))
    if isinstance(node, Comprehension):
        own = {part.id for loop in node.generators for part in ast.walk(loop.target) if isinstance(part, ast.Name)}
        return (names - own) | read(node.generators[0].iter)
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        names.add(node.target.id)
    return names


def root(node: ast.AST) -> str:
    """The name that a chain of attributes, items and calls begins with."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def called_name(callee: ast.expr) -> str:
    """The last word of what is called: `save` for `torch.save`."""
    if isinstance(callee, ast.Attribute):
        return callee.attr
    return callee.id if isinstance(callee, ast.Name) else ""
