"""What each block shows of the thing that an option sets, as it is and when the option is changed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from vitspec.implementations.arguments.options import WIDTHS, Option, Sets
from vitspec.implementations.arguments.trials import REJECTED_KEYWORD
from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase
from vitspec.measuring.parameters import first_uses
from vitspec.numerics import distance
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.facts import site_of
from vitspec.recovery.measurements import MeasuredNorm, Readout
from vitspec.recovery.part import READOUT, Part
from vitspec.recovery.recovered import Recovery
from vitspec.reference.parts import AttentionSpec, BranchSpec, DenseSpec, MlpSpec
from vitspec.results import Location
from vitspec.tolerances import TOLERANCE

WIDE_MLP = 3870  # several of any multiple that a width is rounded to
_UNEVEN_HEAD = 12  # the width is then no power of two, so that its multiples do not pass for rounding
_RIVALS = {Sets.RATIO: Sets.HIDDEN, Sets.HIDDEN: Sets.RATIO, Sets.EPS: Sets.NORM}


@dataclass(frozen=True)
class Shown:
    """What one part shows of the thing that an option sets."""

    where: str  # in words
    value: Any
    location: Location | None
    is_main: bool = True  # otherwise a norm other than the two of a block
    is_gated: bool = False
    width: int = 0  # of the stream

    def words(self, sets: Sets) -> str:
        if isinstance(self.value, bool):
            return f"{self.where} has {'a' if self.value else 'no'} {sets.value}"
        if sets is Sets.RATIO:
            return f"{self.where} is {self.value} wide, {self.value / self.width:.4g} times the stream"
        value = f"{self.value:.4g}" if isinstance(self.value, float) else self.value or "absent"
        return f"the {sets.value} of {self.where} is {value}"


def shown(sets: Sets, model: ModelCase) -> list[Shown]:
    """List what each part that was read in full shows of `sets`, in the order of the forward pass."""
    found: list[Shown] = []
    for part in model.recovery.parts:
        if part.spec:
            found += _of_part(sets, part, model)
    if model.built.access.harness:
        return [seen for seen in found if seen.location]  # a scaffold has no lines
    return found


def ends_in_a_linear_head(parts: Recovery) -> bool:
    """Tell whether the last step to the main output is a linear layer, without which a head's options mean nothing."""
    last_steps = [readout.steps[-1] for readout in parts.measured(Readout) if readout.steps]
    return any(isinstance(step, DenseSpec) for step in last_steps)


def acts_alike(first: ModelCase, second: ModelCase) -> bool:
    """Tell whether two builds from one seed start from the same tensors, and compute the same on drawn ones."""
    ours, theirs = first.contents.tensors, second.contents.tensors
    if ours.keys() != theirs.keys() or not all(torch.equal(ours[name], theirs[name]) for name in ours):
        return False
    actual = {name: value.tensor for name, value in first.trace.outputs.items()}
    expected = {name: value.tensor for name, value in second.trace.outputs.items()}
    return actual.keys() == expected.keys() and distance(actual, expected) <= TOLERANCE


def moves(option: Option, before: ModelCase, after: ModelCase) -> bool:
    """Tell whether the blocks of two builds show something else of what the option sets."""

    def values(model: ModelCase) -> list[Any]:
        return [seen.value for seen in shown(option.sets, model) if seen.is_main]

    return values(before) != values(after)


def all_changed(builds: Builds) -> ModelCase | None:
    """Change all the options that can be at once. Return None if the model refuses that, or is then not recognised."""
    free = [option for option in builds.options if option.others and not option.is_fixed]
    # Two flags that changed together could stand in for each other, and a norm of the caller's brings its own eps.
    apart = [option for option in free if isinstance(option.value, bool)][1:]
    if any(option.sets is Sets.EPS for option in free):
        apart += [option for option in free if option.sets is Sets.NORM]
    try:
        together = builds.changed({option.path: option.others[0] for option in free if option not in apart})
        if len(together.recovery.opaque) > len(builds.model.recovery.opaque):
            return None
    except (Crash, Unverified):
        return None
    return together


@dataclass(frozen=True)
class OptionTrials:
    """One option at several values. The costlier questions about it are answered when they are asked."""

    option: Option
    builds: Builds
    trials: tuple[tuple[Any, ModelCase], ...]
    crash: Crash | None  # at the other value of a flag. Any other value is only a guess at what the argument takes

    @property
    def moves_the_blocks(self) -> bool:
        return any(moves(self.option, self.builds.model, trial) for _, trial in self.trials)

    @property
    def changes_anything(self) -> bool:
        return not all(acts_alike(self.builds.model, trial) for _, trial in self.trials)

    @property
    def takes_other_names(self) -> bool:
        """Whether one of the texts that the model's code compares it with has an effect."""
        if not isinstance(self.option.value, str):
            return False
        for path, value in self.builds.switches:
            with suppress(Crash, Unverified):
                if path == self.option.path and not acts_alike(self.builds.model, self.builds.changed({path: value})):
                    return True
        return False

    @property
    def acts_beside_another(self) -> bool:
        """Whether it moves the blocks once some other argument is changed."""
        option, builds = self.option, self.builds
        rivals = [(rival.path, None) for rival in builds.options if rival.sets is _RIVALS.get(option.sets)]
        switches = [(path, value) for path, value in builds.switches if path != option.path]
        for path, value in (*rivals, *switches):
            with suppress(Crash, Unverified):
                before = builds.changed({path: value, option.path: option.value})
                after = builds.changed({path: value, option.path: self.trials[-1][0]})
                if moves(option, before, after):
                    return True
        # A gated MLP that an argument gives as a class may have an activation of its own.
        is_gated = any(seen.is_gated for seen in shown(option.sets, builds.model))
        return option.sets is Sets.ACTIVATION and is_gated and builds.takes_its_mlp

    def without_given_switches(self) -> Iterator[list[tuple[Any, ModelCase]]]:
        """Yield the same trials with each flag or choice of the user's changed in turn: it may override some blocks."""
        for path, switched in self.builds.switches:
            if path != self.option.path and path in self.builds.implementation.plan.given:
                with suppress(Crash):
                    trials = []
                    for value, _ in self.trials:
                        trials.append((value, self.builds.changed({path: switched, self.option.path: value})))
                    yield trials

    @property
    def usual(self) -> tuple[Any, ModelCase] | None:
        """For an MLP's width, a trial at a value such as people give."""
        with suppress(Crash):
            if self.option.sets in WIDTHS:
                return self.option.others[0], self.builds.changed({self.option.path: self.option.others[0]})
        return None


def tried_alone(option: Option, builds: Builds) -> OptionTrials:
    """Build the model with one option at other values, and all the other options as they are."""
    if option.sets not in WIDTHS:
        trials, crash = _trials(option, builds, option.others)
        if trials:
            trials.insert(0, (option.value, builds.model))
        return OptionTrials(option, builds, tuple(trials), crash)
    with suppress(Crash):
        builds = builds.resized(head_size=_UNEVEN_HEAD)
    trials, _ = _trials(option, builds, (_wide(option, builds.model),))  # a narrow MLP may be rounded to anything
    if not any(_shows_an_mlp(option, trial) for _, trial in trials):  # as when a ratio divides, and leaves none
        trials, _ = _trials(option, builds, option.others)
    return OptionTrials(option, builds, tuple(trials), None)


def _trials(
    option: Option, builds: Builds, values: tuple[Any, ...]
) -> tuple[list[tuple[Any, ModelCase]], Crash | None]:
    """Return the model at each value at which it runs, and the crash of a flag that is no refusal."""
    trials, crash = [], None
    for value in values:
        try:
            trial = builds.changed({option.path: value})
            trial.as_built(trial.batch)
            trials.append((value, trial))
        except Crash as error:
            is_fixed = option.path[-1] in REJECTED_KEYWORD.findall(error.error)  # by a factory that passes its own
            crash = error if isinstance(value, bool) and not (error.is_refusal or is_fixed) else None
    return trials, crash


def _shows_an_mlp(option: Option, trial: ModelCase) -> bool:
    try:
        return bool(shown(option.sets, trial))
    except Unverified:
        return False


def _wide(option: Option, model: ModelCase) -> float:
    """Return a width, or a ratio, that gives a wide MLP and is no round number."""
    if option.sets is Sets.HIDDEN:
        return WIDE_MLP + 10
    mlps = shown(option.sets, model)
    stream_width = mlps[0].width if mlps else WIDE_MLP
    whole = (WIDE_MLP // stream_width) | 1  # made odd
    return whole if isinstance(option.others[0], int) else whole + 0.9


def _of_part(sets: Sets, part: Part, model: ModelCase) -> Iterator[Shown]:
    own = [branch.residual.norm for _, branch in part.branches]
    if sets in (Sets.EPS, Sets.NORM):
        norms = [measured for measured in part.reading.measurements if isinstance(measured, MeasuredNorm)]
        for norm in norms:
            is_main = any(norm.spec == spec if part.core else norm.spec is spec for spec in own)
            if is_main or sets is Sets.EPS or part.kind == READOUT:
                value = norm.spec.eps if sets is Sets.EPS else norm.spec.kind
                yield Shown(f"a norm of `{part.name}`", value, norm.location, is_main)
    for name, branch in part.branches:
        if not part.core:  # whose LayerScale, like all else, lies inside it
            yield from _of_branch(sets, part, name, branch, model)


def _of_branch(sets: Sets, part: Part, name: str, spec: BranchSpec, model: ModelCase) -> Iterator[Shown]:
    assert part.start is not None
    width, residual, sites = part.start.stream.width, f"{name}_residual", model.recovery.sites

    def of(value: Any, site: str, is_gated: bool = False) -> Shown:
        return Shown(f"`{name}`", value, site_of(site, sites), is_gated=is_gated, width=width)

    match sets, spec.body:
        case Sets.HIDDEN | Sets.RATIO, MlpSpec() as mlp:
            yield of(mlp.hidden, f"{name}.fc1", mlp.gated)
        case Sets.ACTIVATION, MlpSpec() as mlp if mlp.activation.name != "identity":
            kind = "gelu" if "gelu" in mlp.activation.name else mlp.activation.name
            yield of(kind, f"{name}.activation", mlp.gated)
        case Sets.MLP_BIAS, MlpSpec() as mlp:
            yield of(mlp.first_bias, f"{name}.fc1")
            yield of(mlp.second_bias, f"{name}.fc2")
        case Sets.QKV_BIAS | Sets.QUERY_BIAS | Sets.VALUE_BIAS | Sets.ANY_BIAS, AttentionSpec() as attention:
            if sets is not Sets.VALUE_BIAS:
                yield of(attention.query_bias, f"{name}.query")
            if sets is not Sets.QUERY_BIAS:
                yield of(attention.value_bias, f"{name}.value")
        case Sets.PROJECTION_BIAS, AttentionSpec() as attention if attention.projection:
            yield of(attention.projection_bias, f"{name}.proj")
        case Sets.QK_NORM, AttentionSpec() as attention:
            yield of(attention.query_norm is not None, name)
            yield of(attention.key_norm is not None, name)
        case Sets.HAS_LAYER_SCALE, _:
            yield of(spec.residual.layer_scale, residual)
        case Sets.LAYER_SCALE, _:
            yield _start_of_layer_scale(part, name, model)


def _start_of_layer_scale(part: Part, branch: str, model: ModelCase) -> Shown:
    """Read the value that the constructor gives to a branch's LayerScale, which is None if it has none."""
    site = site_of(f"{branch}_residual", model.recovery.sites)
    source = model.recovery.weights.get(f"{branch}_residual.scale.weight")
    if not source:
        return Shown(f"`{branch}`", None, site)
    constructed = {name: model.contents.tensors[name].detach().cpu() for name in source.names}
    start = float(source.read(constructed).double().mean())
    uses = [node.location for name, node in first_uses(list(part.nodes)).items() if name in constructed]
    return Shown(f"`{branch}`", start, uses[0] if uses else site)
