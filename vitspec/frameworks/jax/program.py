"""A jaxpr as a flat list of torch calls: inner jaxprs are written out, loops unrolled, and keys left to torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax.extend.core import ClosedJaxpr, Literal
from torch import Tensor

from vitspec.frameworks.arrays import as_array, as_tensor, torch_dtype
from vitspec.frameworks.constants import unrounded
from vitspec.frameworks.jax.derivatives import Rule, Run
from vitspec.frameworks.jax.equations import alone, body_of, form_of, is_float, is_jaxs_own, is_key
from vitspec.frameworks.jax.places import place_of
from vitspec.frameworks.jax.primitives import PRIMITIVES, SAMPLERS
from vitspec.frameworks.translation import Untranslated
from vitspec.locations import Place, run_at

_CALLS = ("jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2")
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr")
_MOST_TURNS = 1000
_WIDER = {torch.complex64: torch.complex128}


@dataclass(eq=False)
class Slot:
    """A value. With no field set, it depends on the weights or the images."""

    constant: Any = None  # a tensor, or one of JAX's own keys
    is_fresh: bool = False  # a key that is another in every call
    missing: Untranslated | None = None  # raised only if an output needs it


@dataclass(frozen=True)
class Step:
    function: Callable[..., Any]
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    place: Place


class Program:
    def __init__(self, closed: Any, inputs: Sequence[Slot], wide: bool, place: Place | None = None) -> None:
        """If `wide`, all floats are float64. `place` is given for a custom rule: it is where that is called."""
        self.wide, self.inputs = wide, [slot for slot in inputs if slot.constant is None and not slot.is_fresh]
        self._is_of_a_rule = place is not None
        self.steps: list[Step] = []
        self.forms: set[object] = set()  # in which primitives occur, sizes aside
        self.outputs = self._body(closed, inputs, place or Place((), ""))
        for missing in filter(None, (slot.missing for slot in self.outputs)):
            raise missing
        if place:  # JAX's derivatives leave much unused
            self.steps = _needed(self.steps, self.outputs)
        self._last_use = {slot: step for step in self.steps for slot in step.inputs} | dict.fromkeys(self.outputs)

    def run(self, given: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(self.inputs, given, strict=True))
        for step in self.steps:
            results = run_at(step.place, step.function, *(values.get(slot, slot.constant) for slot in step.inputs))
            values.update(zip(step.outputs, [results] if isinstance(results, Tensor) else results, strict=True))
            for slot in step.inputs:
                if self._last_use[slot] is step:
                    values.pop(slot, None)
        return [values.get(slot, slot.constant) for slot in self.outputs]

    def _body(self, closed: Any, inputs: Sequence[Slot], around: Place) -> list[Slot]:
        jaxpr, constants = (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, ())
        slots = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(self._constant, constants), *inputs), strict=True))

        def read(atom: Any) -> Slot:
            return self._constant(np.asarray(atom.val, atom.aval.dtype)) if isinstance(atom, Literal) else slots[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)), place_of(equation, around))
            slots.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[Slot], place: Place) -> list[Slot]:
        name, params = equation.primitive.name, equation.params
        sampler = params["name"] if params.get("name") in SAMPLERS and is_jaxs_own(params.get("jaxpr")) else name
        if not equation.outvars:  # a print
            return []
        if sampler in SAMPLERS and inputs[0].is_fresh:
            return self._step(SAMPLERS[sampler], equation, inputs[1:], place, is_random=True)
        if sampler in SAMPLERS and _are_constant(inputs):
            return self._natively(equation, inputs, as_numbers=sampler == "_bernoulli")
        # A rule often calls its own function, and is itself never differentiated.
        if name in _CALLS or (name in _WITH_RULES and (self._is_of_a_rule or is_jaxs_own(body_of(params)))):
            return self._body(body_of(params), inputs, place)
        if name in _WITH_RULES:
            return self._with_rule(equation, inputs, place)
        if name == "scan":
            return self._scan(params, inputs, place)
        if name == "cond":
            return self._choice(params["branches"], inputs, place)
        if name == "while" and (results := self._loop(params, inputs, place)):
            return results
        if any(slot.is_fresh for slot in inputs) and name != "while":
            return [Slot(is_fresh=True) for _ in equation.outvars]
        has_keys = any(map(is_key, (*equation.invars, *equation.outvars)))
        if name in PRIMITIVES and not has_keys and params.get("batch_group_count", 1) == 1:
            return self._step(PRIMITIVES[name], equation, inputs, place)
        if _are_constant(inputs) and not equation.effects:
            return self._natively(equation, inputs)
        missing = _missing(inputs) or Untranslated(f"The JAX primitive `{name}`", place.location)
        return [Slot(missing=missing) for _ in equation.outvars]

    def _step(
        self, function: Callable[..., Any], equation: Any, inputs: list[Slot], place: Place, is_random: bool = False
    ) -> list[Slot]:
        result = equation.outvars[0].aval
        options = equation.params | {"shape": result.shape, "dtype": self._dtype(result.dtype)}
        self.forms.add(form_of(equation))
        return self._add(partial(function, **options), inputs, len(equation.outvars), place, is_random)

    def _add(
        self, function: Callable[..., Any], inputs: Sequence[Slot], count: int, place: Place, is_random: bool = False
    ) -> list[Slot]:
        """A step on constants stays in the program too, so that a table or a mask has its own lines in the trace."""
        if missing := _missing(inputs):
            return [Slot(missing=missing) for _ in range(count)]
        results = function(*(slot.constant for slot in inputs)) if _are_constant(inputs) and not is_random else None
        outputs = [Slot(one) for one in ([results] * count if not isinstance(results, Sequence) else results)]
        self.steps.append(Step(function, inputs, outputs, place))
        return outputs

    def _natively(self, equation: Any, inputs: list[Slot], as_numbers: bool = False) -> list[Slot]:
        """Whatever JAX can compute from constants is a constant."""
        atoms = [pair for pair in zip(equation.invars, inputs, strict=True) if not isinstance(pair[0], Literal)]
        given = {var: slot.constant if is_key(var) else as_array(slot.constant, var.aval.dtype) for var, slot in atoms}
        results = alone(equation, list(given))(*given.values())
        return [self._constant(np.asarray(one, np.float32) if as_numbers else one) for one in results]

    def _scan(self, params: dict[str, Any], inputs: list[Slot], place: Place) -> list[Slot]:
        shared, carried = params["num_consts"], params["num_carry"]
        carry, stacks = inputs[shared : shared + carried], inputs[shared + carried :]
        rows: dict[int, list[Slot]] = {}
        for turn in range(params["length"])[:: -1 if params["reverse"] else 1]:
            given = [*inputs[:shared], *carry, *(self._row(slot, turn, place) for slot in stacks)]
            results = self._body(params["jaxpr"], given, place)
            carry, rows[turn] = results[:carried], results[carried:]
        self.forms.add("scan")
        columns = zip(*(rows[turn] for turn in sorted(rows)), strict=True)
        return [*carry, *(self._stacked(column, place) for column in columns)]

    def _row(self, slot: Slot, turn: int, place: Place) -> Slot:
        if slot.is_fresh or isinstance(slot.constant, jax.Array):
            return slot if slot.is_fresh else Slot(slot.constant[turn])
        return self._add(lambda stack: stack[turn], [slot], 1, place)[0]

    def _stacked(self, column: Sequence[Slot], place: Place) -> Slot:
        if column[0].is_fresh or isinstance(column[0].constant, jax.Array):
            return column[0] if column[0].is_fresh else Slot(jax.numpy.stack([slot.constant for slot in column]))
        return self._add(lambda *rows: torch.stack(rows), column, 1, place)[0]

    def _choice(self, branches: Sequence[Any], inputs: list[Slot], place: Place) -> list[Slot]:
        which, *operands = inputs
        self.forms.add("cond")
        if which.constant is not None:
            return self._body(branches[int(which.constant)], operands, place)
        cases = zip(*(self._body(branch, operands, place) for branch in branches), strict=True)
        select = PRIMITIVES["select_n"]
        return [case[0] if case[0].is_fresh else self._add(select, [which, *case], 1, place)[0] for case in cases]

    def _loop(self, params: dict[str, Any], inputs: list[Slot], place: Place) -> list[Slot] | None:
        """None unless constants alone decide when it ends."""
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = inputs[second:]
        self.forms.add("while")
        for _ in range(_MOST_TURNS):
            goes_on = self._body(params["cond_jaxpr"], [*inputs[:first], *carry], place)[0].constant
            if goes_on is None or not goes_on.all():
                return None if goes_on is None or goes_on.any() else carry
            carry = self._body(params["body_jaxpr"], [*inputs[first:second], *carry], place)
        return None

    def _with_rule(self, equation: Any, inputs: list[Slot], place: Place) -> list[Slot]:
        """A function with a derivative of the user's own, which must be the one that is judged."""
        slots = {var: slot for var, slot in zip(equation.invars, inputs, strict=True) if not isinstance(var, Literal)}
        free = [var for var, slot in slots.items() if slot.constant is None and not slot.is_fresh]
        floats = [var for var in free if is_float(var)]
        if not floats or _missing(inputs):
            return self._body(body_of(equation.params), inputs, place)
        whole, results = alone(equation, list(slots)), [var for var in equation.outvars if is_float(var)]

        def differentiated(given: list[Any]) -> tuple[Any, Callable[..., Any], Any]:
            named = dict(zip(slots, given, strict=True))

            def of_floats(*values: Any) -> tuple[list[Any], list[Any]]:
                outputs = whole(*(named | dict(zip(floats, values, strict=True))).values())
                return [one for one, var in zip(outputs, equation.outvars, strict=True) if var in results], outputs

            return jax.vjp(of_floats, *(named[var] for var in floats), has_aux=True)

        def run_of(function: Callable[..., Any], more: Sequence[Any] = ()) -> Run:
            shapes = ([jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in some] for some in (slots, more))
            given = [*(Slot() if var in free else slot for var, slot in slots.items()), *(Slot() for _ in more)]
            inner = Program(jax.make_jaxpr(function)(*shapes), given, self.wide, place)
            self.forms |= inner.forms
            return inner.run

        rule = Rule(
            run_of(lambda given, _: whole(*given)),
            run_of(lambda given, _: differentiated(given)[2]),
            run_of(lambda given, slopes: differentiated(given)[1](slopes), results),
            [var in floats for var in free],
            [var in results for var in equation.outvars],
        )
        self.forms.add(("rule", place.stack[-1:]))
        return self._add(rule, [slots[var] for var in free], len(equation.outvars), place)

    def _constant(self, value: Any) -> Slot:
        if jax.dtypes.issubdtype(getattr(value, "dtype", type(value)), jax.dtypes.prng_key):
            return Slot(value)
        tensor = as_tensor(value)
        if self.wide and tensor.is_floating_point() and tensor.numel() == 1:
            return Slot(torch.full(tensor.shape, unrounded(tensor.item(), tensor.dtype), dtype=torch.float64))
        return Slot(tensor.to(self._dtype(np.asarray(value).dtype)))

    def _dtype(self, dtype: Any) -> torch.dtype:
        own = torch_dtype(dtype)
        return own if not self.wide else torch.float64 if own.is_floating_point else _WIDER.get(own, own)


def _are_constant(slots: Sequence[Slot]) -> bool:
    return all(slot.constant is not None for slot in slots)


def _missing(slots: Sequence[Slot]) -> Untranslated | None:
    return next((slot.missing for slot in slots if slot.missing), None)


def _needed(steps: list[Step], outputs: Sequence[Slot]) -> list[Step]:
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            kept.append(step)
    return kept[::-1]
