"""A Flax or Equinox model as a torch module: traced by JAX for each kind of input, and run by torch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn

from vitspec.errors import VitspecError
from vitspec.frameworks import proof
from vitspec.frameworks.arrays import as_tensor, in_float64, is_computed
from vitspec.frameworks.jax import checkpoints
from vitspec.frameworks.jax.jaxprs import JaxValue, TranslatedJaxpr, translate
from vitspec.frameworks.jax.libraries import Arrays, Equinox, Library, Linen, ModelCall, keys_for, library_of
from vitspec.frameworks.jax.primitives import OutOfRange
from vitspec.frameworks.jax.proving import prove
from vitspec.frameworks.registry import is_foreign
from vitspec.frameworks.translation import (
    BuildOrder,
    Convention,
    Traits,
    Translation,
    Untranslated,
    known_convention,
    translation_of,
    under_its_convention,
)
from vitspec.locations import raised_at
from vitspec.naming import dtype_name

_BATCHED = (Convention(channels_last=True), Convention(channels_last=False))
_SINGLE = (Convention(channels_last=False, one_image=True), Convention(channels_last=True, one_image=True))
_READS_A_VALUE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)  # which only a true run can give it


@dataclass(frozen=True)
class _TracedCall:
    """The model's call for one shape, set of dtypes and mode."""

    closed: Any  # a jaxpr of the arrays, the images and a key
    output_tree: Any
    translated: TranslatedJaxpr


@dataclass(frozen=True)
class _FirstCall:
    """The model after a first call under one convention, which decides the variables of a linen module."""

    tensors: dict[str, Tensor]
    library: Library
    traced: _TracedCall


@contextmanager
def _on_the_cpu() -> Iterator[None]:
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@contextmanager
def _refusing_untraceable_code() -> Iterator[None]:
    try:
        yield
    except _READS_A_VALUE as error:
        what = f"Code that jax.jit cannot trace ({type(error).__name__})"
        raise Untranslated(what, raised_at(error)) from None


class JaxModel:
    """The ForeignModel of JAX. Its weights are tensors, and JAX sees only their shapes and dtypes."""

    def __init__(self, library: Library, weights: dict[str, Tensor], order: BuildOrder) -> None:
        self.library = library
        self.order = order
        self.kind = library.kind
        self.tensors = self._as_parameters(weights)
        self.traits = Traits(
            "JAX",
            {"training.state": "JAX traces a call as a pure function, so nothing that one keeps can be seen."},
            dtypes=(torch.float32, torch.bfloat16),
            takes_any_image=not weights,
            borrowed=order.is_given and bool(weights),
        )
        self._traced: dict[object, _TracedCall] = {}

    def attach(self, root: Translation) -> None:
        for path, attributes in self.library.attributes.items():
            root.mirror(path, attributes)
        for name, tensor in self.tensors.items():
            root.hold(name, tensor)

    def read_weights(self, path: Path) -> dict[str, Tensor] | None:
        with _on_the_cpu():
            return checkpoints.read_weights(path, self.library, self.tensors)

    def run(self, root: Translation, images: Tensor) -> Any:
        with _on_the_cpu(), _refusing_untraceable_code():
            traced = self._traced_for(root, images)
        given = [*self.tensors.values(), images]
        if images.dtype is torch.float64:
            given = [in_float64(tensor) for tensor in given]
        try:
            outputs = traced.translated.run(given)
        except (RuntimeError, TypeError, ValueError, IndexError) as crash:
            if isinstance(crash, OutOfRange | NotImplementedError) or "DefaultCPUAllocator" in str(crash):
                raise  # the model's slip, or a limit of torch's that the caller knows
            raise proof.crashed_alone("JAX", crash) from None
        return traced.output_tree.unflatten(outputs)

    def _traced_for(self, root: Translation, images: Tensor) -> _TracedCall:
        """Return the call for these images and the present mode, which is traced only if it is new."""
        training = all(module.training for module in root.modules())  # JAX takes one mode for the whole model
        dtypes = [tensor.dtype for tensor in self.tensors.values()]
        signature = (images.shape, images.dtype, *dtypes)
        if root.is_unfinished:
            self._traced[signature, False] = self._first_call(root, images)
        if (signature, training) not in self._traced:
            convention = known_convention(self.order, self.kind)
            assert convention is not None
            self._traced[signature, training] = self._trace(convention, self.tensors, images, training)
        return self._traced[signature, training]

    def _first_call(self, root: Translation, images: Tensor) -> _TracedCall:
        """Find out how the model takes its images, in eval mode. A linen module makes its variables now."""

        @_refusing_untraceable_code()
        def attempt(convention: Convention) -> _FirstCall:
            tensors = self.tensors or self._initialised(images, convention)
            # The library is copied, since the next attempt may give it other variables.
            return _FirstCall(tensors, copy(self.library), self._trace(convention, tensors, images, training=False))

        def is_plausible(convention: Convention, call: _FirstCall) -> bool:
            return _reads_images_as_meant(call.traced.closed, convention, images)

        conventions = (*_SINGLE, *_BATCHED) if self.library.takes_one_image else (*_BATCHED, *_SINGLE)
        first = under_its_convention(self.order, self.kind, conventions, attempt, is_plausible)
        self.tensors = first.tensors
        self.library = first.library
        if not self.tensors:
            raise VitspecError(f"{self.kind.__name__} has no parameters, so it is not a ViT. Name the model itself.")
        if isinstance(self.library, Equinox):
            for name in _frozen_tables(first.traced.closed, self.tensors):
                self.tensors[name] = self.tensors[name].detach()
        self.attach(root)
        return first.traced

    def _initialised(self, images: Tensor, convention: Convention) -> dict[str, Tensor]:
        """Return the tensors that a linen module makes for such images. The other libraries make none in a call."""
        library = self.library
        if not isinstance(library, Linen):
            return {}
        batch = 1 if convention.one_image else len(images)
        blank = np.zeros((batch, *images.shape[1:]), np.float32)
        if convention.channels_last:
            blank = np.moveaxis(blank, 1, -1)
        if convention.one_image:
            blank = blank[0]

        def make(key: Any) -> Arrays:
            return library.init(ModelCall(self.order, training=False), jax.numpy.asarray(blank), key)

        return self._as_parameters(_first_weights(make, self.order))

    def _as_parameters(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tensors = dict(weights)
        for name, tensor in weights.items():
            if name in self.library.trainable and tensor.is_floating_point():
                tensors[name] = nn.Parameter(tensor)
        return tensors

    def _trace(
        self, convention: Convention, tensors: Mapping[str, Tensor], images: Tensor, training: bool
    ) -> _TracedCall:
        """Trace the model as a function of its arrays, a batch with the channels first, and a key, and translate it."""
        call = ModelCall(self.order, training)

        def apply(arrays: list[Any], given: Any, key: Any) -> Any:
            return self.library.apply(dict(zip(tensors, arrays, strict=True)), call, given, key)

        def traced_by_vitspec(arrays: list[Any], batch: Any, key: Any) -> Any:  # `place_of` looks for this name
            if convention.channels_last:
                batch = jax.numpy.moveaxis(batch, 1, -1)
            if convention.one_image:
                return jax.vmap(apply, (None, 0, 0))(arrays, batch, jax.random.split(key, len(batch)))
            return apply(arrays, batch, key)

        def jaxpr_and_shapes(x64: bool) -> tuple[Any, Any]:
            arrays = [_abstract(tensor, x64) for tensor in tensors.values()]
            batch = _abstract(images, x64)
            with jax.enable_x64(x64):
                key = jax.eval_shape(jax.random.key, 0)
                return jax.make_jaxpr(traced_by_vitspec, return_shape=True)(arrays, batch, key)

        wide = images.dtype is torch.float64
        x64 = wide
        try:
            closed, shapes = jaxpr_and_shapes(x64)
        except (TypeError, ValueError):
            if not wide:
                raise
            x64 = False  # it insists on float32, as a loop's carry may
            closed, shapes = jaxpr_and_shapes(x64)
        translated = proof.unwatched(lambda: self._translate_and_prove(closed, tensors, wide, x64))
        return _TracedCall(closed, jax.tree.structure(shapes), translated)

    def _translate_and_prove(
        self, closed: Any, tensors: Mapping[str, Tensor], wide: bool, x64: bool
    ) -> TranslatedJaxpr:
        """Translate a call. One in float64 is proved if it uses a primitive in a form that no earlier proof had."""
        weights = [JaxValue() for _ in tensors]
        images, key = JaxValue(), JaxValue(is_fresh_key=True)
        with _on_the_cpu(), jax.enable_x64(x64):
            translated = translate(closed, [*weights, images, key], wide)
            proven = self.order.memory.setdefault((self.kind, "proven"), set())
            if wide and not translated.forms <= proven:
                prove(closed, tensors)
                proven.update(translated.forms)
        return translated


def source_of(model: Any, order: BuildOrder) -> JaxModel:
    library = library_of(model)
    order.check_size(sum(int(np.size(array)) for array in library.arrays.values()))
    return JaxModel(library, {name: as_tensor(array) for name, array in library.arrays.items()}, order)


@_on_the_cpu()
def with_keys(assemble: Callable[..., Any], arguments: list[str], order: BuildOrder) -> Any:
    """Call a constructor whose `arguments` take random keys, and return its model as a torch module.

    What is no foreign model is returned as it is.
    """
    built: Any = None

    def make(key: Any) -> Arrays:
        nonlocal built
        # What does not depend on the key stays a true array, since it may be kept in a cache or a closure.
        with jax.ensure_compile_time_eval():
            built = assemble(**keys_for(arguments, key))
        if not is_foreign(built):
            return {}
        built = library_of(built)
        return built.arrays

    weights = _first_weights(make, order)
    if isinstance(built, Library):
        return translation_of(JaxModel(built, weights, order))
    return built


def _first_weights(make: Callable[[Any], Arrays], order: BuildOrder) -> dict[str, Tensor]:
    """Return the arrays that `make` draws from a key, as tensors.

    XLA compiles each initialiser anew at each size, which is slow. So unless the order is for the exact weights, `make`
    is only traced, and torch draws the numbers by its translation.
    """
    names: list[str] = []

    def traced_by_vitspec(key: Any) -> list[Any]:  # `place_of` looks for this name
        arrays = make(key)
        names[:] = arrays
        return list(arrays.values())

    key = jax.random.key(order.seed % 2**31)
    try:
        closed = jax.make_jaxpr(traced_by_vitspec)(key)
    except _READS_A_VALUE:
        closed = None
    if closed is not None:
        order.check_size(sum(array.size for array in closed.out_avals))
        if not order.exact:
            with suppress(Untranslated):
                drawn = proof.unwatched(lambda: _drawn_by_torch(closed))
                return dict(zip(names, drawn, strict=True))
    return {name: as_tensor(array) for name, array in make(key).items()}


@torch.no_grad()
def _drawn_by_torch(closed: Any) -> list[Tensor]:
    tensors = translate(closed, [JaxValue(is_fresh_key=True)], wide=False).run([])
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _abstract(tensor: Tensor, x64: bool) -> Any:
    """Return a tensor's shape and dtype for JAX, which has 64 bits only if `x64`."""
    name = dtype_name(tensor.dtype)
    if not x64:
        name = name.replace("64", "32")
    return jax.ShapeDtypeStruct(tuple(tensor.shape), jax.numpy.dtype(name))


def _reads_images_as_meant(closed: Any, convention: Convention, images: Tensor) -> bool:
    """Return whether a call that could be traced has taken each axis of the images for what it is."""
    if convention.one_image:
        # A model that wants a batch takes the first axis of a single image for one, and keeps it in its output.
        first_side = images.shape[2] if convention.channels_last else images.shape[1]
        for output in closed.out_avals:
            if output.ndim > 2 and output.shape[1] == first_side:
                return False
    # A convolution takes any axis for the channels. The first tells which, if it comes before any other product.
    for equation in closed.jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            break
        if equation.primitive.name == "conv_general_dilated":
            channel_axis = equation.params["dimension_numbers"].lhs_spec[1]
            return equation.invars[0].aval.shape[channel_axis] == images.shape[1]
    return True


def _frozen_tables(closed: Any, tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the computed tables that go through `stop_gradient` before every use.

    Equinox has no buffers, so that is how a model keeps a table from training.
    """
    readers: dict[int, set[str]] = {}  # the primitives that read each variable, by its id
    for equation in closed.jaxpr.eqns:
        for atom in equation.invars:
            readers.setdefault(id(atom), set()).add(equation.primitive.name)
    names = []
    for (name, tensor), variable in zip(tensors.items(), closed.jaxpr.invars, strict=False):
        if readers.get(id(variable)) == {"stop_gradient"} and is_computed(tensor):
            names.append(name)
    return names
