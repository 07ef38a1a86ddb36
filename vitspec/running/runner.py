"""The one way in which a model is run. A `Run` says what to do, and a `Runner` does it and leaves no mark.

    runner = Runner(ModelContents(model), settings)
    run = Run(images, weights=runner.contents.draw(seed=0), dtype=torch.float64)
    with runner.session(run) as session:
        outputs = session.call()
        trace = session.trace()

Calls within one session share the model's state, so a later one can see what an earlier one has cached.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from vitspec.compat import eager
from vitspec.config.settings import Settings
from vitspec.numerics import Outputs
from vitspec.results import Location
from vitspec.running.guard import guarded, seed_generators
from vitspec.torch_private import Operator
from vitspec.tracing.drawn_weights import cast
from vitspec.tracing.draws import RecordedDraw, SameDraw
from vitspec.tracing.epsilons import OwnEpsilons
from vitspec.tracing.graph import Node, Trace
from vitspec.tracing.lines import followed
from vitspec.tracing.outputs import tensors
from vitspec.tracing.promotion import Float64
from vitspec.tracing.routes import Lister, Route
from vitspec.tracing.watcher import noticing
from vitspec.tracing.weights import ModelContents

Seen = TypeVar("Seen")


@dataclass(frozen=True, eq=False)
class Run:
    """One way to call a model. The defaults are those of its user: its own weights and dtype, in eval mode."""

    images: Tensor
    when: str = ""  # completes "The model crashes ...", as in "on a batch of 2"
    weights: Mapping[str, Tensor] | None = None  # swapped in for its own
    dtype: torch.dtype | None = None  # of those weights and of the images. In float64, every cast is left out too
    autocast: torch.dtype | None = None
    device: str = "cpu"  # for swapped-in weights. With its own, the model stays where it is
    train: bool = False
    eval_modules: Collection[str] = ()  # the paths of the modules that stay in eval mode all the same
    grad: bool = True
    inference: bool = False  # under inference_mode
    mean_dropout: bool = True  # in float64, a dropout mask is replaced by its mean
    draws: Sequence[RecordedDraw] | None = None  # that every image gets, in a model that masks patches at random
    epsilons: OwnEpsilons | None = None  # to take in float64 or in a trace, where the model chooses them by dtype
    seed: int | None = None  # of all random generators; by default the runner's
    is_followed: bool = True  # the lines that it runs are logged
    is_first_look: bool = False  # the model's own `eval()` is not called, and it keeps layers made on first use


@dataclass(frozen=True)
class Runner:
    """Runs one model under the limits of the settings, and leaves the model and the process as it found them."""

    contents: ModelContents
    settings: Settings
    seed: int = 0

    @contextmanager
    def session(self, run: Run, doing: str = "the forward pass") -> Iterator["Session"]:
        """Set the model up for a run, under the guard, and undo all of it afterwards.

        Whatever the model raises is passed on. `doing` opens the sentence if it meets a limit.
        """
        weights = run.weights
        if weights is not None and run.dtype is not None:
            weights = cast(weights, run.dtype)
        with ExitStack() as stack:
            stack.enter_context(guarded(self.settings, doing))
            stack.enter_context(self.contents.swapped_in(weights, run.train, run.device, run.is_first_look))
            for path in run.eval_modules:
                self.contents.modules[path].training = False
            seed_generators(self.seed if run.seed is None else run.seed)
            stack.enter_context(torch.enable_grad())
            if run.draws:
                stack.enter_context(SameDraw(run.draws))
            yield Session(self, run)


class Session:
    """A model that is set up for a run, and can be called or traced any number of times."""

    def __init__(self, runner: Runner, run: Run) -> None:
        self.runner, self.run = runner, run
        self._is_computing = False

    def go_on_with(self, run: Run) -> None:
        """Take the images and the modes of another run from here on. The weights and all that is cached stay."""
        if run.train != self.run.train:
            self.runner.contents.set_mode(run.train)
        self.run = replace(run, epsilons=self.run.epsilons, is_followed=self.run.is_followed)

    def images(self) -> Tensor:
        """Copy the run's images, since a model may write to them, in the dtype and on the device of the run."""
        if self.run.dtype is None:
            return self.run.images.to(self.runner.contents.like, copy=True)
        return self.run.images.to(self.run.device, self.run.dtype, copy=True)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Switch on the run's grad mode and its float64. `call` does so by itself."""
        if self._is_computing:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(self._grad_mode())
            if self.run.dtype is torch.float64:
                stack.enter_context(Float64(self.run.mean_dropout, self.run.epsilons).running())
            self._is_computing = True
            try:
                yield
            finally:
                self._is_computing = False

    def _grad_mode(self) -> AbstractContextManager[Any]:
        return torch.inference_mode() if self.run.inference else torch.set_grad_enabled(self.run.grad)

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.run.autocast is None:
            return nullcontext()
        return torch.autocast(torch.device(self.run.device).type, self.run.autocast)

    def _following(self) -> AbstractContextManager[None]:
        return followed() if self.run.is_followed else nullcontext()

    def call(self, images: Tensor | None = None) -> Outputs:
        """Call the model on the run's images, or on these very ones, and return its tensors by name."""
        contents = self.runner.contents
        given = self.images() if images is None else images
        with self.computing(), eager(), self._autocast(), self._following():
            return tensors(contents.forward(contents.model, given))

    def watch(
        self, notice: Callable[[Operator, Any, Any], Seen | None], images: Tensor | None = None
    ) -> tuple[Outputs, list[tuple[Seen, Location | None]]]:
        """Call the model and show `notice` each operator. Return the outputs, and what it noticed at which line."""
        given = self.images() if images is None else images
        with self.computing(), noticing(notice) as seen:
            return self.call(given), seen

    def backward(self, terms: Iterable[Tensor]) -> None:
        """Run the backward pass of a sum of scalars, as far as any of them has a graph.

        It runs in the modes of the forward pass, since a checkpointed block runs forwards again there.
        """
        connected = [term for term in terms if term.requires_grad]
        if connected:
            with self.computing():
                torch.stack(connected).sum().backward()

    def gradients(self) -> Outputs:
        """Return the gradient of each of the model's tensors that has one by now."""
        held = self.runner.contents.tensors
        return {name: tensor.grad for name, tensor in held.items() if tensor.is_leaf and tensor.grad is not None}

    def route(self, lister: Lister) -> Route:
        """List the route of a call."""
        given = self.images()
        with self.computing():
            return lister.listing(self.call, given, self.runner.contents.tensors)

    def trace(self, split: bool = False, nodes: list[Node] | None = None, as_it_runs: bool = False) -> Trace:
        """Record the operators of a call: in float64, or with `as_it_runs` in the run's own dtypes and kernels.

        With `split`, biases and gains get operators of their own. The operators are added to `nodes` as they run, so
        that the caller has those before a crash too.
        """
        run = self.run
        is_wide = run.dtype is torch.float64 or not as_it_runs
        images = run.images if is_wide else self.images()
        if as_it_runs and run.grad and not run.inference:  # so that only a cut in the graph leaves a tensor without
            images = images.detach().requires_grad_()
        with self._grad_mode(), self._autocast(), self._following():
            return self.runner.contents.trace(
                images,
                mean_dropout=run.mean_dropout,
                epsilons=run.epsilons,
                split=split,
                most_gb=self.runner.settings.memory_limit,
                nodes=nodes,
                widens=is_wide,
            )
