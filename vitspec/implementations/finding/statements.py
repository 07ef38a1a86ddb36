"""What a statement binds, reads and calls, from its syntax alone."""

import ast
from collections.abc import Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def bound(node: ast.stmt) -> set[str]:
    """The names that it sets or changes: `config.dim = 8` and `config.update(...)` count for `config`."""
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {(one.asname or one.name).partition(".")[0] for one in node.names}
    if isinstance(node, ast.Expr):
        is_method = isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute)
        return {root(node.value)} if is_method else set()
    inner = (child for part in ast.iter_child_nodes(node) for child in _statements(part))
    own = (one for one in now(node, statements=False) if isinstance(getattr(one, "ctx", None), ast.Store))
    return {*map(root, own), *(name for child in inner for name in bound(child))}


def read(node: ast.AST) -> set[str]:
    """The global names that it may read, now or when one of its functions is called."""
    names = {name for child in ast.iter_child_nodes(node) for name in read(child)}
    if isinstance(node, FUNCTIONS):
        inside = [one for statement in node.body for one in ast.walk(statement)]
        stored = {one.id for one in inside if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}
        stored -= {name for one in inside if isinstance(one, ast.Global) for name in one.names}
        own = stored | {one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)}
        return (names - own) | read(node.args)
    return names | {node.id} if isinstance(node, ast.Name) else names


def root(node: ast.AST) -> str:
    """The name that a chain of attributes, items and calls begins with."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def now(node: ast.AST, statements: bool = True) -> Iterator[ast.AST]:
    """All that is evaluated when the node is, which leaves out the bodies of functions."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (*FUNCTIONS, ast.Lambda)) and (statements or not isinstance(child, ast.stmt)):
            yield from now(child, statements)


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    if isinstance(node, ast.stmt):
        yield node
    elif isinstance(node, ast.ExceptHandler):
        yield from node.body
