"""Between a state_dict and all the tensors of a model, which is itself left as it was."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from vitspec.checkpoints.formats import read_content
from vitspec.checkpoints.sets import Checkpoint, Chosen, State, choose
from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.translation import Translation
from vitspec.naming import some
from vitspec.tracing.drawn_weights import Weights
from vitspec.tracing.weights import ModelContents
from vitspec.workers.child import unhurried


def read_checkpoint(model: nn.Module, checkpoint: Checkpoint) -> Chosen:
    """A model of another framework also reads that framework's formats."""
    with unhurried(f"reading {checkpoint.path}"):
        state = model.source.read_weights(checkpoint.path) if isinstance(model, Translation) else None
        return choose(read_content(checkpoint.path) if state is None else state, model.state_dict(), checkpoint)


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
    with contents.lent({name: tensor.clone() for name, tensor in contents.own().items()}):
        try:
            missing, spare = contents.model.load_state_dict(_versioned(state, expected), strict=False)
        except (RuntimeError, KeyError) as error:
            raise _misfit(what, one_line(error)) from None
        weights = {name: tensor.data for name, tensor in contents.tensors.items()}
    if missing or spare:
        problems = {"it lacks": missing, "the model has no place for": spare}
        raise _misfit(what, "; ".join(f"{words} {some(keys)}" for words, keys in problems.items() if keys))
    usual, saved = usual_dtype(state.values()), saved_names(contents)
    for name, tensor in weights.items():
        if name not in saved:
            weights[name] = contents.tensors[name].detach().cpu()
        elif tensor.is_floating_point():
            weights[name] = tensor.to(state[name].dtype if name in state else usual)
    return weights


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
    counts = Counter(one.dtype for one in tensors if isinstance(one, Tensor) and one.is_floating_point())
    return max(counts, key=counts.__getitem__, default=torch.float32)


def _versioned(state: State, expected: State) -> State:
    """With the versions of the model's layers, if it has their keys. Else a layer looks for its oldest keys."""
    versioned = OrderedDict(state)
    if state.keys() == expected.keys():
        vars(versioned).update(getattr(expected, "__dict__", {}))
    return versioned


def _misfit(what: str, why: str) -> VitspecError:
    return VitspecError(f"{what}: {why}. It is for another model, or for other constructor arguments.")
