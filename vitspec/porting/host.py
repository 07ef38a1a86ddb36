"""All of a port that needs the model itself. It lives in the model's process, and answers with plain values."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import product
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from vitspec.checkpoints import loading
from vitspec.checkpoints.reading import read_checkpoint, read_published
from vitspec.checkpoints.sets import Chosen, State
from vitspec.errors import VitspecError
from vitspec.frameworks.registry import untranslated_model
from vitspec.frameworks.translation import Untranslated
from vitspec.implementations.finding.registries import pretrained_files
from vitspec.implementations.implementation import Implementation
from vitspec.implementations.layouts import InputShape
from vitspec.implementations.loading import load
from vitspec.locations import line_of
from vitspec.measuring.by_part import replayed
from vitspec.measuring.case import ModelCase, first_trace, recovered
from vitspec.measuring.routes import routes_in_eval_mode
from vitspec.naming import dtype_name, numberless, some
from vitspec.numerics import Outputs
from vitspec.outcome import Crash, NotLookedAt, Unverified
from vitspec.porting.messages import Contents, Recovered, Request, Returned, Roles, Unrecovered
from vitspec.porting.outside_tensors import Key, OutsideTensor, OutsideWatcher, differ, plain_numbers
from vitspec.porting.streams import NearestTensor, nearest, replacing
from vitspec.recovery.measurements import MeasuredLimit
from vitspec.recovery.outputs import is_loss
from vitspec.recovery.recovered import Recovery
from vitspec.reference.part_list import PartList
from vitspec.rules import load_rules
from vitspec.running.guard import seed_generators
from vitspec.running.runner import Run, Session
from vitspec.torch_private import unwinding
from vitspec.tracing.drawn_weights import Weights, cast
from vitspec.tracing.draws import RecordedDraw
from vitspec.tracing.trust import check_tracing
from vitspec.tracing.weights import ModelContents
from vitspec.workers.child import unhurried
from vitspec.workers.memory import release_memory


class Host:
    case: ModelCase  # it is only ever run, so it keeps no trace
    _untrained: Weights  # as loaded. A buffer for a table that is computed beforehand is often built as zeros
    _untranslated: Untranslated | None = None  # why only its own runtime can run it
    _in_part: ModelCase | None = None  # with its trace, if only some of its parts were read
    _draws: tuple[RecordedDraw, ...] = ()  # that recovery has kept, of a model that masks patches at random
    _waivers: Mapping[str, str] = MappingProxyType({})  # for the faults that recovery is to read past
    defaults: Mapping[str, Any]  # of the constructor's arguments

    def __init__(self, request: Request, label: str) -> None:
        self.request, self.label = request, label

    @cached_property
    def implementation(self) -> Implementation:
        check_tracing()
        target, settings = self.request.target, self.request.settings
        try:
            return load(target, settings)
        except Untranslated as missing:
            native = untranslated_model(target, settings.call_arguments) if isinstance(target, str) else None
            if native is None:
                raise
            self._untranslated = missing
            shape = settings.input_shape or native.sample_shape
            return load(native, replace(settings, input_shape=shape, call_arguments={}))

    def takes_any_image(self) -> bool:
        return self.implementation.takes_any_image

    def open(self, published: bool, like: InputShape | None = None) -> Contents:
        """Build the model at its own size, and load its checkpoint. With `published`, a hub's stands in for none."""
        request, implementation = self.request, self.implementation
        built = implementation.own(like)
        self.case, self.defaults = ModelCase(built, request.settings, request.settings.seed), implementation.arguments()
        chosen: Chosen | None = None
        if request.checkpoint:
            if built.access.harness:
                raise only_a_layer(request)
            chosen, origin = read_checkpoint(built.model, request.checkpoint, built.whole), str(request.checkpoint.path)
        elif published and implementation.repository:
            chosen, origin = read_published(built.model, implementation.repository, built.whole), request.name
        else:
            origin = request.name if (published and implementation.is_file) or self._untranslated else ""
        if chosen is None:
            weights, chosen = self.constructed(), Chosen({})
        else:
            source = origin if request.checkpoint else "the published weights"
            weights = self.loaded(chosen.state, f"Cannot load {source} into {request.name}")
            if isinstance(request.target, str):  # a model that was handed over is left as it is
                loading.keep_packed_weights(built.model, chosen.state)
        contents = self.case.contents
        self._untrained = {name: tensor for name, tensor in weights.items() if name not in contents.trainable}
        return Contents(
            weights,
            origin or None,
            frozenset(contents.trainable),
            frozenset(loading.saved_names(contents)),
            built.input_shape,
            str(next(built.model.parameters(), self.case.contents.like).device),
            built.borrowed,
            self.case.is_small,
            built.access.harness is not None,
            built.traits.framework if built.traits else None,
            (*implementation.caveats, *chosen.notes),
            chosen.is_by_key,
            implementation.is_file or self._untranslated is not None,
            frozenset(loading.unwritten(contents, weights) if chosen.state else ()),
        )

    def open_again(self, published: bool, like: InputShape) -> Weights:
        """Open the model in a new process, in which all that a build leaves to chance is to come out otherwise."""
        seed_generators(self.request.settings.seed)  # before the import, since a module may draw a table too
        opened = self.open(published, like)
        # Memory that a constructor never fills holds zeros or NaN here, and anything in a user's build.
        never_filled = {id(unset.tensor) for unset in self.case.built.unset if unset.filled_by is None}
        filled = {}
        for name, tensor in self.case.contents.tensors.items():
            is_left = name not in opened.saved and not differ(opened.weights[name], tensor.detach().cpu())
            if is_left and (id(tensor) in never_filled or tensor.isnan().any()):
                filled[name] = tensor.detach().copy_(torch.randn(tensor.shape)).cpu()
        return opened.weights | filled

    def drawn_by_class(self) -> dict[str, bool]:
        """Tell for each tensor of a small model of the same class whether the seed changes it, if one builds."""
        return {name: differ(*built) for name, built in self._built_twice().items()}

    def _built_twice(self) -> dict[str, tuple[Tensor, Tensor]]:
        try:
            implementation = load(type(self.case.built.model), replace(self.request.settings, input_shape=None))
            case = implementation.canonical()
            first, second = (ModelContents(implementation.build(replace(case, seed=seed)).model) for seed in (1, 2))
        except VitspecError:  # the caller warns of each tensor that it gets no answer for
            return {}
        names = first.tensors.keys() & second.tensors.keys()
        return {name: (first.tensors[name], second.tensors[name]) for name in names}

    def drawn_numbers(self) -> list[str]:
        """List the attributes that hold plain Python numbers, and differ between two small builds."""
        case = self.implementation.canonical()
        first, second = (plain_numbers(self.implementation.build(replace(case, seed=seed)).model) for seed in (1, 2))
        return [name for name in first if first[name] != second.get(name)]

    def outside_tensors(
        self, weights: Weights, held: Collection[str], images: Tensor, replacements: Mapping[Key, Tensor] | None = None
    ) -> tuple[dict[Key, OutsideTensor], Outputs]:
        """Return the tensors that a call reads, other than those in `held` and those it computes, and its outputs.

        It runs in the model's own dtype. It gets the first image alone, if it takes one.
        """
        crashes = []
        for batch in (images[:1], images):
            try:
                return self._watched(weights, held, batch, replacements or {})
            except Crash as crash:
                crashes.append(crash)
        raise Unrecovered(f"Cannot run {self.label} ({self.request.name}). {crashes[0]}{line_of(crashes[0].location)}")

    def _watched(
        self, weights: Weights, held: Collection[str], images: Tensor, replacements: Mapping[Key, Tensor]
    ) -> tuple[dict[Key, OutsideTensor], Outputs]:
        case = ModelCase(self.case.built, self.case.settings, self.case.seed)  # without the draws that recovery kept
        tensors = case.contents.tensors
        own = {name: weights[name].to(tensor) for name, tensor in tensors.items()}
        run = Run(images, f"on a batch of {len(images)}", own, grad=False)
        with case.threads(), case.session(run) as session:
            # A table may be drawn at the first call. What each call draws, such as a mask, is made alike.
            session.call()
            seed_generators(0)
            named = ModelContents(case.built.model).tensors
            given = session.images()
            watcher = OutsideWatcher([given, *(tensors[name] for name in held)], named, replacements)
            with unwinding(), watcher:
                outputs = session.call(given)
        return watcher.found, outputs

    def computed_buffers(self) -> frozenset[str]:
        """Name the buffers that the constructor computes: no seed changes them."""
        computed = set()
        for name, (first, second) in self._built_twice().items():
            # One that holds a single number throughout is only waiting to be filled, as are the statistics of a norm.
            if not differ(first, second) and len(first.unique()) > 1:
                computed.add(numberless(name))
        return frozenset(name for name in self.case.contents.tensors if numberless(name) in computed)

    def recover(self, as_cores: frozenset[str] = frozenset()) -> Recovered:
        """Read the model whole. `as_cores` are the paths of the branches to take for cores, even if they are known."""
        found = self._recovered(as_cores)
        if not self.case.is_small:
            release_memory()
        return found

    def read_past_faults(self) -> None:
        """From now on take each branch for a core at whose fault `recover` has failed."""
        faults = self._in_part.deviations if self._in_part else []
        self._waivers = {fault.clause: "to be compared" for fault in faults}

    def constructed(self) -> Weights:
        """Return the model's initial values. It still has them, since a checkpoint is only ever swapped in."""
        return {name: tensor.detach().cpu() for name, tensor in self.case.contents.tensors.items()}

    def draw(self, seed: int) -> Weights:
        return dict(self.case.contents.draw(seed))

    def loaded(self, state: State, what: str) -> Weights:
        weights = loading.loaded(self.case.contents, state, what)
        if broken := loading.not_finite(self.case.contents, weights):
            raise VitspecError(f"{what}: {some(broken)} hold NaN or infinity. Use an earlier checkpoint.")
        return weights

    def state_of(self, weights: Weights) -> State:
        return loading.state_of(self.case.contents, weights)

    def as_folder(self, state: State) -> dict[str, bytes]:
        """Return the files that transformers saves of the model, if it held `state`."""
        if self.case.built.access.names:
            raise VitspecError(f"Only a part of {self.request.name} takes images. Name a .safetensors file to write.")
        weights = self.loaded(state, "The converted weights do not load into B")
        with unhurried(f"saving {self.request.name}"), self.case.contents.swapped_in(weights):
            return pretrained_files(self.case.built.model, self.request.settings.arguments)

    def images(self, count: int, salt: int) -> Tensor:
        return self.case.images(count, salt)

    def run(self, weights: Weights, images: Tensor, dtype: torch.dtype = torch.float64) -> Outputs:
        """Call the model on these weights. Dropout is left as it is, since one that is on in eval mode must show."""
        try:
            with self._session(weights, images, dtype) as session:
                return session.call()
        except Crash as crash:
            raise Unrecovered(
                f"Cannot run {self.label} ({self.request.name}) in {dtype_name(dtype)}. "
                f"{crash}{line_of(crash.location)}"
            ) from None

    def run_somehow(self, weights: Weights, images: Tensor) -> Returned:
        """Run a batch in float64 if it can. Quantised kernels take only float32, and a traced model only one image."""
        first: Exception | None = None
        for is_batched, dtype in product((True, False), dict.fromkeys((torch.float64, self.case.contents.like.dtype))):
            batches = [images] if is_batched else images.split(1)
            try:
                runs = [self.run(weights, batch, dtype) for batch in batches]
            except (Unrecovered, Unverified) as problem:
                first = first or problem
                continue
            outputs = {}
            for name, output in runs[0].items():
                if output.is_floating_point():
                    outputs[name] = torch.cat([torch.atleast_1d(returned[name]).double() for returned in runs])
            return Returned(outputs, dtype, str(first) if first else None)
        raise Unrecovered(str(first))

    def roles_in_part(self) -> Roles:
        """Return what was read of a model for which `recover` has failed."""
        return _roles(self._in_part.recovery) if self._in_part else Roles(PartList(), {}, {})

    def streams_in_part(self, weights: Weights, image: Tensor) -> Outputs:
        """Return the stream [tokens, width] after each part that was read, once `recover` has failed."""
        if self._in_part is None:
            return {}
        views = {name: view for name, view in self._in_part.recovery.stages.items() if not name.endswith(".maps")}
        with torch.no_grad(), self.case.threads():
            found = replayed(self._in_part, views.values(), cast(weights, torch.float64), image)
        return {name: found[view] for name, view in views.items()}

    def nearest(
        self, weights: Weights, images: Tensor, dtype: torch.dtype, streams: Outputs, enough: Mapping[str, float]
    ) -> dict[str, NearestTensor]:
        """Find where the model comes nearest to each of another's streams."""
        if self._untranslated:  # torch sees nothing of what it computes
            return dict.fromkeys(streams, NearestTensor())
        with self._session(weights, images, dtype) as session:
            return nearest(session.call, streams, enough)

    def replacing(
        self, weights: Weights, images: Tensor, found: Mapping[str, NearestTensor], given: Outputs
    ) -> list[tuple[Outputs, Outputs]]:
        """Run each image with the given streams in place of its own. Return the outputs and the streams that arrive."""
        runs = []
        for number, image in enumerate(images.split(1)):
            with self._session(weights, image, torch.float64) as session:
                streams = {name: batch[number] for name, batch in given.items()}
                runs.append(replacing(session.call, found, streams))
        return runs

    @contextmanager
    def _session(self, weights: Weights, images: Tensor, dtype: torch.dtype) -> Iterator[Session]:
        """Open a session without gradients: in float64, or else with each tensor in its own dtype."""
        run = Run(
            images, f"on a batch of {len(images)}", weights, dtype, grad=False, mean_dropout=False, draws=self._draws
        )
        if dtype is not torch.float64:
            own = {name: weights[name].to(tensor.dtype) for name, tensor in self.case.contents.tensors.items()}
            run = replace(run, weights=own, dtype=None)
        with self.case.threads(), self.case.session(run) as session, session.computing():
            yield session

    def _recovered(self, as_cores: frozenset[str]) -> Recovered:
        fixed = cast(self._untrained, torch.float64)
        traced = ModelCase(self.case.built, self.case.settings, self.case.seed, rules=load_rules(), fixed_weights=fixed)
        waivers = {**traced.settings.waivers, **self._waivers}
        traced = replace(traced, as_cores=as_cores, settings=replace(traced.settings, waivers=waivers))
        opening = f"The architecture of {self.label} ({self.request.name}) was not recovered."
        if missing := self._untranslated:
            raise Unrecovered(f"{opening} {missing.what} is not translated.")
        try:
            with traced.threads():
                traced.study(first_trace)
                assert traced.with_cores  # which raises unless it was read whole
        except Crash as crash:
            raise Unrecovered(f"{opening} {crash}{line_of(crash.location)}") from None
        except Unverified as unverified:
            self._in_part = traced if traced.studied(recovered) else None
            raise Unrecovered(f"{opening} {_why_not_whole(traced, unverified.outcome)}") from None
        self._draws = traced.draws
        # A loss is of the whole batch, and follows from the prediction.
        recovery, returned = traced.recovery, traced.trace.outputs
        outputs = {name: binding for name, binding in recovery.outputs.items() if not is_loss(returned[name])}
        return Recovered(
            **vars(_roles(recovery)),
            outputs=outputs,
            findings=tuple(traced.deviations),
            tokens={name: view.shape[-2] for name, view in recovery.stages.items()},
            limits=frozenset(limit.variant for limit in recovery.measured(MeasuredLimit)),
        )

    def other_route(self) -> str | None:
        """Say under which condition the model, in eval mode, leaves the route that was compared, if it ever does."""
        fixed = cast(self._untrained, torch.float64)
        case = ModelCase(
            self.case.built, self.case.settings, self.case.seed, known_draws=self._draws, fixed_weights=fixed
        )
        with case.threads():
            departure = routes_in_eval_mode(case).departure
        if departure is None:
            return None
        does = "crashes" if departure.crash else "computes another function"
        return f"{self.label} {does} {departure.condition}.{line_of(departure.location)}"


def _why_not_whole(model: ModelCase, outcome: NotLookedAt) -> str:
    """Tell of the fault that the reference cannot express, if that is what stands in the way."""
    if outcome.because not in (None, "shape.output"):
        for fault in model.deviations:
            if fault.clause == outcome.because:
                return f"{fault.clause}: {fault.seen} {fault.expected}{line_of(fault.location)}"
    return f"{outcome.reason}{line_of(outcome.location)}"


def _roles(recovery: Recovery) -> Roles:
    return Roles(recovery.with_cores, dict(recovery.weights), dict(recovery.sites))


def only_a_layer(request: Request) -> VitspecError:
    return VitspecError(
        f"{request.name} is one layer. It can be checked, and compared on drawn weights, but weights are ported only "
        "between whole models. Name the model that it is a part of."
    )
