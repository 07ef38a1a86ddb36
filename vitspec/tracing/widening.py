"""Turn a trace that was recorded in the model's own dtypes into the one that float64 would give on the same route."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from vitspec.errors import one_line
from vitspec.numerics import same
from vitspec.results import Location
from vitspec.tracing.draws import RecordedDraw
from vitspec.tracing.graph import Kind, Node, Released, Trace, Value, ancestors, run_path, substitute
from vitspec.tracing.kernels import as_attention
from vitspec.tracing.promotion import WIDER, Float64, widen

NEAR = 16  # times a dtype's eps. A constant that was made in that dtype is no further from the exact one


class NotReplayable(Exception):
    """A route cannot be computed again in float64. The message says why, as the end of a sentence."""

    def __init__(self, reason: str, location: Location | None) -> None:
        super().__init__(reason)
        self.location = location


def replay_in_float64(trace: Trace, given: Mapping[Value, Tensor], draws: Sequence[RecordedDraw] = ()) -> None:
    """Compute every value that leads to an output again, on the CPU, and let the trace hold the new numbers.

    `given` has exact numbers for the image, the weights and any constants. What was drawn at random stays as it is,
    unless it is one of `draws`. Raises NotReplayable.
    """
    targets = [*trace.outputs.values(), *trace.read_by_python]
    path = ancestors(targets)
    finite = [value for value in trace.outputs.values() if value.tensor.isfinite().all()]
    for node in path:
        _make_wide(node, dict(draws))
    for node in path:
        for value in node.inputs:
            if value.node is None:
                value.held = given[value] if value in given else widen(value.tensor.cpu())

    edits = {}
    for node in path:
        for value in node.outputs:
            edits[value] = partial(_keep, value)
    with torch.no_grad(), Float64(mean_dropout=False).running():
        run_path(path, {}, targets, edits)
    unwritten = [node for node in path if "empty" in node.name]
    if unwritten and any(value.tensor.isnan().any() for value in finite):
        reason = "a kernel outside torch's operators, such as one of Triton, writes to its memory"
        raise NotReplayable(reason, unwritten[-1].location)


def _make_wide(node: Node, draws: Mapping[str, Tensor]) -> None:
    """Give a node the operator and the arguments with which it computes in float64 on the CPU."""
    if isinstance(node.op, _Wide):
        return
    if node.kind is Kind.RANDOM and not node.output.varying:
        drawn = draws.get(node.name)
        if drawn is None or drawn.shape[1:] != node.output.shape[1:]:
            drawn = widen(node.output.tensor.cpu())
        node.output.held = drawn.expand(node.output.shape)
        node.op = _Wide(lambda *_, **__: node.output.tensor, node)
    elif "empty" in node.name and node.output.is_floating_point():  # NaN shows whether all of it gets written
        node.op = _Wide(lambda *_, **__: torch.full(node.output.shape, torch.nan), node)
    else:
        node.op = _Wide(as_attention(node) or node.op, node)
    node.args = widen(substitute(node.args, Tensor.cpu, Tensor))
    if node.name in ("softmax", "log_softmax"):
        node.args = (*node.args[:2], False)  # on a GPU, that flag casts the result
    node.kwargs = {key: widen(item) for key, item in node.kwargs.items() if key != "device"}


class _Wide:
    """An operator whose failure in float64 is no fault of the model's."""

    def __init__(self, op: Callable[..., object], node: Node) -> None:
        self.op, self.node = op, node

    def __call__(self, *args: object, **kwargs: object) -> object:
        try:
            return self.op(*args, **kwargs)
        except (RuntimeError, NotImplementedError, AssertionError, TypeError, ValueError, IndexError) as error:
            reason = f"the kernel `{self.node.name}` does not run in float64 on the CPU ({one_line(error)})"
            raise NotReplayable(reason, self.node.location) from None


def _keep(value: Value, result: Tensor) -> Tensor:
    if result.shape != value.shape or result.is_floating_point() != value.is_floating_point():
        raise NotReplayable("its shapes depend on how it rounds", value.location)
    value.held = Released(result.shape, result.dtype) if isinstance(value.held, Released) else result
    return result


def rounded_constants(trace: Trace) -> list[Value]:
    """List the tensors in low precision that a call was not seen to compute, as those of `torch.tensor` or a cache."""
    return [value for value in _constants(trace) if value.dtype in WIDER]


def exact_constants(rounded: Sequence[Value], exact: Trace, dtype: torch.dtype) -> dict[Value, Tensor]:
    """Find, for each constant that may have been rounded to `dtype`, the one of a float64 trace that it stands for."""
    known = [value.tensor for value in _constants(exact)]
    known += [node.output.tensor for node in exact.nodes if not (node.output.varying or node.output.stored)]
    found = {}
    for value in rounded:
        ours = widen(value.tensor.cpu())
        near = [widen(tensor) for tensor in known if tensor.shape == ours.shape]
        near = [tensor for tensor in near if tensor.dtype == ours.dtype and same(ours, tensor, _bound(dtype))]
        if near:
            found[value] = min(near, key=lambda tensor: float((tensor - ours).abs().sum()))
    return found


def use_exact_numbers(trace: Trace, exact: Trace, dtype: torch.dtype) -> None:
    """Put the plain numbers of a float64 trace in place of those that Python has read from tensors of `dtype`."""
    known: set[float] = set()
    for node in exact.nodes:
        known.update(item for item in (*node.args, *node.kwargs.values()) if type(item) is float)

    def nearest(number: float) -> float:
        is_short = math.isclose(number, float(f"{number:.3g}"))
        if is_short and float(torch.tensor(number, dtype=dtype)) != number:  # such as a rate, which the code holds
            return number
        near = [other for other in known if abs(other - number) <= _bound(dtype) * abs(other)]
        return min(near, key=lambda other: abs(other - number), default=number)

    for node in trace.nodes:
        node.args = substitute(node.args, nearest, float)
        node.kwargs = {key: substitute(item, nearest, float) for key, item in node.kwargs.items()}


def _bound(dtype: torch.dtype) -> float:
    return NEAR * torch.finfo(dtype).eps


def _constants(trace: Trace) -> list[Value]:
    found = []
    for node in ancestors(trace.outputs.values()):
        found += [value for value in node.inputs if value.node is None and not (value.name or value.varying)]
    return list(dict.fromkeys(found))
