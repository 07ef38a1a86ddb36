"""One model at one size. Each run and each trace is made once, and shared by all the clauses."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor

from vitspec.compat import NO_KERNEL
from vitspec.config.settings import Settings
from vitspec.errors import NeedsGpu, VitspecError, one_line
from vitspec.frameworks.translation import Untranslated
from vitspec.implementations.implementation import BuiltCase
from vitspec.measuring.batch_axis import split_batch
from vitspec.measuring.threads import suitable_threads
from vitspec.numerics import Outputs, noise
from vitspec.outcome import Crash, NotApplicable, Unsupported, Unverified
from vitspec.recovery.measurements import Fault
from vitspec.recovery.outputs import is_loss, main_output
from vitspec.recovery.part import ATTENTION, Part
from vitspec.recovery.rebuilding import build_reference
from vitspec.recovery.recovered import Recovery
from vitspec.recovery.spellings import Respelled, respell
from vitspec.recovery.walk import Approach, recover
from vitspec.reference.assembly import AssembledViT
from vitspec.reference.part_list import ListedPart, PartList
from vitspec.reference.parts import ChainSpec, PartSpec, mapped
from vitspec.results import Facts, Finding, Location, size_in_words
from vitspec.rules import Rules, corrections, deviations, finding_for, load_rules
from vitspec.running.runner import Run, Runner, Session
from vitspec.tracing.drawn_weights import DrawnWeights, cast, copied
from vitspec.tracing.draws import RecordedDraw, returned_draws
from vitspec.tracing.epsilons import OwnEpsilons, paired
from vitspec.tracing.first_image import first_image
from vitspec.tracing.graph import Kind, Node, Scope, Trace, Value
from vitspec.tracing.limits import without_idle_limits
from vitspec.tracing.lines import KindsOfRun
from vitspec.tracing.routes import Lister, Route, RouteTable
from vitspec.tracing.watcher import writes
from vitspec.tracing.weights import ModelContents

# Parameters. A larger model gets more threads, and is run in ways that spare memory. Every rule looks at any size.
SMALL_MODEL = 2_000_000
_REDRAWS = 12  # about half of all draws switch a last ReLU of one channel off
PIXEL_RANGES: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda normal: normal,
    lambda normal: normal.sigmoid().float().double(),  # like the noise itself, these are exact in float32
    lambda normal: (255 * normal.sigmoid()).float().double(),
)

Study = TypeVar("Study")
Modes = Callable[[], AbstractContextManager[Any]]


class Studies(dict[Callable[..., Any], Any]):
    """The result of each function that has been asked for, or what stopped it."""

    def of(self, function: Callable[[Any], Study], subject: object) -> Study:
        """Return `function(subject)`, which is computed once. If it was stopped, the same is raised again."""
        if function not in self:
            try:
                self[function] = function(subject)
            except (Crash, Unverified) as problem:
                self[function] = problem.with_traceback(None)
        if isinstance(self[function], Exception):
            raise self[function]
        return self[function]

    def made(self, function: Callable[[Any], Study]) -> Study | None:
        """Return the result of a function that has been asked for and was not stopped, and otherwise None."""
        result = self.get(function)
        return None if isinstance(result, Exception) else result


@dataclass(frozen=True)
class Writes:
    """What one call changes in place."""

    image_at: tuple[Location | None, ...]  # the lines that change the caller's image
    weights_at: tuple[Location | None, ...]


@dataclass(frozen=True)
class FirstTrace:
    """What came of tracing one image."""

    respelled: Respelled | None  # None if the model runs on no batch either
    crash_alone: Crash | None = None  # then the trace is that of the first image of a batch
    squeezed_at: Location | None = None  # the last `squeeze()` before that crash
    draws: tuple[RecordedDraw, ...] = ()  # of a model that masks by design


@dataclass(frozen=True)
class Pixels:
    """The numbers that a model's images are to hold."""

    convert: Callable[[Tensor], Tensor] = PIXEL_RANGES[0]  # from normal noise
    gives_no_negatives: bool = False  # some map that the model returns for them, as built, is never negative


@dataclass(frozen=True, eq=False)
class ModelCase:
    """This is the `model` that a rule is given. What is measured of it is kept by `study`, and nothing else changes."""

    built: BuiltCase
    settings: Settings
    seed: int = 0
    batch: int = 2
    rules: Rules = ()
    location: Location | None = None  # of the constructor
    defaults: Facts = field(default_factory=dict)  # of the size arguments, for the lock
    # What another case of the same model has found out, and need not be found again.
    known_pixels: Pixels | None = None
    known_draws: tuple[RecordedDraw, ...] = ()
    known_epsilons: OwnEpsilons | None = None
    fixed_weights: Mapping[str, Tensor] = field(default_factory=dict)  # in place of drawn ones
    drops_idle_limits: bool = False  # as the reading does that an older lock holds
    reads_as_released: bool = False  # likewise: the parts that were opaque then are so again
    as_cores: frozenset[str] = frozenset()  # the known branches that are read as cores, to be matched with others
    followed: KindsOfRun = field(default_factory=KindsOfRun)
    _studies: Studies = field(default_factory=Studies, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "defaults", MappingProxyType(dict(self.defaults)))
        object.__setattr__(self, "fixed_weights", MappingProxyType(dict(self.fixed_weights)))
        if self.built.traits:  # a model of another framework runs on the CPU, and perhaps at one batch size alone
            object.__setattr__(self, "settings", replace(self.settings, device="cpu"))
            if self.fixed_batch > 1:
                object.__setattr__(self, "batch", self.fixed_batch)

    @property
    def fixed_batch(self) -> int:
        """The least number of images that the model truly runs on."""
        return (self.built.traits and self.built.traits.fixed_batch) or 1

    @cached_property
    def contents(self) -> ModelContents:
        return ModelContents(self.built.model, self.built.forward)

    @cached_property
    def is_small(self) -> bool:
        return sum(tensor.numel() for tensor in self.contents.tensors.values()) < SMALL_MODEL

    @property
    def crash_alone(self) -> Crash | None:
        """The crash on a single image, once that has been traced."""
        traced = self.studied(trace_one_image)
        return traced.crash_alone if traced else None

    @property
    def draws(self) -> tuple[RecordedDraw, ...]:
        """The random choice of a model that masks by design. Once it has been traced, every image gets this one."""
        traced = self.studied(trace_one_image)
        return traced.draws if traced and traced.respelled else self.known_draws

    def study(self, function: Callable[["ModelCase"], Study]) -> Study:
        """Return `function(self)`, which is computed once. If the model crashed in it, the crash is raised again."""
        return self._studies.of(function, self)

    def studied(self, function: Callable[["ModelCase"], Study]) -> Study | None:
        """Return the result of a study, if it has been made."""
        return self._studies.made(function)

    def forget(self) -> None:
        """Let go of the trace and of all that was read from it."""
        traced = self.studied(trace_one_image)
        if traced and traced.respelled:
            traced.respelled.trace.discard()
        self._studies.clear()

    @cached_property
    def weights(self) -> DrawnWeights:
        """The drawn weights that most runs swap in.

        A ReLU at the end, as in a depth head, may be off everywhere. Such a draw shows nothing, so it is redrawn.
        """
        images, weights = self.images(1), self.draw()
        attempts = _REDRAWS if self.pixels.gives_no_negatives else 0
        with suppress(Crash, Unverified):  # the trace meets the same, and reports it
            for attempt in range(1, attempts):
                outputs = self.outputs(Run(images, "on a batch of 1", weights, torch.float64, epsilons={}))
                if all(output.any() for output in outputs.values()):
                    break
                weights = self.draw(10_000 * attempt)
        return weights | self.fixed_weights if self.fixed_weights else weights

    def draw(self, salt: int = 0) -> DrawnWeights:
        """Draw fresh weights. Each salt gives others."""
        return self.contents.draw(self.seed + salt, overlapping=not self.is_small)

    def writes(self, trains: bool) -> Writes:
        """Return what a call changes in place, on the model's own weights and dtype, where a cast is no copy."""
        return self.study(_writes_in_train_mode if trains else _writes_in_eval_mode)

    def changes_weights(self, trains: bool) -> bool:
        """Tell whether a call in that mode may write to the swapped-in weights."""
        try:
            return bool(self.writes(trains).weights_at)
        except (Crash, Unverified):  # the run that follows meets the same, and reports it
            return True

    def images(self, count: int, salt: int = 0, size: Sequence[int] = ()) -> Tensor:
        """Draw a batch, whose first image is the same for any count. `size` replaces the last sides of its shape."""
        own = self.built.input_shape
        shape = (*own[: len(own) - len(size)], *size)
        first_seed = self.seed + 1000 * salt
        return self.pixels.convert(torch.stack([noise(shape, first_seed + slot) for slot in range(count)]))

    @cached_property
    def pixels(self) -> Pixels:
        """The numbers that the images hold: normal noise, unless the model checks the range of its pixels."""
        if self.known_pixels:
            return self.known_pixels
        for convert in PIXEL_RANGES:
            try:
                outputs = self.outputs(Run(convert(noise((1, *self.built.input_shape))), grad=False))
            except Crash as crash:
                if crash.is_refusal:
                    continue
                break
            except Unsupported:
                break
            maps = [output for output in outputs.values() if output.is_floating_point() and output.ndim > 2]
            return Pixels(convert, any((output >= 0).all() for output in maps))
        return Pixels()

    @cached_property
    def epsilons(self) -> OwnEpsilons:
        """The epsilons that the model takes in its own dtype, for each that it would choose otherwise in float64."""
        if self.known_epsilons is not None:
            return self.known_epsilons
        if self.built.traits or self.contents.like.dtype is torch.float64:
            return {}
        run = Run(self.images(self.batch), "on a batch", grad=False, epsilons={})
        try:
            own = self.route(run, RouteTable()).epsilons
            wide = self.route(replace(run, weights=self.weights, dtype=torch.float64), RouteTable()).epsilons
        except (Crash, Unverified):  # the rules meet the same, and report it
            return {}
        return MappingProxyType(paired(wide, own))

    def threads(self) -> AbstractContextManager[None]:
        return suitable_threads(self.is_small)

    @contextmanager
    def session(self, run: Run) -> Iterator[Session]:
        """Open a session of the runner. Whatever the model raises inside becomes a Crash that says `run.when`."""
        if run.dtype is torch.float64 and len(run.images) == 1 and self.crash_alone:
            raise Unverified("The model does not run on a single image.", self.crash_alone.location, "shape.output")
        if isinstance(run.weights, DrawnWeights) and run.weights.overlap and self.changes_weights(run.train):
            run = replace(run, weights=copied(cast(run.weights, run.dtype or torch.float64)))
        if run.draws is None:
            run = replace(run, draws=self.draws)
        if run.epsilons is None and run.dtype is torch.float64:
            run = replace(run, epsilons=self.epsilons)
        if run.dtype is not None:  # a run as its user makes it costs little to follow, and differs most between sizes
            kind = run.dtype, run.autocast, run.train, run.grad, run.inference, len(run.images) == 1
            run = replace(run, is_followed=self.followed.is_new(kind))
        when, is_in_16_bits = run.when, (run.autocast or run.dtype or torch.float32).itemsize == 2
        try:
            with Runner(self.contents, self.settings, self.seed).session(run) as session:
                yield session
        except Untranslated as missing:
            raise Unverified(str(missing), missing.location) from None
        except NeedsGpu as error:
            if is_in_16_bits:
                raise Unsupported(f"It cannot be run {when}. {error}") from None
            raise
        except (VitspecError, Unverified):
            raise
        except Exception as error:
            crash = Crash(error, when, self.built.call)
            if NO_KERNEL.search(str(error)) and not crash.is_refusal:
                raise Unsupported(f"torch cannot run the model {when}: {one_line(error)}", crash.location) from None
            if is_in_16_bits and crash.lacks_a_library:  # such as flash-attn, which has no float32
                raise Unsupported(
                    f"A kernel that it takes {when} is not installed: {crash.error}", crash.location
                ) from None
            raise crash from None

    def outputs(self, run: Run) -> Outputs:
        """Make one call, and return the outputs without their graph."""
        with self.session(run) as session:
            return {name: output.detach() for name, output in session.call().items()}

    def in_float64(self, images: Tensor, when: str, **changes: Any) -> Run:
        """Describe the run that most measurements make: on drawn weights, in float64. `changes` are fields of `Run`."""
        return replace(Run(images, when, self.weights, torch.float64), **changes)

    def in_training(self, images: Tensor, when: str, eval_modules: Collection[str] = (), **changes: Any) -> Run:
        """Describe a run on drawn weights, in float64 and in train mode, with each dropout mask as it is drawn."""
        run = self.in_float64(images, when, train=True, eval_modules=eval_modules, mean_dropout=False)
        return replace(run, **changes)

    def run(self, images: Tensor, when: str, **changes: Any) -> Outputs:
        """Return the outputs of the run that `in_float64` describes."""
        return self.outputs(self.in_float64(images, when, **changes))

    def record(self, run: Run, split: bool = False, nodes: list[Node] | None = None) -> Trace:
        """Trace one call."""
        with self.session(run) as session:
            return session.trace(split, nodes)

    def route(self, run: Run, table: RouteTable, modes: Modes = nullcontext) -> Route:
        """List the route of one call, under further `modes`. Its large operators are skipped unless that may matter."""
        lister = Lister(table, run.epsilons or {}, may_skip=True)
        try:
            with self.session(run) as session, modes():
                route = session.route(lister)
            if not lister.is_doubtful:
                return route
        except Crash:
            if not (lister.has_skipped or lister.has_dropped):
                raise
        with self.session(run) as session, modes():
            return session.route(Lister(table, run.epsilons or {}, may_skip=False))

    def as_built(self, count: int, grad: bool = False, size: Sequence[int] = ()) -> Outputs:
        """Run the model as its user would, with its own weights and dtype."""
        images = self.images(count, size=size)
        when = f"on a batch of {count} {size_in_words(images.shape[2:])} {'images' if count > 1 else 'image'}"
        return self.outputs(Run(images, when, grad=grad))

    def prime(self) -> None:
        """Run it as its user does. A global cache that began in float64 would give other digits."""
        with suppress(Crash, Unsupported):
            self.as_built(self.batch)

    @property
    def trace(self) -> Trace:
        """The trace of one image. If there is none, this raises Unverified, and `shape.output` says why."""
        try:
            trace = self.study(first_trace)
        except Crash as crash:
            raise Unverified("The model could not be traced at this size.", crash.location, "shape.output") from None
        node = self.study(first_not_finite)
        if node:
            raise Unverified("The model's output is not finite.", node.location, "shape.output")
        return trace

    @cached_property
    def main(self) -> str:
        """The name of the output that holds the logits or the features. Raises Unverified if there is none."""
        name = main_output(self.trace)
        if name is None:
            raise Unverified("No floating-point output depends on the image.", None, "permutation.reach")
        return name

    @property
    def has_main(self) -> bool:
        return main_output(self.trace) is not None

    @property
    def main_value(self) -> Value:
        """The main output in the trace of one image."""
        return self.trace.outputs[self.main]

    @cached_property
    def scope(self) -> Scope:
        """The operators of the trace that reach an output."""
        return Scope(list(self.trace.outputs.values()))

    @property
    def recovery(self) -> Recovery:
        return self.study(recovered)

    @cached_property
    def deviations(self) -> tuple[Finding, ...]:
        """All that the structural rules find in the model's parts."""
        return tuple(deviations(self.rules, self.recovery))

    @property
    def whole(self) -> PartList:
        """The list of parts as it was measured, deviations included, for what needs the whole model."""
        self.recovery.require_read()
        return self.with_cores

    @property
    def with_cores(self) -> PartList:
        """The same, whether or not the user has accepted its cores."""
        self.recovery.require_whole_but_for_cores()
        if not self.recovery.with_cores.is_whole:
            raise Unverified("The parts do not make whole blocks.", None, "structure.mlp")
        return self.recovery.with_cores

    def require_reference(self) -> None:
        """Raise Unverified unless the reference can express the whole model."""
        self.recovery.require_whole()
        assert self.with_cores  # which raises unless the parts make whole blocks

    @property
    def stray_draw(self) -> Node | None:
        """A random operator that reaches an output in eval mode, unless it is a choice that the model returns."""
        for node in self.scope.nodes:
            if node.kind is Kind.RANDOM and not self.draws:
                return node
        return None

    def require_vit(self) -> None:
        """Raise unless the model has attention and is deterministic. The ways of another kind would pass for faults."""
        if not any(part.kind == ATTENTION and part.start for part in self.recovery.parts):
            self.recovery.require_read()
        drawn = self.stray_draw
        if drawn:
            raise Unverified("The model makes random choices in eval mode.", drawn.location, "training.eval")

    def require_torch(self) -> None:
        """Raise NotApplicable for a model of another framework, in a rule on what only torch can do."""
        if self.built.traits:
            raise NotApplicable(f"That is asked of PyTorch models, and this one is in {self.built.traits.framework}.")

    def unwaived(self, findings: Iterable[Finding]) -> set[str]:
        """Return the clauses of these findings that the user has not waived."""
        return {finding.clause for finding in findings} - set(self.settings.waivers)

    def reference(self, weights: Mapping[str, Tensor]) -> AssembledViT:
        """Build the reference on these weights, with the model's variants and waived deviations, and no others."""
        whole, clauses = self.whole, self.unwaived(self.deviations)
        main_readout = whole.of(ChainSpec)[0]
        listed = []
        for part in self.recovery.parts:
            correct = self.correction(clauses, part)
            if isinstance(part.spec, ChainSpec) and part.spec is not main_readout:
                spec = ChainSpec(mapped(part.spec.steps, correct))  # a further output is free to end as it does
            else:
                spec = mapped(part.spec, correct)
            listed.append(ListedPart(part.role, spec))
        return build_reference(replace(whole, parts=tuple(listed)), self.recovery.weights, weights)

    def correction(self, clauses: Collection[str], part: Part) -> Callable[[PartSpec], PartSpec]:
        """Make the function that puts any spec within a part right, as the rules of these clauses declare."""
        assert part.start
        declared, stream = corrections(self.rules, clauses), part.start.stream

        def correct(spec: PartSpec) -> PartSpec:
            for put_right in declared:
                spec = put_right(spec, stream)
            return spec

        return correct

    def read(self, respelled: Respelled, embedding_only: bool = False) -> Recovery:
        """Read the parts of a trace. They tell of their faults as the rules do, and know what the user accepts."""
        judge, waivers = partial(finding_for, self.rules or load_rules()), self.settings.waivers

        def is_waived(fault: Fault) -> bool:
            finding = judge(fault) if waivers else None
            return finding is not None and finding.clause in waivers

        recovery = recover(respelled, Approach(embedding_only, self.reads_as_released, is_waived, self.as_cores))
        return recovery.judged_by(judge).accepting(self.settings.accept, waivers)

    def squeezed_before(self, crash: Crash) -> Location | None:
        """Find the last `squeeze()` with no axis before a crash on a single image: it takes the batch axis too."""
        traced = self.study(trace_one_image)
        if traced.crash_alone and str(traced.crash_alone.location) == str(crash.location):
            return traced.squeezed_at
        return None

    def by_image(self, outputs: Outputs, count: int) -> Outputs:
        """Return the outputs that depend on the image, but for a loss, each as [count, *its shape for one image]."""
        split = {}
        for name, value in per_image_outputs(self.trace).items():
            rows = split_batch(outputs[name], value.shape, count) if name in outputs else None
            if rows is None:
                raise Unverified(f"The output `{name}` has no batch axis.", value.location, "shape.output")
            split[name] = rows
        return split


def per_image_outputs(trace: Trace) -> dict[str, Value]:
    """Return the floating-point outputs that depend on the image, but for a loss."""
    outputs = {}
    for name, value in trace.outputs.items():
        if value.varying and value.is_floating_point() and not is_loss(value):
            outputs[name] = value
    return outputs


def _writes_in_eval_mode(model: ModelCase) -> Writes:
    return _writes(model, Run(model.images(model.batch), "on a batch", grad=False))


def _writes_in_train_mode(model: ModelCase) -> Writes:
    return _writes(model, Run(model.images(model.batch), "in train mode", train=True, grad=False))


def _writes(model: ModelCase, run: Run) -> Writes:
    images = run.images.to(model.contents.like)
    given, weights = images.clone(), [model.contents.tensors[name] for name in model.contents.trainable]
    # The change of mode is watched too, since that is when an adapter may be merged.
    with writes([given], weights) as (to_image, to_weights), model.session(run) as session:
        session.call(given)
    if torch.equal(given, images):
        return Writes((), tuple(to_weights))
    return Writes(tuple(to_image) or (None,), tuple(to_weights))  # a write through NumPy shows no line


def first_trace(model: ModelCase) -> Trace:
    """Return the trace of one image, or raise the Crash of a model that cannot be traced."""
    traced = model.study(trace_one_image)
    if traced.respelled is None:
        assert traced.crash_alone is not None
        raise traced.crash_alone
    return traced.respelled.trace


def trace_one_image(model: ModelCase) -> FirstTrace:
    """Trace a single image. A model that crashes on one is read on the first image of a batch."""
    if model.fixed_batch > 1:
        trace = _first_of_a_batch(model, model.fixed_batch)
        if trace:
            return _rewritten(trace, model)
    ran: list[Node] = []
    run = model.in_float64(model.images(1).requires_grad_(), "on a batch of 1")
    try:
        return _rewritten(model.record(run, split=True, nodes=ran), model)
    except Crash as crash:
        crash_alone = crash
    squeezes = [node for node in ran if node.name == "squeeze" and len(node.args) == 1 and node.output.varying]
    squeezed_at = squeezes[-1].location if squeezes else None
    for count in dict.fromkeys((2, model.batch)):
        trace = _first_of_a_batch(model, count)
        if trace:
            return replace(_rewritten(trace, model), crash_alone=crash_alone, squeezed_at=squeezed_at)
    return FirstTrace(None, crash_alone, squeezed_at)


def _rewritten(trace: Trace, model: ModelCase) -> FirstTrace:
    if model.drops_idle_limits:
        without_idle_limits(trace.nodes)
    respelled = respell(trace, model.reads_as_released)
    draws = tuple((node.name, node.output.tensor) for node in returned_draws(respelled.trace))
    return FirstTrace(respelled, draws=draws)


def _first_of_a_batch(model: ModelCase, count: int) -> Trace | None:
    try:
        batch = model.record(model.in_float64(model.images(count).requires_grad_(), "on a batch"), split=True)
    except Crash:
        return None
    return first_image(batch, model.images(count - 1, salt=1))


def first_not_finite(model: ModelCase) -> Node | None:
    """Follow a NaN or an infinity in an output back to the operator that it comes from."""
    source = None
    bad = [value for value in model.study(first_trace).outputs.values() if not value.tensor.isfinite().all()]
    while bad and bad[0].node:
        source = bad[0].node
        bad = [value for value in source.inputs if value.node and not value.tensor.isfinite().all()]
    return source


def recovered(model: ModelCase) -> Recovery:
    """Read the model's parts from its trace."""
    assert model.trace  # which raises Unverified if there is none
    respelled = model.study(trace_one_image).respelled
    assert respelled is not None
    return model.read(respelled)
