"""Read a jaxpr into a Program: inner jaxprs are written out, loops are unrolled, and random keys are left to torch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax.extend.core import ClosedJaxpr, Literal
from torch import Tensor

from vitspec.frameworks.arrays import as_array, as_tensor, torch_dtype, widened_constant
from vitspec.frameworks.jax.equations import (
    as_function,
    body_of,
    form_of,
    is_float,
    is_jaxs_own,
    is_key,
    is_key_dtype,
    place_of,
)
from vitspec.frameworks.jax.primitives import PRIMITIVES, SAMPLERS
from vitspec.frameworks.program import Instruction, Program
from vitspec.frameworks.translation import Untranslated
from vitspec.locations import SourcePlace

_CALLS = ("jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2")
_WITH_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr")
_MOST_TURNS = 1000  # of a while loop


@dataclass(eq=False)
class JaxValue:
    """What is known of a value before the program runs. With no field set, it depends on the weights or the images."""

    constant: Any = None  # a tensor, or one of JAX's own keys
    is_fresh_key: bool = False  # a key that is another in every call, so that torch draws what is drawn with it
    missing: Untranslated | None = None  # why it cannot be computed, which is raised only if an output needs it

    @property
    def is_constant(self) -> bool:
        return self.constant is not None

    @property
    def is_variable(self) -> bool:
        return not self.is_constant and not self.is_fresh_key


@dataclass(frozen=True)
class TranslatedJaxpr:
    program: Program
    variables: list[JaxValue]  # the inputs that are neither constants nor fresh keys
    forms: frozenset[object]  # in which primitives occur, sizes aside

    def run(self, given: Sequence[Tensor]) -> list[Any]:
        """Compute the jaxpr's outputs from one tensor for each of `variables`."""
        return self.program.run(dict(zip(self.variables, given, strict=True)))


def translate(
    closed: Any, inputs: Sequence[JaxValue], wide: bool, derivative_at: SourcePlace | None = None
) -> TranslatedJaxpr:
    """Translate a closed jaxpr, given what is known of each of its inputs. If `wide`, all floats are float64.

    `derivative_at` is given for a jaxpr that belongs to a custom derivative: it is where that function is called.
    Raises Untranslated if an output needs a primitive that vitspec lacks.
    """
    reader = _JaxprReader(wide, is_in_derivative=derivative_at is not None)
    outputs = reader.inline(closed, inputs, derivative_at or SourcePlace((), ""))
    missing = _first_missing(outputs)
    if missing:
        raise missing
    instructions = reader.instructions
    if derivative_at:  # JAX's derivatives leave much unused
        instructions = _needed(instructions, outputs)

    read: list[Any] = list(outputs)
    for instruction in instructions:
        read += instruction.inputs
    constants = {value: value.constant for value in read if not value.is_variable}
    variables = [value for value in inputs if value.is_variable]
    return TranslatedJaxpr(Program(instructions, constants, outputs), variables, frozenset(reader.forms))


class _JaxprReader:
    """Walks through equations and collects their instructions. Each method returns the values that it defines."""

    def __init__(self, wide: bool, is_in_derivative: bool) -> None:
        self.wide = wide
        self.is_in_derivative = is_in_derivative
        self.instructions: list[Instruction] = []
        self.forms: set[object] = set()

    def inline(self, closed: Any, inputs: Sequence[JaxValue], around: SourcePlace) -> list[JaxValue]:
        """Write out all the equations of a jaxpr, which is called at `around`."""
        jaxpr, constants = closed, ()
        if isinstance(closed, ClosedJaxpr):
            jaxpr, constants = closed.jaxpr, closed.consts
        values = dict(zip(jaxpr.constvars, map(self._constant, constants), strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))
        for equation in jaxpr.eqns:
            results = self._equation(equation, self._read(equation.invars, values), place_of(equation, around))
            values.update(zip(equation.outvars, results, strict=True))
        return self._read(jaxpr.outvars, values)

    def _read(self, atoms: Sequence[Any], values: dict[Any, JaxValue]) -> list[JaxValue]:
        found = []
        for atom in atoms:
            if isinstance(atom, Literal):
                found.append(self._constant(np.asarray(atom.val, atom.aval.dtype)))
            else:
                found.append(values[atom])
        return found

    def _equation(self, equation: Any, inputs: list[JaxValue], place: SourcePlace) -> list[JaxValue]:
        name = equation.primitive.name
        if not equation.outvars:  # a print
            return []

        sampler = _sampler_of(equation)
        if sampler and inputs[0].is_fresh_key:
            return self._primitive(SAMPLERS[sampler], equation, inputs[1:], place, is_random=True)
        if sampler and _are_constant(inputs):
            return self._computed_by_jax(equation, inputs, as_numbers=sampler == "_bernoulli")

        if name in _CALLS:
            return self.inline(body_of(equation), inputs, place)
        if name in _WITH_DERIVATIVES:
            return self._with_derivative(equation, inputs, place)
        if name == "scan":
            return self._scan(equation.params, inputs, place)
        if name == "cond":
            return self._cond(equation.params["branches"], inputs, place)
        if name == "while":
            results = self._while(equation.params, inputs, place)
            if results is not None:
                return results
        elif any(value.is_fresh_key for value in inputs):  # a key that is split, folded or moved is fresh too
            return [JaxValue(is_fresh_key=True) for _ in equation.outvars]

        has_keys = any(map(is_key, (*equation.invars, *equation.outvars)))
        if name in PRIMITIVES and not has_keys and equation.params.get("batch_group_count", 1) == 1:
            return self._primitive(PRIMITIVES[name], equation, inputs, place)
        if _are_constant(inputs) and not equation.effects:
            return self._computed_by_jax(equation, inputs)
        missing = _first_missing(inputs) or Untranslated(f"The JAX primitive `{name}`", place.location)
        return [JaxValue(missing=missing) for _ in equation.outvars]

    def _primitive(
        self,
        function: Callable[..., Any],
        equation: Any,
        inputs: list[JaxValue],
        place: SourcePlace,
        is_random: bool = False,
    ) -> list[JaxValue]:
        """Add a call of a function from one of the tables in primitives.py."""
        result = equation.outvars[0].aval
        options = equation.params | {"shape": result.shape, "dtype": self._dtype(result.dtype)}
        self.forms.add(form_of(equation))
        return self._add(partial(function, **options), inputs, place, len(equation.outvars), is_random)

    def _add(
        self,
        function: Callable[..., Any],
        inputs: Sequence[JaxValue],
        place: SourcePlace,
        count: int = 1,
        is_random: bool = False,
    ) -> list[JaxValue]:
        """Add an instruction with `count` results.

        One that reads only constants is also run now, since its results may decide a loop or a branch. It stays in the
        program all the same, so that a table or a mask has its own lines in the trace.
        """
        missing = _first_missing(inputs)
        if missing:
            return [JaxValue(missing=missing) for _ in range(count)]
        if _are_constant(inputs) and not is_random:
            results = function(*[value.constant for value in inputs])
            if isinstance(results, Tensor):
                results = [results]
            outputs = [JaxValue(result) for result in results]
        else:
            outputs = [JaxValue() for _ in range(count)]
        self.instructions.append(Instruction(function, inputs, outputs, place))
        return outputs

    def _computed_by_jax(self, equation: Any, inputs: list[JaxValue], as_numbers: bool = False) -> list[JaxValue]:
        """Let JAX compute an equation on constants, whose results are constants too. `as_numbers` casts a mask."""
        given = {}
        for variable, value in _by_variable(equation, inputs).items():
            if is_key(variable):
                given[variable] = value.constant
            else:
                given[variable] = as_array(value.constant, variable.aval.dtype)
        results = as_function(equation, list(given))(*given.values())
        if as_numbers:
            results = [np.asarray(result, np.float32) for result in results]
        return [self._constant(result) for result in results]

    def _scan(self, params: dict[str, Any], inputs: list[JaxValue], place: SourcePlace) -> list[JaxValue]:
        """Unroll a scan. Its inputs are the shared values, the carry, and the stacks of which each turn gets a row."""
        num_shared, num_carried = params["num_consts"], params["num_carry"]
        shared = inputs[:num_shared]
        carry = inputs[num_shared : num_shared + num_carried]
        stacks = inputs[num_shared + num_carried :]
        turns = list(range(params["length"]))
        if params["reverse"]:
            turns.reverse()

        collected: list[list[JaxValue]] = [[] for _ in turns]  # what each turn gives beside its carry
        for turn in turns:
            rows = [self._row(stack, turn, place) for stack in stacks]
            results = self.inline(params["jaxpr"], [*shared, *carry, *rows], place)
            carry = results[:num_carried]
            collected[turn] = results[num_carried:]
        self.forms.add("scan")
        return carry + [self._stacked(column, place) for column in zip(*collected, strict=True)]

    def _row(self, stack: JaxValue, turn: int, place: SourcePlace) -> JaxValue:
        if stack.is_fresh_key:
            return stack
        if isinstance(stack.constant, jax.Array):  # constant keys
            return JaxValue(stack.constant[turn])
        return self._add(lambda tensor: tensor[turn], [stack], place)[0]

    def _stacked(self, rows: Sequence[JaxValue], place: SourcePlace) -> JaxValue:
        if rows[0].is_fresh_key:
            return rows[0]
        if isinstance(rows[0].constant, jax.Array):  # constant keys
            return JaxValue(jax.numpy.stack([row.constant for row in rows]))
        return self._add(lambda *tensors: torch.stack(tensors), rows, place)[0]

    def _cond(self, branches: Sequence[Any], inputs: list[JaxValue], place: SourcePlace) -> list[JaxValue]:
        """Write out the branch that a constant chooses, or else all the branches and a choice among their results."""
        which, *operands = inputs
        self.forms.add("cond")
        if which.is_constant:
            return self.inline(branches[int(which.constant)], operands, place)
        by_branch = [self.inline(branch, operands, place) for branch in branches]
        results = []
        for cases in zip(*by_branch, strict=True):
            if cases[0].is_fresh_key:
                results.append(cases[0])
            else:
                results += self._add(PRIMITIVES["select_n"], [which, *cases], place)
        return results

    def _while(self, params: dict[str, Any], inputs: list[JaxValue], place: SourcePlace) -> list[JaxValue] | None:
        """Unroll a while loop. Return None unless constants alone decide when it ends."""
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]
        for_condition = inputs[:body_start]
        for_body = inputs[body_start:carry_start]
        carry = inputs[carry_start:]
        self.forms.add("while")
        for _ in range(_MOST_TURNS):
            (goes_on,) = self.inline(params["cond_jaxpr"], for_condition + carry, place)
            if not goes_on.is_constant:
                return None
            if not goes_on.constant.all():
                # Under vmap, the samples may end at different turns.
                return None if goes_on.constant.any() else carry
            carry = self.inline(params["body_jaxpr"], for_body + carry, place)
        return None

    def _with_derivative(self, equation: Any, inputs: list[JaxValue], place: SourcePlace) -> list[JaxValue]:
        """Add a function with a `custom_vjp` or `custom_jvp`. The user's derivative must be the one that is judged.

        JAX is asked for three jaxprs: the function alone, its forward pass under `jax.vjp`, and its backward pass. Each
        is translated on its own, and together they make one function of torch's autograd.
        """
        body = body_of(equation)
        # A derivative often calls its own function, and is itself never differentiated.
        if self.is_in_derivative or is_jaxs_own(body):
            return self.inline(body, inputs, place)
        values = _by_variable(equation, inputs)
        variables = [variable for variable, value in values.items() if value.is_variable]
        float_inputs = [variable for variable in variables if is_float(variable)]
        float_outputs = [variable for variable in equation.outvars if is_float(variable)]
        if not float_inputs or _first_missing(inputs):
            return self.inline(body, inputs, place)
        function = as_function(equation, list(values))

        def differentiated(arguments: list[Any]) -> tuple[Any, Any]:
            """Return the function's outputs under `jax.vjp`, and the map from their gradients to the inputs'."""
            by_variable = dict(zip(values, arguments, strict=True))

            def of_floats(*floats: Any) -> tuple[list[Any], list[Any]]:
                moved = by_variable | dict(zip(float_inputs, floats, strict=True))
                outputs = function(*moved.values())
                named = zip(equation.outvars, outputs, strict=True)
                return [output for variable, output in named if is_float(variable)], outputs

            _, pullback, outputs = jax.vjp(of_floats, *[by_variable[name] for name in float_inputs], has_aux=True)
            return outputs, pullback

        def plain(arguments: list[Any], gradients: list[Any]) -> Any:
            return function(*arguments)

        def forward(arguments: list[Any], gradients: list[Any]) -> Any:
            outputs, _ = differentiated(arguments)
            return outputs

        def backward(arguments: list[Any], gradients: list[Any]) -> Any:
            _, pullback = differentiated(arguments)
            return pullback(gradients)

        derivative = _CustomDerivative(
            plain=self._pass_of_derivative(plain, values, [], place),
            forward=self._pass_of_derivative(forward, values, [], place),
            backward=self._pass_of_derivative(backward, values, float_outputs, place),
            is_float_input=list(map(is_float, variables)),
            is_float_output=list(map(is_float, equation.outvars)),
        )
        self.forms.add(("derivative", place.stack[-1:]))
        return self._add(derivative, [values[variable] for variable in variables], place, len(equation.outvars))

    def _pass_of_derivative(
        self, function: Callable[..., Any], values: dict[Any, JaxValue], outputs: list[Any], place: SourcePlace
    ) -> TranslatedJaxpr:
        """Trace and translate a function of two lists: an equation's arguments, and the gradients of `outputs`."""
        closed = jax.make_jaxpr(function)(list(map(_abstract, values)), list(map(_abstract, outputs)))
        inputs = []
        for value in values.values():
            inputs.append(JaxValue() if value.is_variable else value)
        inputs += [JaxValue() for _ in outputs]
        translated = translate(closed, inputs, self.wide, derivative_at=place)
        self.forms |= translated.forms
        return translated

    def _constant(self, array: Any) -> JaxValue:
        if is_key_dtype(getattr(array, "dtype", type(array))):
            return JaxValue(array)
        tensor = as_tensor(array)
        if self.wide and tensor.is_floating_point():
            return JaxValue(widened_constant(tensor))
        return JaxValue(tensor.to(self._dtype(np.asarray(array).dtype)))

    def _dtype(self, dtype: Any) -> torch.dtype:
        """Return the dtype in which the program holds what JAX holds in this one."""
        own = torch_dtype(dtype)
        if self.wide and own.is_floating_point:
            return torch.float64
        if self.wide and own is torch.complex64:
            return torch.complex128
        return own


@dataclass(frozen=True)
class _CustomDerivative:
    """A function with a derivative of the user's own, for torch's autograd."""

    plain: TranslatedJaxpr  # what JAX runs when nothing is differentiated
    forward: TranslatedJaxpr
    backward: TranslatedJaxpr  # from the inputs and the gradients of the float outputs, to those of the float inputs
    is_float_input: list[bool]
    is_float_output: list[bool]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if torch.is_grad_enabled():
            return _Differentiated.apply(self, *inputs)
        return self.plain.run(inputs)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, derivative: _CustomDerivative, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.derivative = derivative
        context.save_for_backward(*inputs)
        return tuple(output.clone() for output in derivative.forward.run(inputs))

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        derivative: _CustomDerivative = context.derivative
        given = list(context.saved_tensors)
        for gradient, is_of_float in zip(output_gradients, derivative.is_float_output, strict=True):
            if is_of_float:
                given.append(gradient)
        computed = iter(derivative.backward.run(given))
        gradients: list[Tensor | None] = [None]  # for the argument `derivative`
        for is_of_float in derivative.is_float_input:
            gradients.append(next(computed) if is_of_float else None)
        return tuple(gradients)


def _sampler_of(equation: Any) -> str | None:
    """Return the key of SAMPLERS for an equation that draws random numbers, as a primitive or as a call of JAX's."""
    called = equation.params.get("name")
    if called in SAMPLERS and is_jaxs_own(equation.params.get("jaxpr")):
        return called
    if equation.primitive.name in SAMPLERS:
        return equation.primitive.name
    return None


def _by_variable(equation: Any, inputs: Sequence[JaxValue]) -> dict[Any, JaxValue]:
    """Return an equation's inputs by their variables, without the literals."""
    pairs = zip(equation.invars, inputs, strict=True)
    return {atom: value for atom, value in pairs if not isinstance(atom, Literal)}


def _abstract(variable: Any) -> Any:
    return jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype)


def _are_constant(values: Sequence[JaxValue]) -> bool:
    return all(value.is_constant for value in values)


def _first_missing(values: Sequence[JaxValue]) -> Untranslated | None:
    for value in values:
        if value.missing:
            return value.missing
    return None


def _needed(instructions: list[Instruction], outputs: Sequence[JaxValue]) -> list[Instruction]:
    """Return the instructions on which the outputs depend."""
    needed: set[Hashable] = set(outputs)
    kept = []
    for instruction in reversed(instructions):
        if not needed.isdisjoint(instruction.outputs):
            needed.update(instruction.inputs)
            kept.append(instruction)
    return kept[::-1]
