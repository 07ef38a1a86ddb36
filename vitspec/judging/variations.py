"""The other ways to build a model that a run judges: the project's configurations, and flags that are changed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.arguments.roles import WIDTHS, Role
from vitspec.implementations.arguments.signature import Path, dotted, literal
from vitspec.implementations.arguments.switches import unset_block_lists, window_arguments
from vitspec.implementations.implementation import Implementation
from vitspec.implementations.loading import with_defaults
from vitspec.implementations.shipping.configurations import Configuration, Factory
from vitspec.judging.not_run import own_classes
from vitspec.measuring.builds import Builds, TooLarge
from vitspec.measuring.case import ModelCase
from vitspec.outcome import Crash, Unverified
from vitspec.running.runner import Run
from vitspec.tracing.lines import LineLog, logging_lines

MOST_SIZES = 3  # for each option, and for each of the first configurations
_AT_SEVERAL_SIZES = 6  # configurations. Any more are judged at one size
_MOST_PROBED, _MOST_TRIED = 32, 4  # flags that are built to see which lines they reach, and that are then judged
_WIDE = 256  # features
_WINDOW = 4  # any would do, since the sizes of windows are drawn

LineSet = frozenset[tuple[object, ...]]  # each line as its file and number, and each instruction with its offset too


@dataclass(frozen=True)
class Variation:
    """Another way to build the model, with the settings under which it is judged."""

    opening: str  # of its findings, as in "With pool='mean'"
    settings: Settings
    load: Callable[[], Implementation] | None = None  # without it, the model is loaded anew under those settings
    only_warns: bool = False
    is_brief: bool = False  # only the quick rules judge it
    crash: Crash | None = None  # in the constructor


@dataclass(frozen=True)
class Flag:
    """One argument with another value."""

    path: Path
    value: Any
    variation: Variation
    takes_away: bool = False  # the model then has only some of its tensors

    @property
    def words(self) -> tuple[str, str]:
        return dotted(self.path), literal(self.value)


def _for_a_variation(settings: Settings, examples: int) -> Settings:
    """The lock is of the model as it stands, so it is left out."""
    return replace(settings, examples=min(settings.examples, examples), locked=None, options=False, is_variation=True)


def of_configuration(
    configuration: Configuration, number: int, implementation: Implementation, settings: Settings
) -> Variation:
    """Let the arguments of the first factory be the defaults, so that sizes are drawn as for any model."""
    factory = configuration.factories[0]
    settings = replace(_for_a_variation(settings, MOST_SIZES if number < _AT_SEVERAL_SIZES else 1), weights=None)
    load = partial(with_defaults, implementation, factory.arguments, {}, settings.examples)
    return Variation(_as_built_by(factory, configuration), settings, load, only_warns=configuration.is_guess)


def _as_built_by(factory: Factory, configuration: Configuration) -> str:
    return f"As `{factory.name}` builds it, with {configuration.words}"


def at_own_widths(
    configuration: Configuration, variation: Variation, implementation: Implementation
) -> Iterator[Variation]:
    """Yield a configuration once for each set of widths that its factories have.

    A wide model keeps the size of its heads and gets two of them, which takes a fraction of the time.
    """
    plan, seen = implementation.plan, set()
    slots = plan.signature.slots()
    for factory in configuration.factories:
        widths = {}
        for path, role in plan.varied.items():
            value = factory.arguments.get(path, slots[path].default)
            if role in WIDTHS and isinstance(value, int | list | tuple):
                widths[path] = value
        by_role = {plan.roles[path]: value for path, value in widths.items()}
        width, heads = by_role.get(Role.WIDTH), by_role.get(Role.HEADS)
        if isinstance(width, int) and isinstance(heads, int) and width > _WIDE and width % heads == 0:
            for path, value in widths.items():
                if plan.roles[path] is not Role.HEAD_SIZE and isinstance(value, int):
                    widths[path] = 2 * value // heads
        if repr(widths) not in seen:
            seen.add(repr(widths))
            load = partial(with_defaults, implementation, factory.arguments, widths, 1)
            opening = _as_built_by(factory, configuration)
            yield replace(variation, opening=opening, settings=replace(variation.settings, examples=1), load=load)


def every_flag(builds: Builds, settings: Settings) -> Iterator[Flag]:
    """Yield each change of a flag or a choice that the user has not fixed, for `--vit-options`."""
    for path, value in _free_switches(builds):
        crash = None
        try:
            builds.changed({path: value})
        except Crash as error:
            crash = error
        except TooLarge:
            pass  # the run itself then says what is too large
        other = replace(_for_a_variation(settings, MOST_SIZES), arguments={**settings.arguments, dotted(path): value})
        yield Flag(path, value, Variation(f"With {dotted(path)}={literal(value)}", other, crash=crash))


def windows(builds: Builds, settings: Settings, shipped: Sequence[Configuration]) -> Iterator[Flag]:
    """Yield each window that is off by default and in all configurations, switched on."""
    implementation = builds.implementation
    plan = implementation.plan
    for path in window_arguments(plan):
        if path in plan.roles or path in plan.given or any(path in other.options for other in shipped):
            continue
        if plan.signature.slots()[path].default in (0, None, -1):
            other = _for_a_variation(settings, MOST_SIZES if settings.options else 2)
            load = partial(
                with_defaults, implementation, {path: _WINDOW, **unset_block_lists(plan)}, {}, other.examples
            )
            opening = f"With a {dotted(path)}" + ("" if settings.options else ", which nothing in the project sets")
            warns = not settings.options
            yield Flag(path, _WINDOW, Variation(opening, replace(other, weights=None), load, warns))


def flags_worth_trying(builds: Builds, settings: Settings, shipped: Sequence[Configuration]) -> Iterator[Flag]:
    """Yield the changes of a flag that lead to lines which no judged model has run, those with the most first.

    What a flag guards is found by building and calling the model with it, since its name may change on the way.
    """
    if not builds.model.is_small:  # whose every build takes seconds. `not_run` lists those lines all the same
        return
    set_by_the_project = {(path, repr(value)) for other in shipped for path, value in other.options.items()}
    switches = [
        (path, value) for path, value in _free_switches(builds) if (path, repr(value)) not in set_by_the_project
    ]
    if not switches:
        return
    reached, _ = _reach(builds, {})
    probes = {}
    for number, (path, value) in enumerate(switches[:_MOST_PROBED]):
        probes[number] = _reach(builds, {path: value})
    other, own_tensors = replace(_for_a_variation(settings, 1), weights=None), builds.model.contents.tensors.keys()
    for _ in range(_MOST_TRIED):
        number = max(probes, key=lambda number: len(probes[number][0] - reached))
        lines, model = probes[number]
        if not lines - reached:
            return
        reached |= lines
        path, value = switches[number]
        opening = f"With {dotted(path)}={literal(value)}, which nothing in the project sets"
        variation = Variation(opening, other, partial(builds.implementation.with_given, {path: value}), True, True)
        yield Flag(path, value, variation, takes_away=model is not None and model.contents.tensors.keys() < own_tensors)


def _free_switches(builds: Builds) -> list[tuple[Path, Any]]:
    return [(path, value) for path, value in builds.switches if path not in builds.implementation.plan.given]


def _reach(builds: Builds, changes: dict[Path, Any]) -> tuple[LineSet, ModelCase | None]:
    """Build the model, call it in eval and in train mode, and return the lines that ran in its own files.

    There are none if the model refuses the change, or needs a library that is not installed.
    """
    model = None
    log = LineLog(instructions=defaultdict(set))
    # The outer log is paused: a line that only this call reaches has not been judged.
    with logging_lines(None), logging_lines(log), suppress(VitspecError, Unverified):
        try:
            model = builds.case_of(builds.implementation.build(replace(builds.draw, changes=tuple(changes.items()))))
            images = builds.model.images(builds.model.batch)
            for train in (False, True):
                model.outputs(Run(images, train=train, grad=train))
        except Crash as crash:
            if crash.is_refusal or crash.lacks_a_library:
                model = None
    if model is None:
        return frozenset(), None
    assert log.instructions is not None
    lines: set[tuple[object, ...]] = set()
    for file in own_classes(model.contents.modules.values()):
        lines |= {(file, number) for number in log.lines[file]}
        lines |= {(file, *instruction) for instruction in log.instructions[file]}
    return frozenset(lines), model
