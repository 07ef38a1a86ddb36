"""Between a state_dict and all the tensors of a model, which is itself left as it was."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from vitspec.checkpoints.quantised import is_float8
from vitspec.checkpoints.sets import State
from vitspec.errors import VitspecError, one_line
from vitspec.naming import some
from vitspec.torch_private import storage_id
from vitspec.tracing.drawn_weights import Weights
from vitspec.tracing.weights import ModelContents


def loaded(contents: ModelContents, state: State, what: str) -> Weights:
    """All the model's tensors after a strict load of `state`, in the precision of `state`.

    `what` opens the sentence of an error.
    """
    expected = contents.model.state_dict()
    resized = [
        f"{key} is {list(tensor.shape)}, not {list(expected[key].shape)}"
        for key, tensor in state.items()
        if isinstance(tensor, Tensor) and isinstance(expected.get(key), Tensor) and tensor.shape != expected[key].shape
    ]
    if resized:
        raise _misfit(what, some(resized, "; "))
    # The model's own load_state_dict does the work, since it may know keys from its older versions.
    dtypes = {tensor.dtype for tensor in (*state.values(), *contents.tensors.values()) if isinstance(tensor, Tensor)}
    before = contents.own(torch.float64 if torch.float64 in dtypes else torch.float32)  # wide enough to round nothing
    with contents.lent({name: tensor.clone() for name, tensor in before.items()}):
        try:
            report = contents.model.load_state_dict(_versioned(state, expected), strict=False)
        except (RuntimeError, KeyError) as error:
            raise _misfit(what, one_line(error)) from None
        # Loading may also replace a table: one that is kept as extra state, or computed anew from the weights.
        after = contents.tensors | ModelContents(contents.model).tensors
        weights = {name: after[name].data for name in contents.tensors}
    # An override of load_state_dict often returns nothing.
    missing, spare = report or ([key for key in expected if key not in state], [])
    if missing or spare:
        problems = {"it lacks": missing, "the model has no place for": spare}
        raise _misfit(what, "; ".join(f"{words} {some(keys)}" for words, keys in problems.items() if keys))
    usual, saved = usual_dtype(state.values()), saved_names(contents)
    for name, tensor in weights.items():
        if name not in saved:
            own = contents.tensors[name].detach()
            weights[name] = own.cpu() if tensor.equal(before[name]) else tensor.to("cpu", own.dtype)
        elif tensor.is_floating_point():
            stored = state.get(name)
            is_usable = isinstance(stored, Tensor) and stored.is_floating_point() and not is_float8(stored)
            weights[name] = tensor.to(state[name].dtype if is_usable else usual)
    return weights | _views_of_saved(contents, weights, saved)


def keep_packed_weights(model: nn.Module, state: State) -> None:
    """A quantised layer holds its weights in no tensor that could be lent, so these must be loaded for good."""
    if not all(isinstance(entry, Tensor) for entry in state.values()):
        model.load_state_dict(_versioned(state, model.state_dict()))


def not_finite(contents: ModelContents, weights: Weights) -> list[str]:
    """The saved tensors with a NaN or an infinity. One that is not trained may be a mask, as it is when constructed."""

    def is_sound(name: str) -> bool:
        tensor, own = weights[name], contents.tensors[name].detach().cpu()
        return bool((tensor.isfinite() | ((tensor == own) & (name not in contents.trainable))).all())

    saved = saved_names(contents)
    return [name for name, one in weights.items() if name in saved and one.is_floating_point() and not is_sound(name)]


def unwritten(contents: ModelContents, weights: Weights) -> list[str]:
    """The saved tensors that are still as constructed, constants aside. A model may let a checkpoint lack some."""
    names = []
    for name in saved_names(contents):
        tensor, own = weights[name], contents.tensors[name].detach().cpu()
        if tensor.is_floating_point() and tensor.equal(own.to(tensor.dtype)) and tensor.unique().numel() > 1:
            names.append(name)
    return names


def state_of(contents: ModelContents, weights: Weights) -> State:
    """The model's state_dict, if it held `weights`. No two entries share memory, which safetensors forbids."""
    with contents.lent(weights):
        entries = contents.model.state_dict().items()
        return {
            key: tensor.clone(memory_format=torch.contiguous_format)
            for key, tensor in entries
            if isinstance(tensor, Tensor)
        }


def saved_names(contents: ModelContents) -> set[str]:
    """The tensors that a checkpoint holds."""
    saved = {id(tensor) for tensor in contents.model.state_dict(keep_vars=True).values()}
    return {name for name, tensor in contents.tensors.items() if id(tensor) in saved}


def usual_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """The commonest of the floating-point dtypes in which torch can compute."""
    floats = [tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_floating_point()]
    counts = Counter(tensor.dtype for tensor in floats if not is_float8(tensor))
    return max(counts, key=counts.__getitem__, default=torch.float32)


def _views_of_saved(contents: ModelContents, weights: Weights, saved: set[str]) -> Weights:
    """The unsaved tensors that share their memory with a saved one, as a load in place would have left them."""
    tensors = {name: tensor for name, tensor in contents.tensors.items() if tensor.layout is torch.strided}
    owners = {}
    for name in saved & tensors.keys():
        if tensors[name].is_contiguous() and tensors[name].nbytes == tensors[name].untyped_storage().nbytes():
            owners[storage_id(tensors[name])] = name
    views = {}
    for name in tensors.keys() - saved:
        view = tensors[name]
        owner = owners.get(storage_id(view))
        if owner is not None and view.dtype == tensors[owner].dtype:
            memory = weights[owner].clone(memory_format=torch.contiguous_format)
            views[name] = memory.as_strided(view.shape, view.stride(), view.storage_offset()).contiguous()
    return views


def _versioned(state: State, expected: State) -> State:
    """With the versions of the model's layers, if it has their keys. Else a layer looks for its oldest keys."""
    versioned = OrderedDict(state)
    if state.keys() == expected.keys():
        vars(versioned).update(getattr(expected, "__dict__", {}))
    return versioned


def _misfit(what: str, why: str) -> VitspecError:
    return VitspecError(f"{what}: {why}. It is for another model, or for other constructor arguments.")
