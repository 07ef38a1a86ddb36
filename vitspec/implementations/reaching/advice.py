"""Tell the user how a model was reached, or why it was never built or never ran, and what would work."""

import inspect
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, product
from typing import Any

from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.translation import traits_of
from vitspec.implementations.access import Access, Channels, parameters_of
from vitspec.implementations.arguments.given import unknown_argument
from vitspec.implementations.arguments.introspection import constants_in
from vitspec.implementations.arguments.readings import required_numbers
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.signature import ConstructorSignature, Path, Values, dotted
from vitspec.implementations.arguments.trials import Trial, rejected_keyword
from vitspec.implementations.finding.importing import import_failure
from vitspec.implementations.finding.processors import Processed
from vitspec.implementations.harness import TokenOrder
from vitspec.implementations.layouts import InputShape
from vitspec.implementations.reaching.probes import Keyed, has_no_forward
from vitspec.implementations.running.construction import ConstructorRefusal
from vitspec.locations import defined_at, place_in_words, raised_at, where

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
    """The signature of the forward method alone shows that the call will not do."""


def how_it_was_reached(trial: Trial, named: Access) -> Iterator[str]:
    """Yield notes on all that was found out, and that the user has not `named`."""
    plan, access, whole = trial.plan, trial.plan.signature.access, type(trial.made.whole).__name__
    if access.names != named.names:
        yield f"{whole} needs more than images, so its part {'.'.join(access.names)} was checked, and not the rest."
    if isinstance(access.function, Processed):
        yield f"The images were cut into patches by {access.function}, with no resizing or normalising."
    if isinstance(access.function, Keyed):
        yield f"It was called as model({access.function})."
    if access.channels is not Channels.FIRST:
        yield f"It was given {access.channels.value}. Shapes in this report have the channels first."
    if access.harness:
        order = access.harness.order
        tokens = f"tokens [{order.value.replace(' ', ', ')}]"
        if order is TokenOrder.SEQUENCE:
            tokens += ", since it attends along its first axis"
        yield f"It was checked as one layer, on {tokens}, inside a small ViT of vitspec's own."
    slots, learned = plan.signature.slots(), []
    for path, role in plan.roles.items():
        if slots[path].means:
            words = _ROLE_WORDS.get(role, role.name.lower().replace("_", " "))
            learned.append(f"{dotted(path)} ({words})")
    if learned:
        yield f"Learned by changing them: {', '.join(learned)}."


def cannot_guess(signature: ConstructorSignature, lacking: list[Path]) -> str:
    """Say which required arguments the user has to give."""
    options = " ".join(f"--vit-arg {dotted(path)}=VALUE" for path in lacking)
    return (
        f"{signature.name} requires {', '.join(map(dotted, lacking))}, which cannot be guessed. Add {options}, or "
        f"{_factory(signature, lacking)}"
    )


def cannot_build(
    signature: ConstructorSignature, given: Values, refusal: ConstructorRefusal, settings: Settings
) -> str:
    """Explain the first refusal of a constructor that accepted no size."""
    error, keyword = refusal.error, rejected_keyword(refusal)
    if keyword and keyword in settings.arguments and "unexpected" in str(error):
        return str(unknown_argument(keyword, signature))
    if isinstance(error, ModuleNotFoundError):
        return str(import_failure(refusal.call, error))

    opening = f"The constructor accepted no size. {refusal.call} raised {one_line(error)}{where(error)}."
    line = raised_at(error)
    if line and isinstance(error, TypeError | AttributeError):
        words = re.findall(r"\w+", line.source)
        no_numbers = [path for path in required_numbers(signature, given) if path[-1] in words]
        if no_numbers:
            return f"{opening} If it is handed its parts, {_factory(signature, no_numbers)}"
    return (
        f"{opening} Correct that, set the arguments it needs with --vit-arg KEY=VALUE, or name a factory that builds "
        "the model."
    )


def _factory(signature: ConstructorSignature, lacking: list[Path]) -> str:
    arguments = ", ".join(dict.fromkeys(f"{path[0]}=..." for path in lacking))
    return (
        "write a factory and name it as --impl FILE.py:build:\n"
        "    def build(**sizes):\n"
        f"        model = {signature.name}({arguments}, **sizes)\n"
        "        return model"
    )


def never_ran(trial: Trial, impl: str, runs: Runs) -> NoCall:
    """Make the error for a model that was built and never ran: the call that was made, the line, and one that works.

    `runs` tries a call, so that none is said to work that does not.
    """
    plan, access = trial.plan, trial.plan.signature.access
    model, method = access.find(trial.made.whole)
    built, sample = plan.identity(trial.size)
    if not method and not access.function and has_no_forward(model):
        return LacksInput(f"{built} has no forward method.{_methods(model, impl)}")
    called = f"vitspec called {_spelled(access)} with model = {built} and images of shape {[2, *sample]}."

    lacking = access.lacking(model, method)
    if lacking:
        name = f"{type(model).__name__}.{method or 'forward'}"
        place = place_in_words(defined_at(getattr(model, method or "forward")))
        values = _plain_values(model, method, access, lacking, runs)
        if values:
            advice = f"{_IT_RUNS}:\n    {_command(impl, plan.given, values)}"
        else:
            advice = _function(access, lacking, impl, runs)
        return LacksInput(f"{name}{place} needs {', '.join(lacking)} besides the images. {called} {advice}")

    assert isinstance(trial.outcome, Exception)
    message = (
        f"The model ran on none of the inputs that were tried, so nothing was judged. {called} That raised "
        f"{one_line(trial.outcome)}{where(trial.outcome)}. If the line is wrong, correct it. If the images are, "
        f"{_SHAPE_HINT}"
    )
    if access.function is None and not traits_of(model):
        message += f" {_function(access, [], impl, runs)}"
    return NoCall(message)


def no_input(call: str, shape: InputShape, crash: Exception) -> VitspecError:
    """Make the error for a model that takes no input at its default sizes."""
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
    """Write the command, or the line of Python, that checks the model with these arguments of its call."""
    if impl == OBJECT:
        return f"vitspec.assert_conforms(model, call_arguments={arguments!r})"
    words = ["vitspec", "check", impl]
    words += [f"--vit-arg={dotted(path)}={value}" for path, value in given.items() if not callable(value)]
    words += [f"--vit-call-arg={name}={value}" for name, value in arguments.items()]
    return shlex.join(words)


def _plain_values(model: nn.Module, method: str, access: Access, lacking: list[str], runs: Runs) -> dict[str, Any]:
    """Find plain values under which the call runs: among the texts in the method's code, None, flags and numbers."""
    code = inspect.unwrap(getattr(model, method or "forward")).__code__
    texts = [constant for constant in constants_in(code) if isinstance(constant, str) and constant.isidentifier()]
    annotations = {parameter.name: parameter.annotation for parameter in parameters_of(model, method)}
    options = [_values(annotations[name], texts[:4]) for name in lacking]
    for values in islice(product(*options), _MOST_TRIES):
        arguments = {**access.arguments, **dict(zip(lacking, values, strict=True))}
        if runs(Access(access.names, arguments)):
            return arguments
    return {}


def _values(annotation: Any, texts: list[str]) -> list[Any]:
    by_type: dict[str, list[Any]] = {"bool": [False], "int": [0], "str": texts}
    return by_type.get(getattr(annotation, "__name__", annotation), [None, *texts, False, 0])


def _function(access: Access, lacking: list[str], impl: str, runs: Runs) -> str:
    """Write a function for `--vit-call`: the first of some usual ones that runs, or else one to fill in."""
    keywords = ", **given" if access.arguments else ""
    use = "pass it as call=call" if impl == OBJECT else "save it as call.py and add --vit-call call.py:call"

    def offer(opening: str, call: str) -> str:
        return f"{opening}; {use}\n    def call(model, images{keywords}):\n        return model({call}{keywords})"

    calls = list(_BATCHES)
    if lacking:
        fillings = islice(product(_TENSORS, repeat=len(lacking)), _MOST_TRIES)
        calls = [_beside_images(lacking, filling) for filling in fillings]
    for call in calls:
        function = eval(f"lambda model, images{keywords}: model({call}{keywords})")  # so that this very text is tried
        if runs(replace(access, function=function)):
            return offer(_IT_RUNS, call)

    opening = "For any other call, write a function like this"
    if lacking:
        options = " ".join(f"--vit-call-arg {name}=VALUE" for name in lacking)
        opening = f"Add {options} for plain values. {opening}"
    return offer(opening, _beside_images(lacking, ("...",) * len(lacking)))


def _beside_images(names: list[str], values: tuple[str, ...]) -> str:
    return "images" + "".join(f", {name}={value}" for name, value in zip(names, values, strict=True))


def _methods(model: nn.Module, impl: str) -> str:
    """Suggest a method that takes one input. None is called, since one that was not asked for might train or save."""
    for name, member in vars(type(model)).items():
        if inspect.isfunction(member) and not name.startswith("_") and len(parameters_of(model, name)) == 1:
            return f" Name the submodule or the method that takes the images, as in {impl}.{name}."
    return " Name the submodule or the method that takes the images."
