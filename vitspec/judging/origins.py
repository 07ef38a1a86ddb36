"""Find the line to change, where that is not the line that ran the faulty operator."""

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
from vitspec.recovery.views import NEARLY
from vitspec.results import Finding, Location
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
        if event == "call" and frame.f_code is nn.Module.__init__.__code__:
            self.made[frame.f_locals["self"]] = locations.innermost(walk_stack(frame))
            users = ((one, line) for one, line in walk_stack(frame) if locations.is_users(one.f_code.co_filename))
            self.callers[frame.f_locals["self"]] = [
                (locations.at(one.f_code, line), _arguments(one)) for one, line in users
            ]
        elif event == "call" and frame.f_code is nn.Module.__setattr__.__code__:
            given = frame.f_locals
            if isinstance(given["value"], float):
                self.numbers[given["self"], given["name"]] = locations.innermost(walk_stack(frame))


class Origins:
    def __init__(self, model: ModelCase, rebuild: Callable[[str | None], nn.Module]) -> None:
        """`rebuild` takes a finding's `case`."""
        self.model, self.rebuild = model, rebuild
        self._watched: dict[str | None, _Construction] = {}

    def added_to(self, findings: Sequence[Finding]) -> tuple[Finding, ...]:
        """One finding for each thing seen at each line, with its origin."""
        distinct = {(one.seen, str(one.location)): one for one in reversed(findings)}
        kept = [one for one in findings if distinct[one.seen, str(one.location)] is one]
        return tuple(replace(one, origin=self._origin(one, findings)) for one in kept)

    def of_torch_layers(self) -> dict[str, Location]:
        """By its path, the line that made each of torch's own layers that holds no other."""
        seen = self._construction()
        leaves = {path: one for path, one in seen.modules.items() if _is_torchs(one) and not any(one.children())}
        return {path: line for path, one in leaves.items() if (line := seen.made.get(one))}

    def _origin(self, finding: Finding, all_found: Sequence[Finding]) -> Location | None:
        location, origin = finding.location, finding.origin
        if origin is None and location and finding.argument:
            origin = self._argument_lost_at(finding, location)
        elif origin is None and location and location.stack:
            origin = self._constant_set_at(finding, location) or self._layer_made_at(finding, location)
            origin = origin or self._helper_called_at(finding, location, all_found)
        return None if str(origin) == str(location) else origin

    def _construction(self, case: str | None = None) -> _Construction:
        """The model is built once more, and watched."""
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
        """On the way to the layer that lacks it, the line in the last constructor that still had the argument."""
        assert finding.argument is not None
        seen, (name, text), path = self._construction(finding.case), finding.argument, location.module
        while (module := seen.modules.get(path)) is not None and module not in seen.callers and path:
            # nn.TransformerEncoder holds copies of the layer that it was given.
            if alike := next((one for one in seen.callers if type(one) is type(module) and any(one.children())), None):
                module = alike
                break
            path = path.rpartition(".")[0]

        def holds(key: str, value: Any) -> bool:
            if isinstance(value, Mapping):
                return repr(dict(value).get(name)) == text
            if isinstance(value, bool):  # any flag has one of these two values
                return repr(value) == text and key.split("_")[-1] == name.split("_")[-1]
            is_config = not isinstance(value, nn.Module) and name in getattr(value, "__dict__", ())
            return (
                repr(vars(value)[name]) == text
                if is_config
                else not isinstance(value, nn.Module) and repr(value) == text
            )

        callers = seen.callers.get(module, []) if module is not None else []
        holding = ((line, given) for line, given in callers if any(holds(*pair) for pair in given.items()))
        line, given = next(holding, (None, {}))
        # If the running module's own constructor had it, the line that ran is the one to change.
        return None if any(value is module for value in given.values()) else line

    def _constant_set_at(self, finding: Finding, location: Location) -> Location | None:
        filename, line = location.stack[-1]
        statements = _statements_up_to(filename, line) if finding.constant else []
        if not (statements and finding.constant):
            return None
        local = _assignment_of_factor(statements)
        module = self._construction().modules.get(location.module)
        for name in (node.attr for node in ast.walk(local or statements[-1]) if isinstance(node, ast.Attribute)):
            value = vars(module).get(name) if module else None
            options = [value**power for power in _POWERS] if isinstance(value, float) and value > 0 else []
            if module and any(math.isclose(one, finding.constant, rel_tol=NEARLY) for one in options):
                return self._construction().numbers.get((module, name))
        return locations.locate(filename, local.lineno, location.function, location.module) if local else None

    def _layer_made_at(self, finding: Finding, location: Location) -> Location | None:
        """What happens inside one of torch's own layers is decided by the arguments that it was made with."""
        paths, modules = reversed(enclosing(location.module)), self.model.contents.modules
        for path in (path for path in paths if _is_torchs(modules.get(path))):
            layer = modules[path]
            has_flags = isinstance(layer, nn.MultiheadAttention | nn.TransformerEncoderLayer)
            if finding.clause in (_BY_FLAG if has_flags else _BY_DIM if hasattr(layer, "dim") else ()):
                made = self._construction().made
                # nn.TransformerEncoder holds copies of the layer that it was given.
                alike = {line for other, line in made.items() if type(other) is type(layer)}
                return made.get(self._construction().modules.get(path, layer)) or (
                    alike.pop() if len(alike) == 1 else None
                )
        return None

    def _helper_called_at(self, finding: Finding, location: Location, all_found: Sequence[Finding]) -> Location | None:
        """If the line also runs without fault, then the caller that leads to it only in the faulty runs."""
        traced, depth = self.model.studied(trace_one_image), len(location.stack)
        trace = traced.respelled.trace if traced and traced.respelled else None
        faulty = {one.location.stack for one in all_found if one.location}
        for node in trace.nodes if trace and finding.stage is not None else ():
            stack = tuple((code.co_filename, line) for code, line in node.stack)
            if stack[-1:] == location.stack[-1:] and len(stack) == depth and stack not in faulty:
                place = max(n for n in range(depth) if stack[n] != location.stack[n])
                code, (filename, line) = node.stack[place][0], location.stack[place]
                lines = code.co_lines() if isinstance(code, CodeType) and code.co_filename == filename else ()
                if line in (number for *_, number in lines):
                    return locations.at(code, line)
        return None


def _is_torchs(module: object) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _arguments(frame: FrameType) -> dict[str, Any]:
    """Of a comprehension, which has none, the names that it takes from the function around it."""
    code = frame.f_code
    names = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars)
    return {name: frame.f_locals[name] for name in names if name in frame.f_locals}


def _statements_up_to(filename: str, line: int) -> list[ast.stmt]:
    """The simple statements of the function around a line, the last being the one that holds it."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:  # the file has changed since it ran
        return []
    around = [
        one
        for one in ast.walk(tree)
        if isinstance(one, ast.FunctionDef) and one.lineno <= line <= (one.end_lineno or 0)
    ]
    inside = ast.walk(around[-1]) if around else ()
    simple = (one for one in inside if isinstance(one, ast.Assign | ast.AugAssign | ast.Return | ast.Expr))
    return sorted((one for one in simple if one.lineno <= line), key=lambda one: one.lineno)


def _assignment_of_factor(statements: Sequence[ast.stmt]) -> ast.Assign | None:
    """The only assignment, by a power or a root, to a name that the last statement multiplies or divides by."""
    for name in _factors(statements[-1]):
        earlier = [one for one in statements[:-1] if isinstance(one, ast.Assign)]
        assigning = [one for one in earlier if name in map(ast.unparse, one.targets)]
        nodes = list(ast.walk(assigning[0].value)) if len(assigning) == 1 else []
        is_root = any(isinstance(node, ast.Pow) or "sqrt" in getattr(node, "attr", "") for node in nodes)
        if is_root and not any(isinstance(node, ast.MatMult) for node in nodes):
            return assigning[0]
    return None


def _factors(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        operands: list[ast.expr] = [node.value] if isinstance(node, ast.keyword | ast.AugAssign) else []
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div):
            operands = [node.right, node.left]
        yield from (one.id for one in operands if isinstance(one, ast.Name))
