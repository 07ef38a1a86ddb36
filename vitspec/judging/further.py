"""Judge each variation of a model, and sum it up for the report."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from vitspec.config.settings import Settings
from vitspec.implementations.shipping.configurations import Configuration, configurations
from vitspec.judging import variations
from vitspec.judging.merging import in_short
from vitspec.judging.variations import Flag, Variation
from vitspec.measuring.builds import Builds
from vitspec.results import ConfigurationCase, OptionCase, Result

Judge = Callable[[Variation], Result]

_CRASHES, _NO_POSITIONS = "shape.output", "permutation.sensitive"


@dataclass
class FurtherRuns:
    """The variations of one model that have been judged."""

    results: list[tuple[Variation, Result]] = field(default_factory=list)  # those that bear on its checks
    configurations: list[ConfigurationCase] = field(default_factory=list)
    options: list[OptionCase] = field(default_factory=list)  # under --vit-options
    tried: list[OptionCase] = field(default_factory=list)  # unasked, since they guard lines that never ran


def further_runs(builds: Builds, settings: Settings, judge: Judge, is_sound: bool) -> FurtherRuns:
    """Judge the project's configurations, and then flags. Unasked, those are tried only in a model that `is_sound`."""
    runs = FurtherRuns()
    shipped = configurations(builds.implementation.plan)
    for number, configuration in enumerate(shipped):
        variation, result = _of_configuration(configuration, number, builds, settings, judge)
        runs.results.append((variation, result))
        first, *others = dict.fromkeys(factory.name for factory in configuration.factories)
        location = configuration.factories[0].location
        case = ConfigurationCase(first, tuple(others), configuration.words, location, *in_short(variation, result))
        runs.configurations.append(case)

    flags: Iterable[Flag] = ()
    if settings.options:
        flags = variations.every_flag(builds, settings)
    elif is_sound:
        flags = variations.flags_worth_trying(builds, settings, shipped)
    cases = runs.options if settings.options else runs.tried
    for flag in flags:
        cases.append(_of_flag(flag, judge, runs))
    if settings.options or is_sound:
        cases += _of_windows(builds, settings, shipped, judge, runs)
    return runs


def _of_configuration(
    configuration: Configuration, number: int, builds: Builds, settings: Settings, judge: Judge
) -> tuple[Variation, Result]:
    """Judge a configuration at drawn sizes. If those may be to blame for a failure, its own widths decide.

    They may be for a crash, and beside a number that is made for the factory's widths, such as a scale.
    """
    variation = variations.of_configuration(configuration, number, builds.implementation, settings)
    result = judge(variation)
    is_in_doubt = result.error or result.cause == _CRASHES or (result.cause and configuration.numbers)
    if not is_in_doubt:
        return variation, result
    own = []
    for other in variations.at_own_widths(configuration, variation, builds.implementation):
        own_result = judge(other)
        if own_result.cause:
            return other, own_result
        if own_result.error is None:
            own.append((other, own_result))
    return own[0] if own else (variation, result)


def _of_flag(flag: Flag, judge: Judge, runs: FurtherRuns) -> OptionCase:
    variation = flag.variation
    if variation.crash and variation.crash.is_refusal:
        return OptionCase(*flag.words, "refused", str(variation.crash))
    result = judge(variation)
    asks_for_it = variation.only_warns and flag.takes_away and result.cause == _NO_POSITIONS
    if not asks_for_it:
        runs.results.append((variation, result))
    return OptionCase(*flag.words, *in_short(variation, result))


def _of_windows(
    builds: Builds, settings: Settings, shipped: Sequence[Configuration], judge: Judge, runs: FurtherRuns
) -> list[OptionCase]:
    """Judge each window that is off. Its form and its value are guesses, so a model that does not run is not blamed."""
    cases = []
    for flag in variations.windows(builds, settings, shipped):
        result = judge(flag.variation)
        verdict, why = in_short(flag.variation, result)
        if result.error is not None or result.cause == _CRASHES:
            cases.append(OptionCase(*flag.words, "refused", why))
        else:
            runs.results.append((flag.variation, result))
            cases.append(OptionCase(*flag.words, verdict, why))
    return cases
