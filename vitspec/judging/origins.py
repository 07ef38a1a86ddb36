"""Find the line to change, where that is not the line that ran the faulty operator.

A wrong scale shows at `scores = q @ k.mT * self.scale`, but it is mended at `self.scale = dim**-0.5` in the
constructor. To find such lines the model is built once more, under a profiler that notes who made each module and
who set each of its numbers.
"""

import ast
import linecache
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from torch import nn

from vitspec import locations
from vitspec.measuring.case import ModelCase, trace_one_image
from vitspec.naming import enclosing
from vitspec.results import Finding, Location
from vitspec.tolerances import NEARLY
from vitspec.tracing.weights import ModelContents

_POWERS = (1, -1, 2, -2, 0.5, -0.5)  # a scale may divide, go on both q and k, or have its root taken where it is used
_BY_DIM = ("scaling.softmax", "permutation.batch", "structure.readout")  # what an nn.Softmax can break
_BY_FLAG = ("permutation.batch", "structure.norm")  # and batch_first or norm_first


@dataclass
class _Construction:
    """The user's line that made each module, and that last set each of its numbers."""

    modules: dict[str, nn.Module] = field(default_factory=dict)
    made: dict[nn.Module, Location | None] = field(default_factory=dict)
    numbers: dict[tuple[nn.Module, str], Location | None] = field(default_factory=dict)
    callers: dict[nn.Module, list[tuple[Location, Mapping[str, Any]]]] = field(default_factory=dict)  # innermost first

    def notice(self, frame: FrameType, event: str, _: object) -> None:
        """Note a call of `nn.Module`'s constructor or `__setattr__`. This is a function for `sys.setprofile`."""
        if event == "call" and frame.f_code is nn.Module.__init__.__code__:
            module = frame.f_locals["self"]
            self.made[module] = locations.innermost(walk_stack(frame))
            self.callers[module] = []
            for caller, line in walk_stack(frame):
                if locations.is_users(caller.f_code.co_filename):
                    self.callers[module].append((locations.at(caller.f_code, line), _arguments(caller)))
        elif event == "call" and frame.f_code is nn.Module.__setattr__.__code__:
            given = frame.f_locals
            if isinstance(given["value"], float):
                self.numbers[given["self"], given["name"]] = locations.innermost(walk_stack(frame))

    def constructed_for(self, path: str) -> nn.Module | None:
        """Return the module whose constructor has made the one at `path`.

        That is mostly the module itself. But nn.TransformerEncoder holds copies of the layer that it was given, and
        for anything inside such a copy this returns the layer that was copied.
        """
        module = self.modules.get(path)
        while module is not None and module not in self.callers and path:
            for original in self.callers:
                if type(original) is type(module) and any(original.children()):
                    return original
            path = path.rpartition(".")[0]
            module = self.modules.get(path)
        return module


class Origins:
    """Finds the origins of the findings on one model."""

    def __init__(self, model: ModelCase, rebuild: Callable[[str | None], nn.Module]) -> None:
        """`rebuild` builds the model again for a finding's `case`, or for None as it was built."""
        self.model, self.rebuild = model, rebuild
        self._watched: dict[str | None, _Construction] = {}

    def added_to(self, findings: Sequence[Finding]) -> tuple[Finding, ...]:
        """Return one finding for each thing that was seen at each line, with its origin."""
        distinct: dict[tuple[str, str], Finding] = {}
        for finding in findings:
            distinct.setdefault((finding.seen, str(finding.location)), finding)
        return tuple(replace(finding, origin=self._origin(finding, findings)) for finding in distinct.values())

    def of_torch_layers(self) -> dict[str, Location]:
        """Return, by its path, the line that made each of torch's own layers that holds no other."""
        construction = self._construction()
        lines = {}
        for path, module in construction.modules.items():
            if _is_torchs(module) and not any(module.children()):
                line = construction.made.get(module)
                if line:
                    lines[path] = line
        return lines

    def _origin(self, finding: Finding, all_found: Sequence[Finding]) -> Location | None:
        location, origin = finding.location, finding.origin
        if origin is None and location and finding.argument:
            origin = self._argument_lost_at(finding, location)
        elif origin is None and location and location.stack:
            origin = self._constant_set_at(finding, location) or self._layer_made_at(finding, location)
            origin = origin or self._helper_called_at(finding, location, all_found)
        return None if str(origin) == str(location) else origin

    def _construction(self, case: str | None = None) -> _Construction:
        """Build the model once more, and return what was seen of its constructors."""
        if case not in self._watched:
            seen = self._watched[case] = _Construction()
            # A profiler that is running could not be put back.
            if not self.model.built.borrowed and sys.getprofile() is None:
                sys.setprofile(seen.notice)
                try:
                    seen.modules = ModelContents(self.rebuild(case)).modules
                finally:
                    sys.setprofile(None)
        return self._watched[case]

    def _argument_lost_at(self, finding: Finding, location: Location) -> Location | None:
        """Find the line in the last constructor that still had an argument, on the way to the layer that lacks it."""
        assert finding.argument is not None
        name, text = finding.argument
        construction = self._construction(finding.case)
        module = construction.constructed_for(location.module)
        if module is None:
            return None
        for line, given in construction.callers.get(module, []):
            if any(_holds_argument(key, value, name, text) for key, value in given.items()):
                # If the running module's own constructor had it, the line that ran is the one to change.
                is_own_constructor = any(value is module for value in given.values())
                return None if is_own_constructor else line
        return None

    def _constant_set_at(self, finding: Finding, location: Location) -> Location | None:
        """Find the line that set a wrong constant: an attribute of the running module, or else a local variable."""
        if not finding.constant:
            return None
        filename, line = location.stack[-1]
        statements = _statements_up_to(filename, line)
        if not statements:
            return None
        local = _assignment_of_factor(statements)
        construction = self._construction()
        module = construction.modules.get(location.module)
        if module:
            for node in ast.walk(local or statements[-1]):
                if isinstance(node, ast.Attribute) and _gives(vars(module).get(node.attr), finding.constant):
                    return construction.numbers.get((module, node.attr))
        if local is None:
            return None
        return locations.locate(filename, local.lineno, location.function, location.module)

    def _layer_made_at(self, finding: Finding, location: Location) -> Location | None:
        """Find the line that made one of torch's own layers, whose arguments decide what happens inside it."""
        for path in reversed(enclosing(location.module)):
            layer = self.model.contents.modules.get(path)
            if layer is None or finding.clause not in _clauses_decided_by(layer):
                continue
            construction = self._construction()
            line = construction.made.get(construction.modules.get(path, layer))
            if line:
                return line
            # nn.TransformerEncoder holds copies of the layer that it was given.
            alike = {line for other, line in construction.made.items() if type(other) is type(layer)}
            return alike.pop() if len(alike) == 1 else None
        return None

    def _helper_called_at(self, finding: Finding, location: Location, all_found: Sequence[Finding]) -> Location | None:
        """Find the call that leads to a faulty line, if another call of the same function reaches it without fault."""
        traced = self.model.studied(trace_one_image)
        if not (traced and traced.respelled) or finding.stage is None:
            return None
        depth = len(location.stack)
        faulty = {other.location.stack for other in all_found if other.location}
        for node in traced.respelled.trace.nodes:
            stack = tuple((code.co_filename, line) for code, line in node.stack)
            if stack[-1:] != location.stack[-1:] or len(stack) != depth or stack in faulty:
                continue
            parting = max(level for level in range(depth) if stack[level] != location.stack[level])
            code = node.stack[parting][0]
            filename, line = location.stack[parting]
            if isinstance(code, CodeType) and _has_line(code, filename, line):
                return locations.at(code, line)
        return None


def _holds_argument(key: str, value: Any, name: str, text: str) -> bool:
    """Tell whether a constructor's argument `key` carries the user's argument `name`, whose repr is `text`."""
    if isinstance(value, Mapping):
        return repr(dict(value).get(name)) == text
    if isinstance(value, bool):  # any flag has one of these two values
        return repr(value) == text and key.split("_")[-1] == name.split("_")[-1]
    if isinstance(value, nn.Module):
        return False
    if name in getattr(value, "__dict__", ()):  # a config
        return repr(vars(value)[name]) == text
    return repr(value) == text


def _gives(attribute: object, constant: float) -> bool:
    """Tell whether an attribute is a number of which a usual power is the constant."""
    if not (isinstance(attribute, float) and attribute > 0):
        return False
    return any(math.isclose(attribute**power, constant, rel_tol=NEARLY) for power in _POWERS)


def _clauses_decided_by(layer: nn.Module) -> tuple[str, ...]:
    """Return the clauses that a wrong argument of one of torch's own layers can break."""
    if not _is_torchs(layer):
        return ()
    if isinstance(layer, nn.MultiheadAttention | nn.TransformerEncoderLayer):
        return _BY_FLAG
    return _BY_DIM if hasattr(layer, "dim") else ()


def _has_line(code: CodeType, filename: str, line: int) -> bool:
    return code.co_filename == filename and any(number == line for _, _, number in code.co_lines())


def _is_torchs(module: object) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _arguments(frame: FrameType) -> dict[str, Any]:
    """Return a frame's arguments. A comprehension has none, so add the names it takes from the function around it."""
    code = frame.f_code
    names = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars)
    return {name: frame.f_locals[name] for name in names if name in frame.f_locals}


def _statements_up_to(filename: str, line: int) -> list[ast.stmt]:
    """List the simple statements of the function around a line, the last being the one that holds it."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:  # the file has changed since it ran
        return []
    function = None
    for node in ast.walk(tree):  # from the outside in, so the last is the innermost
        if isinstance(node, ast.FunctionDef) and node.lineno <= line <= (node.end_lineno or 0):
            function = node
    if function is None:
        return []
    statements: list[ast.stmt] = []
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.Return | ast.Expr) and node.lineno <= line:
            statements.append(node)
    return sorted(statements, key=lambda statement: statement.lineno)


def _assignment_of_factor(statements: Sequence[ast.stmt]) -> ast.Assign | None:
    """Find the only assignment, by a power or a root, to a name that the last statement multiplies or divides by."""
    earlier = [statement for statement in statements[:-1] if isinstance(statement, ast.Assign)]
    for name in _factors(statements[-1]):
        assignments = [statement for statement in earlier if name in map(ast.unparse, statement.targets)]
        if len(assignments) != 1:
            continue
        nodes = list(ast.walk(assignments[0].value))
        is_root = any(isinstance(node, ast.Pow) or "sqrt" in getattr(node, "attr", "") for node in nodes)
        if is_root and not any(isinstance(node, ast.MatMult) for node in nodes):
            return assignments[0]
    return None


def _factors(statement: ast.stmt) -> Iterator[str]:
    """Yield the names that a statement multiplies or divides by, or passes as a keyword argument."""
    for node in ast.walk(statement):
        if isinstance(node, ast.keyword | ast.AugAssign):
            operands = [node.value]
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div):
            operands = [node.right, node.left]
        else:
            continue
        for operand in operands:
            if isinstance(operand, ast.Name):
                yield operand.id
