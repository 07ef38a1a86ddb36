"""A Flax or Equinox model as a torch module: traced by JAX for each input, and run by torch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn

from vitspec.errors import VitspecError, one_line
from vitspec.frameworks import proof
from vitspec.frameworks.arrays import as_tensor
from vitspec.frameworks.calling import Convention, under_its_convention
from vitspec.frameworks.constants import is_computed
from vitspec.frameworks.jax import checkpoints
from vitspec.frameworks.jax.building import first_weights
from vitspec.frameworks.jax.indexing import OutOfRange
from vitspec.frameworks.jax.libraries import Arrays, Call, Equinox, Library, Linen, keys_for, library_of
from vitspec.frameworks.jax.program import Program, Slot
from vitspec.frameworks.jax.proving import prove
from vitspec.frameworks.registry import is_foreign
from vitspec.frameworks.translation import Order, Traits, Translation, Untranslated, translation_of
from vitspec.locations import raised_at, where
from vitspec.naming import dtype_name

_BATCHED = (Convention(True), Convention(False))
_SINGLE = (Convention(False, one_image=True), Convention(True, one_image=True))


@dataclass(frozen=True)
class Traced:
    closed: Any  # of the arrays, the images and a key
    outputs: Any  # their tree
    program: Program


@contextmanager
def _on_the_cpu() -> Iterator[None]:
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@contextmanager
def _traceable() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        what = f"Code that jax.jit cannot trace ({type(error).__name__})"
        raise Untranslated(what, raised_at(error)) from None


@_on_the_cpu()
def with_keys(assemble: Callable[..., Any], arguments: list[str], order: Order) -> Any:
    """Call a constructor that takes keys."""
    built: list[Any] = []

    def make(key: Any) -> Arrays:
        # What does not depend on the key stays a true array, since it may be kept in a cache or a closure.
        with jax.ensure_compile_time_eval():
            model = assemble(**keys_for(arguments, key))
        built[:] = [library_of(model) if is_foreign(model) else model]
        return built[0].arrays if is_foreign(model) else {}

    weights = first_weights(make, order)
    return translation_of(JaxModel(built[0], weights, order)) if isinstance(built[0], Library) else built[0]


def source_of(model: Any, order: Order) -> "JaxModel":
    library = library_of(model)
    order.check_size(sum(np.size(one) for one in library.arrays.values()))
    return JaxModel(library, {name: as_tensor(one) for name, one in library.arrays.items()}, order)


class JaxModel:
    def __init__(self, library: Library, weights: dict[str, Tensor], order: Order) -> None:
        self.library, self.order, self.kind = library, order, library.kind
        self.tensors = self._as_parameters(weights)
        self.traits = Traits(
            "JAX",
            {"training.state": "JAX traces a call as a pure function, so nothing that one keeps can be seen."},
            dtypes=(torch.float32, torch.bfloat16),
            takes_any_image=not weights,
            borrowed=order.is_given and bool(weights),
        )
        self._traced: dict[object, Traced] = {}

    def attach(self, root: Translation) -> None:
        for path, numbers in self.library.numbers.items():
            root.mirror(path, numbers)
        for name, tensor in self.tensors.items():
            root.hold(name, tensor)

    def read_weights(self, path: Path) -> dict[str, Tensor] | None:
        with _on_the_cpu():
            return checkpoints.read_weights(path, self.library, self.tensors)

    def run(self, root: Translation, images: Tensor) -> Any:
        # JAX takes one mode for the whole model.
        training = all(module.training for module in root.modules())
        kinds = images.shape, *(one.dtype for one in (images, *self.tensors.values()))
        key = kinds, training
        with _on_the_cpu(), _traceable():
            if root.is_unfinished:
                self._traced[kinds, False] = self._first(root, images)
            if key not in self._traced:
                self._traced[key] = self._trace(images, training)
        traced, given = self._traced[key], [*self.tensors.values(), images]
        if traced.program.wide:
            given = [one.double() if one.is_floating_point() else one for one in given]
        try:
            outputs = traced.program.run(given)
        except (RuntimeError, TypeError, ValueError, IndexError) as crash:
            if isinstance(crash, OutOfRange | NotImplementedError) or "DefaultCPUAllocator" in str(crash):
                raise  # the model's slip, or a limit of torch's that the caller knows
            raise proof.mistranslated("JAX", f"only it raises {one_line(crash)}{where(crash)}") from None
        return traced.outputs.unflatten(outputs)

    def _first(self, root: Translation, images: Tensor) -> Traced:
        """Find out how the model takes its images. A linen module makes its variables now."""
        library, is_lazy = self.library, not self.tensors
        conventions = (*_SINGLE, *_BATCHED) if library.takes_one_image else (*_BATCHED, *_SINGLE)

        @_traceable()
        def attempt(convention: Convention) -> tuple[dict[str, Tensor], Library, Traced]:
            tensors = self._initialised(images, convention) if is_lazy else self.tensors
            return tensors, copy(library), self._trace_as(convention, tensors, images, False)

        def is_plausible(convention: Convention, result: tuple[Any, Any, Traced]) -> bool:
            closed, leading = result[2].closed, images.shape[2 if convention.channels_last else 1]
            # A model that wants a batch takes the first axis of a single image for one.
            keeps_it = convention.one_image and any(
                one.shape[1:2] == (leading,) for one in closed.out_avals if one.ndim > 2
            )
            return not keeps_it and _channels_read(closed) in (None, images.shape[1])

        self.tensors, self.library, traced = under_its_convention(
            self.order, self.kind, conventions, attempt, is_plausible
        )
        if not self.tensors:
            raise VitspecError(f"{self.kind.__name__} has no parameters, so it is not a ViT. Name the model itself.")
        for name in _frozen_tables(traced.closed, self.tensors) if isinstance(library, Equinox) else ():
            self.tensors[name] = self.tensors[name].detach()
        self.attach(root)
        return traced

    @property
    def _convention(self) -> Convention | None:
        return self.order.memory.get((self.kind, self.order.names))

    def _initialised(self, images: Tensor, convention: Convention) -> dict[str, Tensor]:
        library = self.library
        if not isinstance(library, Linen):
            return {}
        blank = np.zeros((1, *images.shape[1:]) if convention.one_image else images.shape, np.float32)
        blank = np.moveaxis(blank, 1, -1) if convention.channels_last else blank

        def make(key: Any) -> Arrays:
            return library.init(
                Call(self.order, False), jax.numpy.asarray(blank[0] if convention.one_image else blank), key
            )

        return self._as_parameters(first_weights(make, self.order))

    def _as_parameters(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        trainable = self.library.trainable
        return {
            name: nn.Parameter(one) if name in trainable and one.is_floating_point() else one
            for name, one in weights.items()
        }

    def _trace(self, images: Tensor, training: bool) -> Traced:
        assert self._convention is not None
        return self._trace_as(self._convention, self.tensors, images, training)

    def _trace_as(
        self, convention: Convention, tensors: Mapping[str, Tensor], images: Tensor, training: bool
    ) -> Traced:
        call, wide = Call(self.order, training), images.dtype is torch.float64

        def one_call(arrays: list[Any], given: Any, key: Any) -> Any:
            return self.library.apply(dict(zip(tensors, arrays, strict=True)), call, given, key)

        def traced_by_vitspec(arrays: list[Any], batch: Any, key: Any) -> Any:
            given = jax.numpy.moveaxis(batch, 1, -1) if convention.channels_last else batch
            if convention.one_image:
                return jax.vmap(one_call, (None, 0, 0))(arrays, given, jax.random.split(key, len(given)))
            return one_call(arrays, given, key)

        def traced_with(x64: bool) -> tuple[Any, Any]:
            arrays = [_abstract(one, x64) for one in (*tensors.values(), images)]
            with jax.enable_x64(x64):
                return jax.make_jaxpr(traced_by_vitspec, return_shape=True)(arrays[:-1], arrays[-1], _key())

        try:
            x64, (closed, shapes) = wide, traced_with(wide)
        except (TypeError, ValueError):
            if not wide:
                raise
            x64, (closed, shapes) = False, traced_with(False)  # it insists on float32, as a loop's carry may

        def translated() -> Program:
            with _on_the_cpu(), jax.enable_x64(x64):
                program = Program(closed, [*(Slot() for _ in range(len(tensors) + 1)), Slot(is_fresh=True)], wide)
                proven = self.order.memory.setdefault((self.kind, "proven"), set())
                if wide and not program.forms <= proven:
                    prove(closed, tensors)
                    proven |= program.forms
                return program

        return Traced(closed, jax.tree.structure(shapes), proof.unwatched(translated))


def _key() -> Any:
    return jax.eval_shape(jax.random.key, 0)


def _abstract(tensor: Tensor, x64: bool) -> Any:
    name = dtype_name(tensor.dtype)
    return jax.ShapeDtypeStruct(tuple(tensor.shape), jax.numpy.dtype(name if x64 else name.replace("64", "32")))


def _channels_read(closed: Any) -> int | None:
    """By the first convolution, if that comes before any other product. It takes any axis for the channels."""
    for equation in closed.jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            break
        if equation.primitive.name == "conv_general_dilated":
            return equation.invars[0].aval.shape[equation.params["dimension_numbers"].lhs_spec[1]]
    return None


def _frozen_tables(closed: Any, tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """Equinox has no buffers. A table that is not to train goes through `stop_gradient` before every use."""
    for (name, tensor), var in zip(tensors.items(), closed.jaxpr.invars, strict=False):
        uses = {one.primitive.name for one in closed.jaxpr.eqns if any(atom is var for atom in one.invars)}
        if uses == {"stop_gradient"} and is_computed(tensor):
            yield name
