"""Tell how a model was reached. Of one that never ran: the call that was made, the line, and a call that works."""

import inspect
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, product
from typing import Any

from torch import nn

from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.translation import traits_of
from vitspec.implementations.access import Access, Channels, parameters_of
from vitspec.implementations.arguments.blueprint import Values, dotted
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.signatures import constants_in
from vitspec.implementations.arguments.trials import Trial
from vitspec.implementations.finding.processors import Processed
from vitspec.implementations.harness import Order
from vitspec.implementations.layouts import InputShape
from vitspec.implementations.reaching.batches import Keyed
from vitspec.implementations.reaching.towers import has_no_forward
from vitspec.locations import defined_at, place_in_words, where

Runs = Callable[[Access], bool]

OBJECT = "model"  # in place of a name for `--impl`, if the model was handed to a Python function

_MOST_TRIES = 12
# As they would be written: labels or steps, a number for each image, words, and nothing.
_TENSORS = (
    "images.new_zeros(len(images)).long()",
    "images.new_zeros(len(images))",
    "images.new_zeros(len(images), 2).long()",
    "None",
)
_BATCHES = ("(images, None)", "[images]", "list(images)")
_IT_RUNS = "This runs, if it is the call that you mean"
_ROLE_WORDS = {Role.HIDDEN: "MLP width", Role.CLASSES: "output size", Role.SIDE_WIDTH: "width of a projection"}
_SHAPE_HINT = "give the shape of one sample with --vit-input C,H,W. A clip is C,T,H,W or T,C,H,W, and a signal is C,L."


class NoCall(VitspecError):
    """The model was built, and no call of it ran."""


class LacksInput(NoCall):
    """Its signature alone shows that the call will not do."""


def how_it_was_reached(trial: Trial, named: Access) -> Iterator[str]:
    """Notes on all that was found out, and that the user has not `named`."""
    plan, access, whole = trial.plan, trial.plan.blueprint.access, type(trial.made.whole).__name__
    if access.names != named.names:
        yield f"{whole} needs more than images, so its part {'.'.join(access.names)} was checked, and not the rest."
    if isinstance(access.function, Processed):
        yield f"The images were cut into patches by {access.function}, with no resizing or normalising."
    if isinstance(access.function, Keyed):
        yield f"It was called as model({access.function})."
    if access.channels is not Channels.FIRST:
        yield f"It was given {access.channels.value}. Shapes in this report have the channels first."
    if harness := access.harness:
        order = f"[{harness.order.value.replace(' ', ', ')}]"
        first = ", since it attends along its first axis" * (harness.order is Order.SEQUENCE)
        yield f"It was checked as one layer, on tokens {order}{first}, inside a small ViT of vitspec's own."
    slots = plan.blueprint.slots()
    words = {path: _ROLE_WORDS.get(role, role.name.lower().replace("_", " ")) for path, role in plan.roles.items()}
    if learned := [f"{dotted(path)} ({role})" for path, role in words.items() if slots[path].means]:
        yield f"Learned by changing them: {', '.join(learned)}."


def never_ran(trial: Trial, impl: str, runs: Runs) -> NoCall:
    """`runs` tries a call, so that none is said to work that does not."""
    plan, access = trial.plan, trial.plan.blueprint.access
    model, method = access.find(trial.made.whole)
    built, name = plan.blueprint.spell(plan.values(trial.size)), f"{type(model).__name__}.{method or 'forward'}"
    if not method and not access.function and has_no_forward(model):
        return LacksInput(f"{built} has no forward method.{_methods(model, impl)}")
    sample = plan.input_shape(trial.size)
    made = f"vitspec called {_spelled(access)} with model = {built} and images of shape {[2, *sample]}."
    if lacking := access.lacking(model, method):
        place = place_in_words(defined_at(getattr(model, method or "forward")))
        values = _plain_values(model, method, access, lacking, runs)
        advice = (
            f"{_IT_RUNS}:\n    {_command(impl, plan.given, values)}"
            if values
            else _function(access, lacking, impl, runs)
        )
        return LacksInput(f"{name}{place} needs {', '.join(lacking)} besides the images. {made} {advice}")
    assert isinstance(trial.outcome, Exception)
    is_plain = access.function is None and not traits_of(model)
    return NoCall(
        f"The model ran on none of the inputs that were tried, so nothing was judged. {made} That raised "
        f"{one_line(trial.outcome)}{where(trial.outcome)}. If the line is wrong, correct it. If the images are, "
        f"{_SHAPE_HINT} {_function(access, [], impl, runs) if is_plain else ''}".rstrip()
    )


def no_input(call: str, shape: InputShape, crash: Exception) -> VitspecError:
    return VitspecError(
        f"{call} took none of the image shapes that were tried. On {'x'.join(map(str, shape))} images it raised "
        f"{one_line(crash)}{where(crash)}. If it is a ViT, {_SHAPE_HINT}"
    )


def _spelled(access: Access) -> str:
    arguments = "".join(f", {key}={value!r}" for key, value in access.arguments.items())
    if access.function:
        return f"{getattr(access.function, '__name__', access.function)}(model, images{arguments})"
    return f"model(images{arguments})"


def _command(impl: str, given: Values, arguments: dict[str, Any]) -> str:
    if impl == OBJECT:
        return f"vitspec.assert_conforms(model, call_arguments={arguments!r})"
    fixed = (f"--vit-arg={dotted(path)}={one}" for path, one in given.items() if not callable(one))
    return shlex.join(["vitspec", "check", impl, *fixed, *(f"--vit-call-arg={k}={v}" for k, v in arguments.items())])


def _plain_values(model: nn.Module, method: str, access: Access, lacking: list[str], runs: Runs) -> dict[str, Any]:
    """Plain values for what is lacking: the texts in the method's own code, None, flags and numbers."""
    function = inspect.unwrap(getattr(model, method or "forward"))
    texts = [one for one in constants_in(function.__code__) if isinstance(one, str) and one.isidentifier()]
    hints = {one.name: one.annotation for one in parameters_of(model, method)}
    options = [list(_values(hints[name], texts)) for name in lacking]
    for values in islice(product(*options), _MOST_TRIES):
        arguments = {**access.arguments, **dict(zip(lacking, values, strict=True))}
        if runs(Access(access.names, arguments)):
            return arguments
    return {}


def _values(annotation: Any, texts: list[str]) -> Iterator[Any]:
    by_type: dict[str, list[Any]] = {"bool": [False], "int": [0], "str": texts[:4]}
    yield from by_type.get(getattr(annotation, "__name__", annotation), [None, *texts[:4], False, 0])


def _function(access: Access, lacking: list[str], impl: str, runs: Runs) -> str:
    """A function for `--vit-call`: the first of some usual ones that runs, or else one to fill in."""
    keywords = ", **given" * bool(access.arguments)
    if lacking:
        fillings = islice(product(_TENSORS, repeat=len(lacking)), _MOST_TRIES)
        calls = ["images" + "".join(f", {a}={b}" for a, b in zip(lacking, one, strict=True)) for one in fillings]
    else:
        calls = list(_BATCHES)
    use = "pass it as call=call" if impl == OBJECT else "save it as call.py and add --vit-call call.py:call"
    for call in calls:
        function = eval(f"lambda model, images{keywords}: model({call}{keywords})")  # so that this very text is tried
        if runs(replace(access, function=function)):
            opening = f"{_IT_RUNS}; {use}"
            break
    else:
        call = "images" + "".join(f", {name}=..." for name in lacking)
        plain = f"Add {' '.join(f'--vit-call-arg {name}=VALUE' for name in lacking)} for plain values. " * bool(lacking)
        opening = f"{plain}For any other call, write a function like this; {use}"
    return f"{opening}\n    def call(model, images{keywords}):\n        return model({call}{keywords})"


def _methods(model: nn.Module, impl: str) -> str:
    """They are only listed. Calling one that was not asked for might train or save."""
    own = (name for name, one in vars(type(model)).items() if inspect.isfunction(one) and not name.startswith("_"))
    names = [name for name in own if len(parameters_of(model, name)) == 1]
    example = f", as in {impl}.{names[0]}" if names else ""
    return f" Name the submodule or the method that takes the images{example}."
