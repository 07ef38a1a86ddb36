"""Call a constructor: seeded, guarded, and stopped before it outgrows the memory limit."""

import math
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from vitspec.config.settings import Settings
from vitspec.errors import OverLimit, VitspecError
from vitspec.frameworks import registry
from vitspec.frameworks.translation import BuildOrder, traits_of
from vitspec.guarding.hooks import watched
from vitspec.implementations.access import Access, Call, plain_call
from vitspec.implementations.arguments.signature import ConstructorSignature, Values
from vitspec.implementations.copies.copying import Copier
from vitspec.implementations.running.remote_code import remote_code_refused
from vitspec.implementations.running.scaffold import Scaffold
from vitspec.implementations.running.unset import FreshMemoryAsZeros, Unset, fresh_memory_as_nan, holding_nan, settle
from vitspec.running.guard import guarded, seed_generators
from vitspec.tracing.lines import followed

# The model's own weights, one set of float64 gradients, and activations. ViT-L/16 at 224 pixels takes 19.
BYTES_PER_PARAMETER = 24
LARGE_MODEL = 5_000_000  # parameters, above which each further build is worth avoiding
_LEAST_STAND_IN = 2**16  # elements. Smaller tensors cost nothing, and are as the constructor makes them
_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full}


class ConstructorRefusal(Exception):
    """The constructor raised `error`. That may be about the size, so it is not yet a failure."""

    def __init__(self, call: str, error: Exception) -> None:
        super().__init__(call)
        self.call, self.error = call, error


class _TooLarge(BaseException):
    """Stops a constructor that outgrows the memory limit. It is no Exception, so that its handlers let it through."""


@dataclass(frozen=True)
class BuiltModel:
    """What a constructor has returned, with the way to call it on images."""

    model: nn.Module  # what is judged: all that was built, a part of it, or a layer in its scaffold
    borrowed: bool  # it existed before the call
    whole: nn.Module  # as the constructor returned it
    forward: Call = plain_call
    unset: tuple[Unset, ...] = ()  # what the constructor has allocated and not filled
    is_hollow: bool = False  # its large matrices hold no numbers, so it is run on shapes alone


def made_of(whole: nn.Module, access: Access, borrowed: bool) -> BuiltModel:
    """Find the part of a built model that is to be judged, and put a single layer into its scaffold."""
    traits = traits_of(whole)
    if traits:  # which makes the call in its own framework, and lays the images out for it
        return BuiltModel(whole, traits.borrowed, whole)
    module, method = access.find(whole)
    if access.harness:
        return BuiltModel(Scaffold(module, access.harness, partial(access.call, method=method)), borrowed, whole)
    return BuiltModel(module, borrowed, whole, partial(access.call_on_images, method=method))


class _Meter(TorchFunctionMode):
    """Counts parameters as they are registered, which is before they are filled.

    The meta device would allocate nothing, but it takes seconds to load and breaks constructors that call `.item()`.
    """

    def __init__(self, most: float, free: Container[int]) -> None:
        """The tensors at the addresses in `free` take no memory."""
        super().__init__()
        self.most, self.free, self.count = most, free, 0
        self.seen: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES and args and (kwargs or {}).get("device") != "meta":
            shape = args[0] if isinstance(args[0], tuple | list) else args
            if all(isinstance(length, int) for length in shape):
                self.check(math.prod(shape))
        return func(*args, **(kwargs or {}))

    def register(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and id(parameter) not in self.seen:
            self.seen.add(id(parameter))
            if not is_lazy(parameter) and parameter.data_ptr() not in self.free:
                self.count += parameter.numel()
            self.check(self.count)

    def check(self, count: int) -> None:
        if count > self.most:
            raise _TooLarge(count)


class _StandIns(TorchFunctionMode):
    """Builds a large model in little time and memory, for a run that asks only whether it works.

    Large matrices of one shape share one tensor, and what is done to initialise them is left out.
    That tensor is random, or with `hollow` never written, so that a model of any size takes no memory.
    """

    def __init__(self, hollow: bool = False) -> None:
        super().__init__()
        self.hollow = hollow
        self.shared: dict[tuple[object, ...], Tensor] = {}
        self.addresses: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        fills = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if fills and type(first) in (Tensor, torch.nn.Parameter) and first.data_ptr() in self.addresses:
            return first
        if func is not torch.empty:
            return func(*args, **kwargs)
        asked = func(*args, **kwargs | {"device": "meta"})
        if asked.ndim < 2 or asked.numel() < _LEAST_STAND_IN or not asked.is_floating_point():
            return func(*args, **kwargs)
        key = asked.shape, asked.dtype, kwargs.get("device")
        if key not in self.shared:
            if self.hollow:
                shared = torch.empty_like(asked, device=kwargs.get("device") or "cpu")
            else:
                bound = (asked.numel() / len(asked)) ** -0.5
                shared = func(*args, **kwargs).detach().uniform_(-bound, bound)
            self.shared[key] = shared
            self.addresses.add(shared.data_ptr())
        return self.shared[key].detach().requires_grad_(asked.requires_grad)


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if not is_lazy(parameter))


def construct(
    signature: ConstructorSignature,
    values: Values,
    seed: int,
    settings: Settings,
    quick: bool = False,
    exact: bool = False,
    hollow: bool = False,
) -> BuiltModel:
    """Build the model. What its constructor leaves unset is listed, and holds zeros.

    With `quick`, its large matrices are stand-ins, and with `hollow` they hold no numbers and may be of any size.
    Without `exact`, torch may draw another framework's weights.
    """
    build = partial(_construct, signature, values, seed, settings, quick, exact, hollow)
    if hollow:
        return replace(build(nullcontext()), is_hollow=True)
    marked = build(fresh_memory_as_nan())
    if marked.borrowed or not holding_nan(marked.whole):
        return marked
    zeros, call = FreshMemoryAsZeros(), signature.spell(values)
    made = build(zeros.running())

    @contextmanager
    def initialising() -> Iterator[None]:
        with guarded(settings, f"initialising {call}"), followed():
            seed_generators(seed)
            try:
                yield
            except VitspecError:
                raise
            except Exception as error:
                raise ConstructorRefusal(call, error) from None

    return replace(made, unset=settle(marked.whole, made.whole, zeros.lines, initialising))


def _construct(
    signature: ConstructorSignature,
    values: Values,
    seed: int,
    settings: Settings,
    quick: bool,
    exact: bool,
    hollow: bool,
    filling: AbstractContextManager[None],
) -> BuiltModel:
    """Call the constructor once. `filling` decides what the memory holds that it allocates."""
    call, access = signature.spell(values), signature.access
    check = partial(_check_count, call=call, settings=settings)
    order = BuildOrder(access.names, access.arguments, access.function, seed, exact, check, access.memory)

    def assemble(**keys: Any) -> Any:
        return signature.assemble({**{(name,): key for name, key in keys.items()}, **values})

    stand_ins = _StandIns(hollow)
    sharing = stand_ins if quick or hollow else nullcontext()
    meter = _Meter(_most_parameters(settings), stand_ins.addresses if hollow else ())
    try:
        with guarded(settings, f"building {call}"), register_module_parameter_registration_hook(meter.register), meter:
            seed_generators(seed)
            with filling, sharing, _without_remote_code(signature), followed():
                model = registry.build(signature.make, assemble, order)
    except _TooLarge as stop:
        raise _too_big(call, stop.args[0], settings) from None
    except VitspecError:
        raise
    except Exception as error:
        raise ConstructorRefusal(call, error) from None
    if not isinstance(model, nn.Module):
        raise VitspecError(f"{call} returned {type(model).__name__}, not a torch.nn.Module. Return the model alone.")
    if not traits_of(model) and next(access.find(model)[0].parameters(), None) is None:
        raise VitspecError(
            f"{call} has no parameters, so it is not a ViT and was not run. Name the model itself, and keep its "
            "layers in attributes or an nn.ModuleList."
        )
    if not hollow:
        check_size(model, call, settings)
    if any(not is_lazy(tensor) and tensor.is_inference() for tensor in (*model.parameters(), *model.buffers())):
        model = Copier().copy(model)  # tensors that were made under inference_mode can take part in no backward pass
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(seed % 2**63)  # for a scaffold
        made = made_of(model, access, borrowed=not meter.seen)
    if settings.offline:
        return replace(made, forward=partial(_call_offline, made.forward))
    return made


def _call_offline(forward: Call, model: nn.Module, images: Tensor) -> Any:
    """Keep a class that vitspec picked offline, under the settings of whichever run judges it."""
    with watched("the forward pass", offline=True):
        return forward(model, images)


def _without_remote_code(signature: ConstructorSignature) -> AbstractContextManager[None]:
    """Keep a class of transformers from loading the code that its config names. The user's own code may do so."""
    if str(getattr(signature.make, "__module__", "")).startswith("transformers."):
        return remote_code_refused()
    return nullcontext()


def check_size(model: nn.Module, call: str, settings: Settings) -> None:
    """Raise OverLimit if checking the model would take more memory than is allowed."""
    _check_count(parameter_count(model), call, settings)


def _check_count(count: int, call: str, settings: Settings) -> None:
    if count > _most_parameters(settings):
        raise _too_big(call, count, settings)


def _most_parameters(settings: Settings) -> float:
    return settings.memory_limit * 1e9 / BYTES_PER_PARAMETER


def _too_big(call: str, count: int, settings: Settings) -> OverLimit:
    return OverLimit(
        f"{call} is too big for the memory limit of {settings.memory_limit:g} GB: it has at least {count:,} "
        f"parameters, and checking takes about {BYTES_PER_PARAMETER} bytes for each. Raise the limit with "
        "--vit-memory-limit GB, or name a class or factory that takes its sizes as arguments."
    )
