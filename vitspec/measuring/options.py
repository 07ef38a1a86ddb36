"""What each block shows of the thing that an option sets, as it is and when the option is changed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from vitspec.implementations.arguments.options import WIDTHS, Option, Sets
from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase
from vitspec.measuring.parameters import first_uses
from vitspec.numerics import same
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.facts import site_of
from vitspec.recovery.measurements import Norm, Readout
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
    """In the order of the forward pass, from each part that was read in full."""
    found = [one for part in model.recovery.parts if part.spec for one in _of_part(sets, part, model)]
    return [one for one in found if one.location] if model.built.access.harness else found  # a scaffold has no lines


def ends_in_a_linear_head(parts: Recovery) -> bool:
    """Tell whether the last step to the main output is a linear layer, without which a head's options mean nothing."""
    last_steps = [readout.steps[-1] for readout in parts.measured(Readout) if readout.steps]
    return any(isinstance(step, DenseSpec) for step in last_steps)


def acts_alike(first: ModelCase, second: ModelCase) -> bool:
    """Whether two builds from one seed start from the same tensors, and compute the same on drawn ones."""
    ours, theirs = first.contents.tensors, second.contents.tensors
    if ours.keys() != theirs.keys() or not all(torch.equal(ours[name], theirs[name]) for name in ours):
        return False
    outputs = first.trace.outputs, second.trace.outputs
    return outputs[0].keys() == outputs[1].keys() and all(
        same(one.tensor.double(), outputs[1][name].tensor.double(), TOLERANCE) for name, one in outputs[0].items()
    )


def moves(option: Option, before: ModelCase, after: ModelCase) -> bool:
    """Whether the blocks show something else."""
    first, second = ([one.value for one in shown(option.sets, each) if one.is_main] for each in (before, after))
    return first != second


def all_changed(builds: Builds) -> ModelCase | None:
    """With all the options changed that can be at once. None if it does not take that, or is then not recognised."""
    free = [one for one in builds.options if one.others and not one.is_fixed]
    # Two flags that changed together could stand in for each other, and a norm of the caller's brings its own eps.
    apart = [one for one in free if isinstance(one.value, bool)][1:]
    apart += [one for one in free if one.sets is Sets.NORM and any(other.sets is Sets.EPS for other in free)]
    try:
        together = builds.changed({one.path: one.others[0] for one in free if one not in apart})
        return together if len(together.recovery.opaque) <= len(builds.model.recovery.opaque) else None
    except (Crash, Unverified):
        return None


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
        for path, value in self.builds.switches if isinstance(self.option.value, str) else ():
            with suppress(Crash, Unverified):
                if path == self.option.path and not acts_alike(self.builds.model, self.builds.changed({path: value})):
                    return True
        return False

    @property
    def acts_beside_another(self) -> bool:
        """Whether it moves the blocks once some other argument is changed."""
        option, builds = self.option, self.builds
        rivals = [(one.path, None) for one in builds.options if one.sets is _RIVALS.get(option.sets)]
        for path, value in (*rivals, *(switch for switch in builds.switches if switch[0] != option.path)):
            with suppress(Crash, Unverified):
                pair = (builds.changed({path: value, option.path: one}) for one in (option.value, self.trials[-1][0]))
                if moves(option, *pair):
                    return True
        is_gated = any(one.is_gated for one in shown(option.sets, builds.model))
        return option.sets is Sets.ACTIVATION and is_gated and builds.takes_its_mlp

    def without_given_switches(self) -> Iterator[list[tuple[Any, ModelCase]]]:
        """The same trials, with each flag or choice of the user's changed in turn: it may override some blocks."""
        for path, value in self.builds.switches:
            if path != self.option.path and path in self.builds.implementation.plan.given:
                with suppress(Crash):
                    yield [(one, self.builds.changed({path: value, self.option.path: one})) for one, _ in self.trials]

    @property
    def usual(self) -> tuple[Any, ModelCase] | None:
        """For an MLP's width, a value such as people give."""
        with suppress(Crash):
            if self.option.sets in WIDTHS:
                return self.option.others[0], self.builds.changed({self.option.path: self.option.others[0]})
        return None


def tried_alone(option: Option, builds: Builds) -> OptionTrials:
    if option.sets not in WIDTHS:
        trials, crash = _trials(option, builds, option.others)
        return OptionTrials(option, builds, ((option.value, builds.model), *trials) if trials else (), crash)
    with suppress(Crash):
        builds = builds.resized(head_size=_UNEVEN_HEAD)
    trials, _ = _trials(option, builds, (_wide(option, builds.model),))  # a narrow MLP may be rounded to anything
    if not any(_shows_an_mlp(option, trial) for _, trial in trials):  # as when a ratio divides, and leaves none
        trials, _ = _trials(option, builds, option.others)
    return OptionTrials(option, builds, tuple(trials), None)


def _trials(
    option: Option, builds: Builds, values: tuple[Any, ...]
) -> tuple[list[tuple[Any, ModelCase]], Crash | None]:
    """The model at each value at which it runs, and the crash of a flag that is no refusal."""
    trials, crash = [], None
    for value in values:
        try:
            trial = builds.changed({option.path: value})
            trial.as_built(trial.batch)
            trials.append((value, trial))
        except Crash as error:
            crash = error if isinstance(value, bool) and not error.is_refusal else None
    return trials, crash


def _shows_an_mlp(option: Option, trial: ModelCase) -> bool:
    try:
        return bool(shown(option.sets, trial))
    except Unverified:
        return False


def _wide(option: Option, model: ModelCase) -> float:
    """A width, or a ratio, that is no round number."""
    if option.sets is Sets.HIDDEN:
        return WIDE_MLP + 10
    whole = WIDE_MLP // next((one.width for one in shown(option.sets, model)), WIDE_MLP) | 1
    return whole if isinstance(option.others[0], int) else whole + 0.9


def _of_part(sets: Sets, part: Part, model: ModelCase) -> Iterator[Shown]:
    own = [branch.residual.norm for _, branch in part.branches]
    if sets in (Sets.EPS, Sets.NORM):
        for norm in (one for one in part.reading.measurements if isinstance(one, Norm)):
            is_main = any(norm.spec is one for one in own)
            if is_main or sets is Sets.EPS or part.kind == READOUT:
                value = norm.spec.eps if sets is Sets.EPS else norm.spec.kind
                yield Shown(f"a norm of `{part.name}`", value, norm.location, is_main)
    for name, branch in part.branches:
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
            yield from (of(mlp.first_bias, f"{name}.fc1"), of(mlp.second_bias, f"{name}.fc2"))
        case Sets.QKV_BIAS | Sets.QUERY_BIAS | Sets.VALUE_BIAS | Sets.ANY_BIAS, AttentionSpec() as attention:
            yield from [of(attention.query_bias, f"{name}.query")] * (sets is not Sets.VALUE_BIAS)
            yield from [of(attention.value_bias, f"{name}.value")] * (sets is not Sets.QUERY_BIAS)
        case Sets.PROJECTION_BIAS, AttentionSpec() as attention if attention.projection:
            yield of(attention.projection_bias, f"{name}.proj")
        case Sets.QK_NORM, AttentionSpec() as attention:
            yield from (of(norm is not None, name) for norm in (attention.query_norm, attention.key_norm))
        case Sets.HAS_LAYER_SCALE, _:
            yield of(spec.residual.layer_scale, residual)
        case Sets.LAYER_SCALE, _:
            source = model.recovery.weights.get(f"{residual}.scale.weight")
            own_values = {one: model.contents.tensors[one].detach().cpu() for one in source.names} if source else {}
            start = float(source.read(own_values).double().mean()) if source else None
            uses = [node.location for one, node in first_uses(list(part.nodes)).items() if one in own_values]
            yield Shown(f"`{name}`", start, uses[0] if uses else site_of(residual, sites))
