"""Between a state_dict and all the tensors of a model, which is itself left as it was."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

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
    """Return all the model's tensors as a strict load of `state` would leave them, in the precision of `state`.

    The load is made into swapped-in copies. `what` opens the sentence of an error.
    """
    expected = contents.model.state_dict()
    _check_shapes(state, expected, what)
    # The model's own load_state_dict does the work, since it may know keys from its older versions.
    before = contents.own(_widest_dtype([*state.values(), *contents.tensors.values()]))
    with contents.swapped_in({name: tensor.clone() for name, tensor in before.items()}):
        try:
            report = contents.model.load_state_dict(_versioned(state, expected), strict=False)
        except (RuntimeError, KeyError) as error:
            raise _misfit(what, one_line(error)) from None
        # Loading may also replace a table: one that is kept as extra state, or computed anew from the weights.
        after = contents.tensors | ModelContents(contents.model).tensors
        weights = {name: after[name].data for name in contents.tensors}
    _check_keys(report, state, expected, what)

    usual = usual_dtype(state.values())
    saved = saved_names(contents)
    for name, tensor in weights.items():
        if name not in saved:
            own = contents.tensors[name].detach()
            if tensor.equal(before[name]):
                weights[name] = own.cpu()
            else:
                weights[name] = tensor.to("cpu", own.dtype)
        elif tensor.is_floating_point():
            dtype = state[name].dtype if _is_computable_float(state.get(name)) else usual
            weights[name] = tensor.to(dtype)
    return weights | _views_of_saved(contents, weights, saved)


def _check_shapes(state: State, expected: Mapping[str, Any], what: str) -> None:
    resized = []
    for key, stored in state.items():
        own = expected.get(key)
        if isinstance(stored, Tensor) and isinstance(own, Tensor) and stored.shape != own.shape:
            resized.append(f"{key} is {list(stored.shape)}, not {list(own.shape)}")
    if resized:
        raise _misfit(what, some(resized, "; "))


def _check_keys(report: Any, state: State, expected: Mapping[str, Any], what: str) -> None:
    """Raise if the `report` of load_state_dict has missing or unexpected keys."""
    if report:
        missing, spare = report
    else:  # an override of load_state_dict often returns nothing
        missing = [key for key in expected if key not in state]
        spare = []
    problems = []
    if missing:
        problems.append(f"it lacks {some(missing)}")
    if spare:
        problems.append(f"the model has no place for {some(spare)}")
    if problems:
        raise _misfit(what, "; ".join(problems))


def _widest_dtype(entries: Iterable[Any]) -> torch.dtype:
    """Return float32 or float64, whichever is needed to round none of these tensors."""
    for entry in entries:
        if isinstance(entry, Tensor) and entry.dtype is torch.float64:
            return torch.float64
    return torch.float32


def keep_packed_weights(model: nn.Module, state: State) -> None:
    """Load `state` for good if it has quantised layers, which hold their weights in no tensor that can be swapped."""
    if not all(isinstance(entry, Tensor) for entry in state.values()):
        model.load_state_dict(_versioned(state, model.state_dict()))


def not_finite(contents: ModelContents, weights: Weights) -> list[str]:
    """Return the names of the saved tensors with a NaN or an infinity.

    One that is not trained may be a mask, so it may have an infinity where it had one as constructed.
    """
    saved = saved_names(contents)
    names = []
    for name, tensor in weights.items():
        if name not in saved or not tensor.is_floating_point():
            continue
        is_sound = tensor.isfinite()
        if name not in contents.trainable:
            is_sound |= tensor == contents.tensors[name].detach().cpu()
        if not is_sound.all():
            names.append(name)
    return names


def unwritten(contents: ModelContents, weights: Weights) -> list[str]:
    """Name the saved tensors that are still as constructed, constants aside. A model may let a file lack some."""
    names = []
    for name in saved_names(contents):
        tensor = weights[name]
        own = contents.tensors[name].detach().cpu()
        if tensor.is_floating_point() and tensor.equal(own.to(tensor.dtype)) and tensor.unique().numel() > 1:
            names.append(name)
    return names


def state_of(contents: ModelContents, weights: Weights) -> State:
    """Return the state_dict that the model has with `weights`. No entries share memory, which safetensors forbids."""
    state = {}
    with contents.swapped_in(weights):
        for key, entry in contents.model.state_dict().items():
            if isinstance(entry, Tensor):
                state[key] = entry.clone(memory_format=torch.contiguous_format)
    return state


def saved_names(contents: ModelContents) -> set[str]:
    """Return the names of the model's tensors that its state_dict, and so a checkpoint, holds."""
    saved = {id(tensor) for tensor in contents.model.state_dict(keep_vars=True).values()}
    return {name for name, tensor in contents.tensors.items() if id(tensor) in saved}


def usual_dtype(entries: Iterable[Any]) -> torch.dtype:
    """Return the commonest among these tensors of the floating-point dtypes in which torch can compute."""
    counts = Counter(entry.dtype for entry in entries if _is_computable_float(entry))
    return max(counts, key=counts.__getitem__, default=torch.float32)


def _is_computable_float(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.is_floating_point() and not is_float8(entry)


def _views_of_saved(contents: ModelContents, weights: Weights, saved: set[str]) -> Weights:
    """Return the unsaved tensors that share memory with a saved one, as a load in place would have left them."""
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
    """Give `state` the versions of the model's layers, if it has their keys. Else each looks for its oldest keys."""
    versioned = OrderedDict(state)
    if state.keys() == expected.keys():
        vars(versioned).update(getattr(expected, "__dict__", {}))
    return versioned


def _misfit(what: str, why: str) -> VitspecError:
    return VitspecError(f"{what}: {why}. It is for another model, or for other constructor arguments.")
