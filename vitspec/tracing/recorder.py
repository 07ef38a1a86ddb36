"""Record the operators of one forward pass, each with the user's line that ran it.

torch shows a dispatch mode every operator that runs. The recorder is such a mode: it runs the operator, and adds a
`Node` for it to a graph in which each `Value` is written once. With `split`, this model

    def forward(self, x):
        y = F.linear(x.float(), self.weight, self.bias)  # line 2
        y[0].mul_(2)                                     # line 3
        return y.relu()                                  # line 4

is recorded as

    v1 = t(weight)        line 2    the cast is left out, since everything runs in float64
    v2 = mm(x, v1)        line 2    torch ran one `addmm`, which is split so that the bias has an operator of its own
    v3 = add(v2, bias)    line 2
    v4 = select(v3, 0, 0) line 3
    v5 = mul(v4, 2)       line 3    torch wrote in place; v3 and v4 keep a copy of what they held
    v6 = overlay(v3, v5)  line 4    what `y` holds now, made when `y` is next read
    v7 = relu(v6)         line 4

Three things make this harder than listing the operators:

- One tensor can have many Python objects, so a tensor is known by its storage and geometry (`_Storage`).
- A write through one view changes all the others. `_copy_before_write` keeps the past of each, and `value` works out
  its present.
- Recovery should meet one spelling of each thing, so `_apply` writes fused operators out.

All of this runs for every operator of every traced model, so a call or an allocation here shows in the benchmarks.
"""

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
from vitspec.compat import eager
from vitspec.errors import VitspecError
from vitspec.locations import at, lines_in, place_in
from vitspec.torch_private import Operator
from vitspec.tracing import operators
from vitspec.tracing.epsilons import OwnEpsilons
from vitspec.tracing.graph import MEAN_DROPOUT, Kind, Node, Released, Stack, Trace, Value, substitute
from vitspec.tracing.lines import unfollowed
from vitspec.tracing.operators import Geometry, geometry
from vitspec.tracing.outputs import tensors
from vitspec.tracing.promotion import Float64
from vitspec.tracing.recompute import RecomputePolicy

Item = TypeVar("Item")

_OVERWRITING = ("fill", "bernoulli", "random")  # in place, these replace every element without reading it


@dataclass
class _Storage:
    """What the recorder knows of one block of memory, which any number of tensors may view.

    After `y = x + 1; y[0].mul_(2)`, the storage of `y` has two views and one write. The view `y[0]` has seen that
    write. The view `y` has seen none, so its value is out of date.
    """

    pin: object  # so that its address is not reused
    # The latest value of each view, and how many of the writes that value has seen.
    views: dict[tuple[Geometry, torch.dtype], tuple[Value, int]] = field(default_factory=dict)
    sharing: list[Value] = field(default_factory=list)  # the values whose numbers the next write would change
    writes: list[tuple[Value, Geometry]] = field(default_factory=list)  # what was written where, in order


class _Recorder(Float64):
    """The dispatch mode that builds the graph. `record` explains the arguments."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        nodes: list[Node],
        mean_dropout: bool,
        epsilons: OwnEpsilons | None,
        split: bool,
        most_gb: float,
    ) -> None:
        super().__init__(mean_dropout, epsilons)
        self.paths: dict[int, str] = {}  # by the module's id. One that has several paths goes by the first
        for path, module in modules.items():
            self.paths.setdefault(id(module), path)
        self.split = split
        self.most_gb, self.held_gb = most_gb, 0.0
        self.recompute_policy = RecomputePolicy()
        self.storages: dict[int, _Storage] = {}
        self.outermost: FrameType | None = None  # the frame that calls the model, above which no line is the model's
        self.caller: tuple[Stack, str] = (), ""  # the lines and the module that run the present operator
        self.is_writing_out = False  # the operators that arrive are the steps of one that the model has called
        self.zero_products: set[Value] = set()  # the results of `spare * 0`
        self.generator_states = None if mean_dropout else _generator_states()

        # These end up in the `Trace`, which explains them.
        self.nodes = nodes
        self.unregistered: list[Node] = []
        self.zeroed: list[Value] = []
        self.downcast: Stack = ()
        self.after_draws: list[Node] = []
        self.read_by_python: dict[Value, Stack] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        had_fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # it runs a whole block as one operator
        try:
            with super().running():
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(had_fast_path)

    # From an operator to its nodes

    @unfollowed
    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run and record one operator. torch calls this in place of the operator, with the mode switched off."""
        if kwargs and kwargs.get("dtype") in (torch.float16, torch.bfloat16) and not self.downcast:
            self.downcast = self._find_caller()[0]
        called = op
        op, args, kwargs = self.rewrite(op, args, kwargs or {})
        if op is not called:  # the draw of a dropout mask has become a fill with the chance to keep an element
            result = self.__torch_dispatch__(op, types, args, kwargs)
            if 0 < args[1] < 1:
                self.nodes[-1].name = MEAN_DROPOUT
            return result
        if self.is_writing_out:
            return self._apply(op, args, kwargs)

        self.caller = self._find_caller()
        count_before = len(self.nodes)
        given = [(tensor, self.value(tensor)) for tensor in _all_of(Tensor, args) if tensor.is_floating_point()]
        result = self._apply(op, args, kwargs)
        if len(self.nodes) > count_before and private.base_name(op) not in operators.FILLERS:
            self._note_gradients(self.nodes[-1], given)
        return result

    def _note_gradients(self, node: Node, given: list[tuple[Tensor, Value]]) -> None:
        """Note on a node where autograd and the graph disagree about the tensors that its operator was given.

        A tensor that comes from the image or a weight and carries no gradient was detached on the way. A leaf that
        does carry one, and comes from neither, is trainable but out of any optimiser's reach.
        """
        is_detached = is_unregistered = False
        for tensor, value in given:
            if not tensor.requires_grad:
                is_detached = is_detached or value.varying or value.learned
            elif tensor.is_leaf and not (value.stored or value.varying):
                is_unregistered = True
        node.detached = is_detached
        if is_unregistered:
            self.unregistered.append(node)

    def _apply(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator as the plainer steps that it stands for, if it has any, and else record it as it is."""
        if op is private.FUSED_ATTENTION:
            # The kernel's own result fixes the memory layout, on which the model's next `view` may rely.
            result = self.compute(op, args, kwargs)
            with self._writing_out():
                result[0].copy_(private.explicit_attention(*args, **kwargs))
            return result

        result = None
        if private.is_composite(op) or (self.split and op in operators.SPLITS):
            write_out = operators.SPLITS.get(op) or partial(private.decompose, op)
            with self._writing_out():
                result = write_out(*args, **kwargs)
        elif self.split and op is private.aten.sum.dim_IntList:
            result = self._sum_as_product(*args)
        if result is None:
            result = self._record(op, args, kwargs)
        return result

    def _sum_as_product(self, terms: Tensor, *options: Any) -> Tensor | None:
        """Record a sum such as `(q[:, None] * k[None]).sum(-1)` as the matrix product that it is, or return None."""
        node = self.value(terms).node
        if node is None or node.name != "mul" or len(node.inputs) != 2 or not node.output.varying:
            return None
        left, right = map(self._live_tensor, node.inputs)
        if [self.value(left), self.value(right)] != node.inputs:
            return None  # one of them has been written to since
        if not (left.is_floating_point() and right.is_floating_point()):
            return None
        with self._writing_out():
            product = operators.contracted(left, right, *options)
            if product is None:
                return None
            return product.contiguous()

    def _live_tensor(self, value: Value) -> Tensor:
        """Return a tensor that further operators can take for `value`, even if its numbers were released."""
        tensor = value.tensor
        if tensor is not value.held:
            tensor = tensor.clone()
            self._bind(tensor, value)
        return tensor

    @contextmanager
    def _writing_out(self) -> Iterator[None]:
        """Switch the mode on again, to record the steps of one operator. They all get that operator's line."""
        before, self.is_writing_out = self.is_writing_out, True
        try:
            with self:
                yield
        finally:
            self.is_writing_out = before

    def _record(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator, and add the node that computes the same without writing to anything.

        The node mostly has the operator's own name and arguments. The exceptions keep false inputs out of the graph:

            y.copy_(x)             copy(x)    what `y` held is gone
            torch.zeros_like(x)    no input   only the shape of `x` is read
            weight.sum() * 0       zeros()    models do this to keep a spare weight in the autograd graph
            x + weight.sum() * 0   copy(x)
        """
        name, kind = private.base_name(op), operators.kind_of(op)
        values = substitute(args, self.value, Tensor)
        options = {key: substitute(item, self.value, Tensor) for key, item in kwargs.items() if key != "out"}
        written = kwargs.get("out")
        if private.writes_first_argument(op) and torch.Tag.inplace_view not in op.tags:
            written = args[0]
        if isinstance(written, Tensor):
            self._copy_before_write(written)
        first = None  # the first argument with its present geometry, which the operator may change in place
        if values and isinstance(values[0], Value):
            first = values[0].held
            if isinstance(first, Released):
                first = args[0].detach()

        result = self.compute(op, args, kwargs)
        if name == "unbind" and not args[0].numel():  # empty views lie in one place, and could not be told apart
            result = [empty.clone() for empty in result]
        results = list(_all_of(Tensor, [result]))
        if not results:
            self.read_by_python |= dict.fromkeys(_all_of(Value, values), self.caller[0])
            return result  # a plain number, as of `item`, which the graph cannot follow
        if written is None and all(map(self._is_current, results)):
            return result  # a view that changes nothing, such as `detach`

        function = op.overloadpacket if "out" in kwargs else operators.repeatable(op, first, result)
        spare = None
        if name == "copy":
            function, values, options = torch.broadcast_to, (values[1], tuple(result.shape)), {}
        elif name in operators.FILLERS or (name in _OVERWRITING and written is not None):
            values = (first, *values[1:])  # only a `Value` is an input of the node, and a bare tensor is none
        elif name == "mul":
            spare = _spare_times_zero(*values)
            if spare is not None:
                function, name, values = partial(torch.zeros, result.shape, dtype=result.dtype), "zeros", ()
        elif name == "add" and not options:
            term = self._only_term(values)
            if term is not None:
                function, name, kind, values = torch.broadcast_to, "copy", Kind.MOVE, (term, tuple(result.shape))

        node = self._add_node(function, name, kind, values, options, results, is_written=written is not None)
        if spare is not None:
            self.zeroed.append(spare)
            self.zero_products.add(node.output)
        if isinstance(written, Tensor):
            self._storage(written).writes.append((node.output, geometry(written)))
            self._bind(written, node.output)
        return result

    def _only_term(self, terms: Any) -> Value | None:
        """Return `x` for the terms of `x + spare * 0`, and None for those of any other sum."""
        others = [term for term in terms if term not in self.zero_products]
        if len(others) == 1 and isinstance(others[0], Value):
            return others[0]
        return None

    def _add_node(
        self,
        op: Callable[..., Any],
        name: str,
        kind: Kind,
        args: Any,
        kwargs: Any,
        results: list[Tensor],
        is_written: bool,
    ) -> Node:
        """Append a node to the graph, with a value for each result that inherits what the inputs depend on."""
        is_new_memory = not self._storage(results[0]).views
        inputs = list(_all_of(Value, [args, list(kwargs.values())]))
        node = Node(len(self.nodes), op, name, kind, tuple(args), kwargs, inputs, *self.caller)
        node.has_graph, node.is_in_place = torch.is_grad_enabled(), is_written

        varying = stored = learned = False
        is_random = kind is Kind.RANDOM
        level = 0
        for value in inputs:
            varying |= value.varying
            stored |= value.stored
            learned |= value.learned
            is_random |= value.random
            if value.level > level:
                level = value.level
        if varying and kind is Kind.PRODUCT:
            level += 1
        for result in results:
            value = Value(result.detach(), node, None, varying, stored, learned, is_random, level)
            node.outputs.append(value)
            self._register(result, value)
        self.nodes.append(node)

        is_released = self.recompute_policy.release_if_cheap(node, is_view=not (is_new_memory or is_written))
        if is_new_memory:
            self._count_memory(results[0], is_kept=not is_released)
        if self.generator_states is not None and varying:
            states = _generator_states()
            if states != self.generator_states:
                self.generator_states = states
                self.after_draws.append(node)
        return node

    def _find_caller(self) -> tuple[Stack, str]:
        """Return the user's running lines, outermost first, and the path of the innermost running module.

        A module is known by the `self` of a running method, which needs no hooks and also sees `layer.forward(x)`.
        """
        frame: FrameType | None = sys._getframe(1)
        lines: Stack = ()
        path = None
        while frame and frame is not self.outermost:
            lines = lines_in(frame, frame.f_lineno) + lines
            if path is None:
                place, code = place_in(frame), frame.f_code
                if place:  # a step of a translated model
                    path = place.module
                elif code.co_argcount and code.co_varnames[0] == "self":
                    path = self.paths.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        return lines, path or ""

    # From a tensor to its value

    def value(self, tensor: Tensor) -> Value:
        """Return the value that stands for what a tensor holds now.

        A tensor that was never seen becomes a constant. If its storage has been written to through another view since
        it was last seen, an `overlay` node is added, which lays those writes over its earlier value.
        """
        storage, layout = self._storage(tensor), geometry(tensor)
        known, writes_seen = storage.views.get((layout, tensor.dtype), (None, 0))
        if known is None:
            return self.add_leaf(tensor, Value(tensor.detach()))
        if writes_seen == len(storage.writes):
            return known
        layers, places = [known], [layout]
        for value, place in storage.writes[writes_seen:]:
            layers.append(value)
            places.append(place)
        args = layers, places, layout
        return self._add_node(operators.overlay, "overlay", Kind.MOVE, args, {}, [tensor], is_written=True).output

    def add_leaf(self, tensor: Tensor, value: Value) -> Value:
        """Give a value to a tensor that no recorded operator has made: a weight, the image or a constant."""
        if value.name is None and not self._storage(tensor).views:
            self._count_memory(tensor, is_kept=True)
        self._register(tensor, value)
        return value

    def save_for_backward(self, tensor: Tensor) -> Tensor | Value:
        """Hand autograd a tensor's value to keep, so that it does not hold on to numbers that the trace releases."""
        if self._is_current(tensor):
            return self.value(tensor)
        return tensor

    def _storage(self, tensor: Tensor) -> _Storage:
        key = private.storage_id(tensor)
        if key not in self.storages:
            self.storages[key] = _Storage(private.pinned(tensor))
        return self.storages[key]

    def _register(self, tensor: Tensor, value: Value) -> None:
        """Bind a new value to the tensor whose memory it shares."""
        self._storage(tensor).sharing.append(value)
        self._bind(tensor, value)

    def _bind(self, tensor: Tensor, value: Value) -> None:
        """Make `value` stand for the tensor, until the next write to its storage."""
        storage = self._storage(tensor)
        storage.views[geometry(tensor), tensor.dtype] = value, len(storage.writes)

    def _is_current(self, tensor: Tensor) -> bool:
        """Tell whether a tensor has a value that has seen every write to its storage."""
        storage = self._storage(tensor)
        _, writes_seen = storage.views.get((geometry(tensor), tensor.dtype), (None, -1))
        return writes_seen == len(storage.writes)

    def _copy_before_write(self, written: Tensor) -> None:
        """Move the values that share a tensor's storage to one copy of it, so that they keep what they held."""
        storage = self._storage(written)
        copy = None
        for value in storage.sharing:
            if isinstance(value.held, Tensor):
                if copy is None:
                    copy = written.untyped_storage().clone()
                size, stride, offset = geometry(value.held)
                value.held = value.held.new_empty(0).set_(copy, offset, size, stride)
        storage.sharing.clear()

    def _count_memory(self, tensor: Tensor, is_kept: bool) -> None:
        """Stop the trace at the memory limit. A released tensor has to fit too, whenever it is computed again."""
        size_gb = tensor.untyped_storage().nbytes() / 1e9
        is_over = self.held_gb + size_gb > self.most_gb
        if is_kept:
            self.held_gb += size_gb
        if is_over:
            raise VitspecError(
                f"One forward pass holds more than the memory limit of {self.most_gb:g} GB, and was stopped. Raise "
                "the limit with --vit-memory-limit GB, or name a class or factory that takes sizes as arguments."
            )


class _RecorderAsItRuns(_Recorder):
    """Records the route that the model's own dtypes and torch's fast paths lead to. Nothing is widened."""

    def options(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return kwargs

    def compute(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    @contextmanager
    def running(self) -> Iterator[None]:
        with eager(), private.unwinding(), self:
            yield


def _load_for_backward(saved: Tensor | Value) -> Tensor:
    return saved.tensor if isinstance(saved, Value) else saved


def _generator_states() -> tuple[object, ...]:
    """Return the states of Python's and NumPy's generators, whose draws no dispatch mode sees."""
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def _spare_times_zero(*factors: Any) -> Value | None:
    """Return the spare in `spare * 0`, or None for any other product.

    A spare is a weight, or a single number such as the sum of an unused head. A whole branch is no spare.
    """
    for factor, other in (factors, factors[::-1]):
        is_spare = isinstance(other, Value) and other.learned and (not other.varying or other.numel() == 1)
        if is_spare and _is_constant_zero(factor):
            return other
    return None


def _is_constant_zero(factor: Any) -> bool:
    if isinstance(factor, Value):
        return not (factor.varying or factor.stored or factor.random or factor.tensor.any())
    return factor == 0


def _all_of(kind: type[Item], items: Any) -> Iterator[Item]:
    """Yield the items of one type, from lists and tuples at any depth."""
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
    epsilons: OwnEpsilons | None = None,
    widens: bool = True,
) -> Trace:
    """Call `model` on `images` in float64, and return the graph of all that it has computed.

    `named` are the model's tensors, of which those in `trainable` count as learned, and `modules` are its modules by
    path. With `mean_dropout`, each dropout mask is replaced by its mean. With `split`, biases and gains get operators
    of their own. A trace that would hold more than `most_gb` is stopped with a VitspecError. The operators are added
    to `nodes` as they run, so that the caller has those before a crash too. Each of `epsilons` is replaced by the
    model's own. Without `widens`, every tensor keeps its dtype.
    """
    recorder = (_Recorder if widens else _RecorderAsItRuns)(modules, nodes, mean_dropout, epsilons, split, most_gb)
    leaves = {}
    for name, tensor in named.items():
        value = Value(tensor.detach(), name=name, stored=True, learned=name in trainable)
        leaves[name] = recorder.add_leaf(tensor, value)
    given = images.clone()  # a model may write to its input
    image = recorder.add_leaf(given, Value(given.detach(), varying=True))

    recorder.outermost = sys._getframe()
    try:
        with recorder.running(), saved_tensors_hooks(recorder.save_for_backward, _load_for_backward):
            returned = model(given)
    finally:
        recorder.outermost = None  # the frame and the recorder would keep each other alive

    outputs, detached = {}, []
    for name, tensor in tensors(returned).items():
        outputs[name] = recorder.value(tensor)
        outputs[name].held = tensor.detach()  # it may have been released
        if not tensor.requires_grad:
            detached.append(name)
    return Trace(
        image=image,
        named=leaves,
        nodes=nodes,
        outputs=outputs,
        unregistered=recorder.unregistered,
        detached=detached,
        zeroed=recorder.zeroed,
        downcast_at=at(*recorder.downcast[-1]) if recorder.downcast else None,
        after_draws=recorder.after_draws,
        read_by_python=recorder.read_by_python,
    )
