"""Record the operators of one forward pass, each with the user's line that ran it."""

import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from vitspec import torch_private as private
from vitspec.errors import VitspecError
from vitspec.locations import at, lines_in, place_in
from vitspec.torch_private import Operator
from vitspec.tracing import operators
from vitspec.tracing.graph import MEAN_DROPOUT, Kind, Node, Released, Stack, Trace, Value, substitute
from vitspec.tracing.operators import Geometry, geometry
from vitspec.tracing.outputs import tensors
from vitspec.tracing.promotion import Float64
from vitspec.tracing.thrift import Thrift

Item = TypeVar("Item")


@dataclass
class _Storage:
    """Tensors are known by storage and geometry, since one tensor can have many Python objects."""

    pin: object  # so that its address is not reused
    views: dict[tuple[Geometry, torch.dtype], tuple[Value, int]] = field(default_factory=dict)  # and writes seen
    sharing: list[Value] = field(default_factory=list)
    writes: list[tuple[Value, Geometry]] = field(default_factory=list)


class _Recorder(Float64):
    def __init__(self, paths: Mapping[int, str], mean_dropout: bool, split: bool, most_gb: float) -> None:
        super().__init__(mean_dropout)
        self.paths, self.split = paths, split
        self.most_gb, self.held_gb = most_gb, 0.0
        self.thrift = Thrift()
        self.nodes: list[Node] = []
        self.unregistered: list[Node] = []
        self.storages: dict[int, _Storage] = {}
        self.outermost = sys._getframe(1)
        self.caller: tuple[Stack, str] = (), ""
        self.nested = False
        self.downcast: Stack = ()
        self.zeroed: list[Value] = []
        self.zeros: set[Value] = set()
        self.after_draws: list[Node] = []
        self.generators = None if mean_dropout else _other_generators()

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asked = op
        if kwargs and kwargs.get("dtype") in (torch.float16, torch.bfloat16) and not self.downcast:
            self.downcast = self._caller()[0]
        op, args, kwargs = self.rewrite(op, args, kwargs or {})
        if op is not asked:
            result = self.__torch_dispatch__(op, types, args, kwargs)
            if 0 < args[1] < 1:
                self.nodes[-1].name = MEAN_DROPOUT
            return result
        if self.nested:
            return self._apply(op, args, kwargs)
        self.caller = self._caller()
        first = len(self.nodes)
        given = [(tensor, self.value(tensor)) for tensor in _all_of(Tensor, args) if tensor.is_floating_point()]
        result = self._apply(op, args, kwargs)
        if len(self.nodes) > first and private.base_name(op) not in operators.FILLERS:
            node = self.nodes[-1]
            node.detached = any((value.varying or value.learned) and not t.requires_grad for t, value in given)
            if any(t.requires_grad and t.is_leaf and not (v.stored or v.varying) for t, v in given):
                self.unregistered.append(node)
        return result

    def _apply(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is private.FUSED_ATTENTION:
            # The kernel's own result fixes the memory layout, on which the model's next `view` may rely.
            result = op(*self.widened(op, args), **kwargs)
            with self._inside():
                result[0].copy_(private.explicit_attention(*args, **kwargs))
            return result
        if private.is_composite(op) or (self.split and op in operators.SPLITS):
            with self._inside():
                result = operators.SPLITS.get(op, partial(private.decompose, op))(*args, **kwargs)
            if result is not None:
                return result
        if self.split and op is private.aten.sum.dim_IntList and (result := self._as_product(*args)) is not None:
            return result
        return self._record(op, args, kwargs)

    def _as_product(self, terms: Tensor, *options: Any) -> Tensor | None:
        node = self.value(terms).node
        if node is None or node.name != "mul" or len(node.inputs) != 2 or not node.output.varying:
            return None
        left, right = (self._live(value) for value in node.inputs)
        if [self.value(left), self.value(right)] != node.inputs or not all(map(Value.is_floating_point, node.inputs)):
            return None  # one of them has been written to since
        with self._inside():
            product = operators.contracted(left, right, *options)
            return None if product is None else product.contiguous()

    def _live(self, value: Value) -> Tensor:
        """A tensor that further operators can take for `value`."""
        tensor = value.tensor
        if tensor is not value.held:
            self._bind(tensor := tensor.clone(), value)
        return tensor

    def _record(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        name, kind = private.base_name(op), operators.kind_of(op)
        values = substitute(args, self.value, Tensor)
        options = {key: substitute(item, self.value, Tensor) for key, item in kwargs.items() if key != "out"}
        written = kwargs.get("out")
        if private.writes_first_argument(op) and torch.Tag.inplace_view not in op.tags:
            written = args[0]
        if isinstance(written, Tensor):
            self._preserve(written)
        first = values[0].held if values and isinstance(values[0], Value) else None
        first = args[0].detach() if isinstance(first, Released) else first
        result = op(*self.widened(op, args), **kwargs)
        results = list(_all_of(Tensor, [result]))
        if not results or (written is None and all(self._is_current(one) for one in results)):
            return result  # a view that changes nothing, such as `detach`

        function = op.overloadpacket if "out" in kwargs else operators.repeatable(op, first, result)
        if name == "copy":
            function, values, options = torch.broadcast_to, (values[1], tuple(result.shape)), {}
        elif name in operators.FILLERS or (name in ("fill", "bernoulli", "random") and written is not None):
            values = (first, *values[1:])  # its contents are never read, so it is no input
        elif name == "mul" and (spare := _times_zero(*values)):
            self.zeroed.append(spare)
            function, name, values = partial(torch.zeros, result.shape, dtype=result.dtype), "zeros", ()
        elif name == "add" and not options and (other := self._added_to_zeros(values)):
            function, name, kind, values = torch.broadcast_to, "copy", Kind.MOVE, (other, tuple(result.shape))
        node = self._add(function, name, kind, values, options, results, is_written=written is not None)
        if name == "zeros" and private.base_name(op) == "mul":
            self.zeros.add(node.output)
        if isinstance(written, Tensor):
            storage = self._storage(written)
            storage.writes.append((node.output, geometry(written)))
            self._bind(written, node.output)
        return result

    def _added_to_zeros(self, terms: Any) -> Value | None:
        others = [term for term in terms if term not in self.zeros]
        return others[0] if len(others) == 1 and isinstance(others[0], Value) else None

    def _add(
        self,
        op: Callable[..., Any],
        name: str,
        kind: Kind,
        args: Any,
        kwargs: Any,
        results: list[Tensor],
        is_written: bool,
    ) -> Node:
        is_new = not self._storage(results[0]).views
        inputs = list(_all_of(Value, [args, list(kwargs.values())]))
        node = Node(len(self.nodes), op, name, kind, tuple(args), kwargs, inputs, *self.caller)
        node.has_graph = torch.is_grad_enabled()
        varying = any(value.varying for value in inputs)
        stored, learned = any(value.stored for value in inputs), any(value.learned for value in inputs)
        is_random = kind is Kind.RANDOM or any(value.random for value in inputs)
        level = max((value.level for value in inputs), default=0) + (varying and kind is Kind.PRODUCT)
        for result in results:
            node.outputs.append(Value(result.detach(), node, None, varying, stored, learned, is_random, level))
            self.register(result, node.outputs[-1])
        self.nodes.append(node)
        is_released = self.thrift.releases(node, is_view=not (is_new or is_written))
        if is_new:
            self._count(results[0], is_kept=not is_released)
        if self.generators is not None and varying and (now := _other_generators()) != self.generators:
            self.generators = now
            self.after_draws.append(node)
        return node

    def register(self, tensor: Tensor, value: Value) -> Value:
        self._storage(tensor).sharing.append(value)
        self._bind(tensor, value)
        return value

    def leaf(self, tensor: Tensor, value: Value) -> Value:
        """A tensor that no recorded operator has made."""
        if value.name is None and not self._storage(tensor).views:
            self._count(tensor, is_kept=True)
        return self.register(tensor, value)

    def saved(self, tensor: Tensor) -> Tensor | Value:
        """What autograd is to keep for a backward pass, in place of a tensor that the trace may have let go."""
        return self.value(tensor) if self._is_current(tensor) else tensor

    def value(self, tensor: Tensor) -> Value:
        storage, layout = self._storage(tensor), geometry(tensor)
        known, seen = storage.views.get((layout, tensor.dtype), (None, 0))
        if known is None:
            return self.leaf(tensor, Value(tensor.detach()))
        if seen == len(storage.writes):
            return known
        # Another view of this storage has been written to since.
        layers = [(known, layout), *storage.writes[seen:]]
        args = [value for value, _ in layers], [place for _, place in layers], layout
        return self._add(operators.overlay, "overlay", Kind.MOVE, args, {}, [tensor], is_written=True).output

    def _storage(self, tensor: Tensor) -> _Storage:
        key = private.storage_id(tensor)
        if key not in self.storages:
            self.storages[key] = _Storage(private.pinned(tensor))
        return self.storages[key]

    def _count(self, tensor: Tensor, is_kept: bool) -> None:
        """One that is let go has to fit too, each time that it is computed again."""
        size_gb = tensor.untyped_storage().nbytes() / 1e9
        is_over = self.held_gb + size_gb > self.most_gb
        self.held_gb += size_gb * is_kept
        if is_over:
            raise VitspecError(
                f"One forward pass holds more than the memory limit of {self.most_gb:g} GB, and was stopped. Raise "
                "the limit with --vit-memory-limit GB, or name a class or factory that takes sizes as arguments."
            )

    def _bind(self, tensor: Tensor, value: Value) -> None:
        storage = self._storage(tensor)
        storage.views[geometry(tensor), tensor.dtype] = value, len(storage.writes)

    def _is_current(self, tensor: Tensor) -> bool:
        storage = self._storage(tensor)
        return storage.views.get((geometry(tensor), tensor.dtype), (None, -1))[1] == len(storage.writes)

    def _preserve(self, written: Tensor) -> None:
        """Copy on write: the values recorded so far keep what they held."""
        storage = self._storage(written)
        holding = [value for value in storage.sharing if isinstance(value.held, Tensor)]
        copy = written.untyped_storage().clone() if holding else None
        for value in holding:
            size, stride, offset = geometry(value.tensor)
            value.held = value.tensor.new_empty(0).set_(copy, offset, size, stride)  # type: ignore[arg-type]
        storage.sharing.clear()

    @contextmanager
    def _inside(self) -> Iterator[None]:
        before, self.nested = self.nested, True
        try:
            with self:
                yield
        finally:
            self.nested = before

    def _caller(self) -> tuple[Stack, str]:
        frame: FrameType | None = sys._getframe(1)
        lines: Stack = ()
        path = None
        while frame and frame is not self.outermost:
            code, lines = frame.f_code, lines_in(frame, frame.f_lineno) + lines
            if path is None and (place := place_in(frame)):
                path = place.module
            if path is None and code.co_argcount and code.co_varnames[0] == "self":
                path = self.paths.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        return lines, path or ""


def _restored(saved: Tensor | Value) -> Tensor:
    return saved.tensor if isinstance(saved, Value) else saved


def _other_generators() -> tuple[object, ...]:
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def _times_zero(*factors: Any) -> Value | None:
    """The other factor if one is a plain 0, and that is a weight or a sum over all. A whole branch is no spare."""
    for factor, other in (factors, factors[::-1]):
        is_spare = isinstance(other, Value) and other.learned and (not other.varying or other.numel() == 1)
        if is_spare and _is_zero(factor):
            return other
    return None


def _is_zero(factor: Any) -> bool:
    if isinstance(factor, Value):
        return not (factor.varying or factor.stored or factor.random or factor.tensor.any())
    return factor == 0


def _all_of(kind: type[Item], items: Any) -> Iterator[Item]:
    for item in items:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, list | tuple):
            yield from _all_of(kind, item)


def record(
    model: Callable[[Tensor], Any],
    images: Tensor,
    named: Mapping[str, Tensor],
    trainable: Collection[str],
    modules: Mapping[str, nn.Module],
    *,
    mean_dropout: bool,
    split: bool,
    most_gb: float,
    nodes: list[Node],
) -> Trace:
    """Run `model` in float64. With `split`, biases and gains get operators of their own.

    The operators are added to `nodes` as they run, so that the caller has those before a crash too.
    """
    recorder = _Recorder(
        {id(module): path for path, module in reversed(list(modules.items()))}, mean_dropout, split, most_gb
    )
    recorder.nodes = nodes
    leaves = {
        name: recorder.leaf(tensor, Value(tensor.detach(), name=name, stored=True, learned=name in trainable))
        for name, tensor in named.items()
    }
    given = images.clone()  # a model may write to its input
    image = recorder.leaf(given, Value(given.detach(), varying=True))
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # it runs a whole block as one operator
    try:
        with recorder.running(), saved_tensors_hooks(recorder.saved, _restored):
            returned = model(given)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        del recorder.outermost
    outputs = {name: recorder.value(tensor) for name, tensor in tensors(returned).items()}
    for name, tensor in tensors(returned).items():
        outputs[name].held = tensor.detach()
    downcast_at = at(*recorder.downcast[-1]) if recorder.downcast else None
    detached = [name for name, tensor in tensors(returned).items() if not tensor.requires_grad]
    return Trace(
        image,
        leaves,
        recorder.nodes,
        outputs,
        recorder.unregistered,
        detached,
        recorder.zeroed,
        downcast_at,
        recorder.after_draws,
    )
