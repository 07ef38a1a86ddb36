"""From a blueprint to a calibration: describe its config, place the given arguments, and learn the unknown ones."""

import re
from contextlib import suppress

from vitspec.config.settings import Settings
from vitspec.errors import Misnamed, VitspecError, one_line
from vitspec.implementations.arguments.blueprint import Blueprint, Path, Values, dotted
from vitspec.implementations.arguments.calibration import Calibration
from vitspec.implementations.arguments.discovery import completions
from vitspec.implementations.arguments.examples import with_examples
from vitspec.implementations.arguments.family_names import named_family, signal
from vitspec.implementations.arguments.given import place, unknown
from vitspec.implementations.arguments.learning import with_unknown_learned, without_effect
from vitspec.implementations.arguments.readings import required_numbers, unguessable
from vitspec.implementations.arguments.trials import rejected_keyword
from vitspec.implementations.finding.importing import import_failure
from vitspec.implementations.reaching.advice import LacksInput, NoCall
from vitspec.implementations.reaching.search import reach
from vitspec.implementations.running.construction import Refusal
from vitspec.locations import raised_at, where


class _Unbuilt(VitspecError):
    """Another description of the constructor's config may still work."""


def calibrated(blueprint: Blueprint, settings: Settings, impl: str) -> Calibration:
    """Raises VitspecError, with the cause and the next step, if the model cannot be built and run."""
    errors = []
    for completed in completions(blueprint, settings):
        try:
            return _of_one_completion(completed, settings, impl)
        except _Unbuilt as error:
            errors.append(error)
    raise VitspecError(str(errors[0]))


def _of_one_completion(blueprint: Blueprint, settings: Settings, impl: str) -> Calibration:
    try:
        given = place(blueprint, settings.arguments)
    except VitspecError as error:
        raise _Unbuilt(str(error)) from None
    if unguessable(blueprint, given):
        blueprint = with_examples(blueprint)
    lacking = unguessable(blueprint, given, named_family(blueprint, given))
    try:
        if lacking and unguessable(blueprint, given, signal(blueprint, given)):
            return _by_learning(blueprint, given, lacking, settings, impl)
        try:
            return reach(blueprint, given, settings, impl)
        except Refusal as refusal:
            raise _Unbuilt(str(_cannot_build(blueprint, given, refusal, settings))) from None
    except (_Unbuilt, NoCall):
        # A name may have misled, so go by none.
        if (required := required_numbers(blueprint, given)) and required != lacking:
            with suppress(_Unbuilt, NoCall):
                return _by_learning(blueprint, given, required, settings, impl)
        raise


def _by_learning(
    blueprint: Blueprint, given: Values, lacking: list[Path], settings: Settings, impl: str
) -> Calibration:
    try:
        if learned := with_unknown_learned(blueprint, given, lacking, settings):
            calibration = reach(learned, given, settings, impl)
            if not (lacking := without_effect(calibration.trial, lacking, settings)):
                return calibration
    except (LacksInput, Misnamed):
        raise
    except NoCall as error:
        raise _Unbuilt(f"{_cannot_guess(blueprint, lacking)}\nNumbers were tried there. {error}") from None
    except (Refusal, VitspecError):
        pass  # it comes of the numbers that were made up
    raise _cannot_guess(blueprint, lacking)


def _cannot_guess(blueprint: Blueprint, lacking: list[Path]) -> VitspecError:
    name = blueprint.opening.partition("(")[0]
    options = " ".join(f"--vit-arg {dotted(path)}=VALUE" for path in lacking)
    return _Unbuilt(
        f"{name} requires {', '.join(map(dotted, lacking))}, which cannot be guessed. Add {options}, or "
        f"{_factory(blueprint, lacking)}"
    )


def _cannot_build(blueprint: Blueprint, given: Values, refusal: Refusal, settings: Settings) -> VitspecError:
    if (keyword := rejected_keyword(refusal) or "") in settings.arguments and "unexpected" in str(refusal.error):
        return unknown(keyword, blueprint)
    if isinstance(refusal.error, ModuleNotFoundError):
        return import_failure(refusal.call, refusal.error)
    opening = (
        f"The constructor accepted no size. {refusal.call} raised {one_line(refusal.error)}{where(refusal.error)}."
    )
    line = raised_at(refusal.error)
    words = re.findall(r"\w+", line.source) if line and isinstance(refusal.error, TypeError | AttributeError) else []
    if no_numbers := [path for path in required_numbers(blueprint, given) if path[-1] in words]:
        return VitspecError(f"{opening} If it is handed its parts, {_factory(blueprint, no_numbers)}")
    return VitspecError(
        f"{opening} Correct that, set the arguments it needs with --vit-arg KEY=VALUE, or name a factory that builds "
        "the model."
    )


def _factory(blueprint: Blueprint, lacking: list[Path]) -> str:
    arguments = ", ".join(dict.fromkeys(f"{path[0]}=..." for path in lacking))
    return (
        "write a factory and name it as --impl FILE.py:build:\n"
        "    def build(**sizes):\n"
        f"        model = {blueprint.opening.partition('(')[0]}({arguments}, **sizes)\n"
        "        return model"
    )
