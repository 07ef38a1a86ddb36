"""One model at one size. Each run and each trace is made once, and shared by all the clauses."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from vitspec.compat import eager
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.translation import Untranslated
from vitspec.implementations.implementation import Built
from vitspec.implementations.running.construction import seed_generators
from vitspec.implementations.running.guard import guarded
from vitspec.implementations.running.outputs import tensors
from vitspec.measuring.batch_axis import split_batch
from vitspec.measuring.likeness import Likeness
from vitspec.measuring.studies import Studies, Study
from vitspec.measuring.threads import suitable_threads
from vitspec.outcome import Crash, NotApplicable, NotLookedAt, Outcome, Unsupported, Unverified
from vitspec.recovery.outputs import is_loss, main_output
from vitspec.recovery.part import ATTENTION
from vitspec.recovery.rebuilding import build_reference
from vitspec.recovery.recovered import Recovery
from vitspec.recovery.spellings import Respelled, respell
from vitspec.recovery.views import noise
from vitspec.recovery.walk import recover
from vitspec.reference.architecture import Architecture
from vitspec.reference.assembly import AssembledViT
from vitspec.reference.parts import PoolSpec, walk
from vitspec.results import Facts, Finding, Location, size_in_words
from vitspec.rules import Rules, deviations
from vitspec.tracing.drawn_weights import Overlapping, Weights, copied
from vitspec.tracing.draws import Draw, SameDraw, returned_draws
from vitspec.tracing.first_image import first_image
from vitspec.tracing.graph import Kind, Node, Scope, Trace
from vitspec.tracing.promotion import Float64
from vitspec.tracing.watcher import writes
from vitspec.tracing.weights import ModelContents

Outputs = dict[str, Tensor]

# Parameters. A larger model gets more threads, and is run in ways that spare memory. Every rule looks at any size.
SMALL_MODEL = 2_000_000
_REDRAWS = 12  # about half of all draws switch a last ReLU of one channel off
PIXEL_RANGES: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda normal: normal,
    lambda normal: normal.sigmoid().float().double(),  # like the noise itself, these are exact in float32
    lambda normal: (255 * normal.sigmoid()).float().double(),
)
# torch tells of a missing kernel only in words.
_NOT_IN_TORCH = re.compile(r"not implemented for '(BFloat16|Half)'|not support\w* .*on CPU|no rule registered for HOP")


@dataclass(frozen=True)
class Writes:
    """What one call changes in place."""

    image_at: tuple[Location | None, ...]  # the lines that change the caller's image
    weights_at: tuple[Location | None, ...]


class ModelCase:
    def __init__(self, built: Built, settings: Settings, seed: int = 0, batch: int = 2, rules: Rules = ()) -> None:
        self.built, self.settings, self.seed, self.batch = built, settings, seed, batch
        self.fixed_batch = (built.traits and built.traits.fixed_batch) or 1  # the least that it truly runs on
        if built.traits:
            self.settings = replace(settings, device="cpu")
            self.batch = self.fixed_batch if self.fixed_batch > 1 else batch
        self.contents, self.rules = ModelContents(built.model, built.forward), rules
        self.crash_alone: Crash | None = None  # on a single image, once that has been traced
        self.squeezed_at: Location | None = None  # the last `squeeze()` before that crash
        self.error: float | None = None  # the worst against the reference, once all of the model is compared
        self.outcomes: dict[str, dict[str, Outcome]] = {}  # by clause and rule
        self.notes: list[str] = []
        self.defaults: Facts = {}  # of the size arguments, for the lock
        self.likeness: Likeness | NotLookedAt | None = None  # under --vit-like
        self.location: Location | None = None  # of the constructor
        self.variants: list[str] = []  # those that show only in training
        self.draws: list[Draw] = []  # of a model that masks by design: once it is traced, every image gets these
        self.respelled: Respelled | None = None  # its trace, once there is one
        self._studies = Studies()
        self._is_never_negative = False  # some map that it returns, as built; `as_pixels` finds out
        self.is_small = sum(tensor.numel() for tensor in self.contents.tensors.values()) < SMALL_MODEL

    def study(self, function: Callable[["ModelCase"], Study]) -> Study:
        """`function(self)`, computed once. If the model crashed in it, the crash is raised again."""
        return self._studies.of(function, self)

    def studied(self, function: Callable[["ModelCase"], Study]) -> Study | None:
        """The result of a study, if it has been made."""
        result = self._studies.get(function)
        return None if isinstance(result, Exception) else result

    def forget(self) -> None:
        """Let go of the trace and of all that was read from it."""
        if trace := self.studied(first_trace):
            trace.discard()
        self._studies.clear()
        self.respelled = None

    @cached_property
    def weights(self) -> Weights:
        """A ReLU at the end, as in a depth head, may be off everywhere. Such a draw shows nothing, so it is redrawn."""
        images, weights = self.images(1), self.draw()
        with suppress(Crash, Unverified):  # the trace meets the same, and reports it
            for attempt in range(1, _REDRAWS * self._is_never_negative):
                if all(output.any() for output in self.run(images, "on a batch of 1", weights).values()):
                    break
                weights = self.draw(10_000 * attempt)
        return weights

    def draw(self, salt: int = 0) -> Weights:
        return self.contents.draw(self.seed + salt, overlapping=not self.is_small)

    def writes(self, trains: bool) -> Writes:
        """On its own weights and in its own dtype, where a cast is no copy."""
        return self.study(_writes_in_train_mode if trains else _writes_in_eval_mode)

    def changes_weights(self, trains: bool) -> bool:
        """Whether a call in that mode may write to the tensors that are lent."""
        try:
            return bool(self.writes(trains).weights_at)
        except (Crash, Unverified):  # the run that follows meets the same, and reports it
            return True

    def images(self, count: int, salt: int = 0, size: Sequence[int] = ()) -> Tensor:
        """The first image is the same for any count. `size` replaces its last sides."""
        own = self.built.input_shape
        shape, first = (*own[: len(own) - len(size)], *size), self.seed + 1000 * salt
        return self.as_pixels(torch.stack([noise(shape, first + n) for n in range(count)]))

    @cached_property
    def as_pixels(self) -> Callable[[Tensor], Tensor]:
        """Normal noise stays as it is, unless the model checks the range of its pixels."""
        for convert in PIXEL_RANGES:
            try:
                with self.running(None, ""), torch.no_grad():
                    outputs = self.call(convert(noise((1, *self.built.input_shape))).to(self.like)).values()
                maps = [one for one in outputs if one.is_floating_point() and one.ndim > 2]
                self._is_never_negative = any((one >= 0).all() for one in maps)
                return convert
            except Crash as crash:
                if not crash.is_refusal:
                    break
            except Unsupported:
                break
        return PIXEL_RANGES[0]

    @property
    def like(self) -> Tensor:
        """A tensor with the model's own dtype and device."""
        return next((one for one in self.contents.tensors.values() if one.is_floating_point()), torch.empty(0))

    def threads(self) -> AbstractContextManager[None]:
        return suitable_threads(self.is_small)

    @contextmanager
    def running(
        self,
        weights: Mapping[str, Tensor] | None,
        when: str,
        eval_modules: Collection[str] | None = None,
        device: str = "cpu",
    ) -> Iterator[None]:
        """Lend the model `weights`, on `device`. Whatever it raises inside becomes a Crash that says `when`.

        It is in eval mode; or, if `eval_modules` is given, in train mode but for the modules at those paths.
        """
        if isinstance(weights, Overlapping) and self.changes_weights(trains=eval_modules is not None):
            weights = copied(weights)
        lent = self.contents.lent(weights, eval_modules is not None, device)
        try:
            with guarded(self.settings, "the forward pass"), lent:
                for path in eval_modules or ():
                    self.contents.modules[path].training = False
                seed_generators(self.seed)
                with torch.enable_grad(), SameDraw(self.draws) if self.draws else nullcontext():
                    yield
        except Untranslated as missing:
            raise Unverified(str(missing), missing.location) from None
        except (VitspecError, Unverified):
            raise
        except Exception as error:
            crash = Crash(error, when, self.built.call)
            if _NOT_IN_TORCH.search(str(error)) and not crash.is_refusal:
                raise Unsupported(f"torch cannot run the model {when}: {one_line(error)}", crash.location) from None
            raise crash from None

    def call(self, images: Tensor, copy: bool = True) -> Outputs:
        with eager():
            return tensors(self.built.forward(self.built.model, images.clone() if copy else images))

    def run(self, images: Tensor, when: str, weights: Weights | None = None, grad: bool = True) -> Outputs:
        """The outputs in float64, in eval mode. Without `grad`, a model may take another path."""
        self._require_batch(len(images))
        with self.running(weights or self.weights, when), Float64().running(), torch.set_grad_enabled(grad):
            return {name: output.detach() for name, output in self.call(images).items()}

    def record(
        self,
        images: Tensor,
        when: str,
        *,
        split: bool = False,
        grad: bool = True,
        eval_modules: Collection[str] | None = None,
        nodes: list[Node] | None = None,
    ) -> Trace:
        self._require_batch(len(images))
        with self.running(self.weights, when, eval_modules), torch.set_grad_enabled(grad):
            return self.contents.trace(
                images, mean_dropout=eval_modules is None, split=split, most_gb=self.settings.memory_limit, nodes=nodes
            )

    def as_built(self, count: int, grad: bool = False, size: Sequence[int] = ()) -> Outputs:
        """With the model's own weights and dtype, as its user would run it."""
        images = self.images(count, size=size).to(self.like)
        when = f"on a batch of {count} {size_in_words(images.shape[2:])} image{'s' * (count > 1)}"
        with self.running(None, when), torch.set_grad_enabled(grad):
            return self.call(images)

    def prime(self) -> None:
        """Run it as its user does. A global cache that began in float64 would give other digits."""
        with suppress(Crash, Unsupported):
            self.as_built(self.batch)

    @property
    def trace(self) -> Trace:
        """Of one image. If there is none, `shape.output` says why."""
        try:
            trace = self.study(first_trace)
        except Crash as crash:
            raise Unverified("The model could not be traced at this size.", crash.location, "shape.output") from None
        if node := self.study(first_not_finite):
            raise Unverified("The model's output is not finite.", node.location, "shape.output")
        return trace

    @cached_property
    def main(self) -> str | None:
        return main_output(self.trace)

    @cached_property
    def scope(self) -> Scope:
        return Scope(list(self.trace.outputs.values()))

    @property
    def recovery(self) -> Recovery:
        return self.study(recovered)

    @cached_property
    def deviations(self) -> list[Finding]:
        return deviations(self.rules, self.recovery)

    @property
    def architecture(self) -> Architecture:
        """As measured, deviations included."""
        return self.require_reference()

    def require_reference(self) -> Architecture:
        """Raises Unverified unless the reference can express the whole model."""
        self.recovery.require_whole()
        if self.recovery.architecture is None:
            raise Unverified("The parts do not make whole blocks.", None, "structure.mlp")
        return self.recovery.architecture

    @property
    def stray_draw(self) -> Node | None:
        """A random operator that reaches an output in eval mode, unless it is a choice that the model returns."""
        return next((node for node in self.scope.nodes if node.kind is Kind.RANDOM and not self.draws), None)

    def require_vit(self) -> None:
        """For the clauses that would take the ways of another kind of model for faults."""
        if not any(part.kind == ATTENTION and part.start for part in self.recovery.parts):
            self.recovery.require_whole()
        if drawn := self.stray_draw:
            raise Unverified("The model makes random choices in eval mode.", drawn.location, "training.eval")

    def require_torch(self) -> None:
        """For the rules on what only torch can do to a model, or a model to it."""
        if self.built.traits:
            raise NotApplicable(f"That is asked of PyTorch models, and this one is in {self.built.traits.framework}.")

    def behind(self, clause: str, reason: str, location: Location | None = None) -> Unverified:
        """What a rule raises if it needs what `clause` has found broken. Under a waiver, that is absent by design."""
        if clause in self.settings.waivers:
            return NotApplicable(f"{reason} That is waived.")
        return Unverified(reason, location, clause)

    def unwaived(self, findings: Iterable[Finding]) -> set[str]:
        return {finding.clause for finding in findings} - set(self.settings.waivers)

    def reference(self, weights: Mapping[str, Tensor]) -> AssembledViT:
        """With the model's variants and its waived deviations, and no others."""
        architecture = self.architecture.without_deviations(self.unwaived(self.deviations))
        return build_reference(architecture, self.recovery.weights, weights)

    def squeezed_before(self, crash: Crash) -> Location | None:
        """The last `squeeze()` with no axis before a crash on a single image: it takes the batch axis too."""
        with suppress(Crash):
            self.study(first_trace)
        return self.squeezed_at if self.crash_alone and str(self.crash_alone.location) == str(crash.location) else None

    def _require_batch(self, count: int) -> None:
        if count == 1 and self.crash_alone:
            raise Unverified("The model does not run on a single image.", self.crash_alone.location, "shape.output")

    def by_image(self, outputs: Outputs, count: int) -> Outputs:
        """The outputs that depend on the image, but for a loss, each as [count, *its shape for one image]."""
        split = {}
        for name, value in self.trace.outputs.items():
            if value.varying and value.is_floating_point() and not is_loss(value):
                one = split_batch(outputs[name], value.shape, count) if name in outputs else None
                if one is None:
                    raise Unverified(f"The output `{name}` has no batch axis.", value.location, "shape.output")
                split[name] = one
        return split


def _writes_in_eval_mode(model: ModelCase) -> Writes:
    return _writes(model, None)


def _writes_in_train_mode(model: ModelCase) -> Writes:
    return _writes(model, ())


def _writes(model: ModelCase, eval_modules: Collection[str] | None) -> Writes:
    images = model.images(model.batch).to(model.like)
    given, weights = images.clone(), [model.contents.tensors[name] for name in model.contents.trainable]
    running = model.running(None, "on a batch" if eval_modules is None else "in train mode", eval_modules)
    # The change of mode is watched too, since that is when an adapter may be merged.
    with writes([given], weights) as (to_image, to_weights), running, torch.no_grad():
        model.call(given, copy=False)
    return Writes(() if torch.equal(given, images) else tuple(to_image) or (None,), tuple(to_weights))


def first_trace(model: ModelCase) -> Trace:
    model.respelled = respell(_of_one_image(model))
    trace = model.respelled.trace
    model.draws = [(node.name, node.output.tensor) for node in returned_draws(trace)]
    return trace


def _of_one_image(model: ModelCase) -> Trace:
    """A model that crashes on a single image is read on the first image of a batch."""
    ran: list[Node] = []
    if model.fixed_batch > 1 and (trace := _first_of_a_batch(model, model.fixed_batch)):
        return trace
    try:
        return model.record(model.images(1).requires_grad_(), "on a batch of 1", split=True, nodes=ran)
    except Crash as crash:
        model.crash_alone = crash
    squeezes = [node for node in ran if node.name == "squeeze" and len(node.args) == 1 and node.output.varying]
    model.squeezed_at = squeezes[-1].location if squeezes else None
    for count in dict.fromkeys((2, model.batch)):
        if trace := _first_of_a_batch(model, count):
            return trace
    raise model.crash_alone


def _first_of_a_batch(model: ModelCase, count: int) -> Trace | None:
    try:
        batch = model.record(model.images(count).requires_grad_(), "on a batch", split=True)
    except Crash:
        return None
    return first_image(batch, model.images(count - 1, salt=1))


def first_not_finite(model: ModelCase) -> Node | None:
    """Where a NaN or an infinity in an output comes from."""
    bad = [value for value in model.study(first_trace).outputs.values() if not value.tensor.isfinite().all()]
    if not bad:
        return None
    value = bad[0]
    while value.node and (
        earlier := [one for one in value.node.inputs if one.node and not one.tensor.isfinite().all()]
    ):
        value = earlier[0]
    return value.node


def recovered(model: ModelCase) -> Recovery:
    assert model.trace and model.respelled
    recovery = recover(model.respelled).accepting(model.settings.accept)
    if not recovery.accepted and any(map(recovery.opaque_at, model.settings.accept)):
        model.notes.append("`accept` has no effect, since no attention of this model was verified in full.")
    pools = (spec for part in recovery.parts for spec in walk(part.spec) if isinstance(spec, PoolSpec))
    for count in (len(one.tokens) for spec in pools for one in spec.parts if one.how == "mean" and one.patches):
        if count > 1:  # a single one is the class token, which many models take in
            model.notes.append(f"The mean takes in {count} tokens that are no patches. Registers are usually left out.")
    return recovery
