"""Read checkpoints as people save them, without running anything that they hold."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from vitspec.compat import warnings_ignored
from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.translation import Translation
from vitspec.porting.naming import some
from vitspec.tracing.weights import ModelContents, Weights

State = dict[str, Tensor]  # by the keys of a state_dict

_WRAPPERS = ("state_dict", "model", "model_state_dict")
_COMPILED = "_orig_mod."  # torch.compile puts it wherever a compiled module sits


def checkpoint_for(model: nn.Module, path: Path) -> State:
    """A model of another framework also reads that framework's formats."""
    state = model.source.read_weights(path) if isinstance(model, Translation) else None
    return read_checkpoint(path) if state is None else state


def read_checkpoint(path: Path) -> State:
    if path.is_dir():
        raise VitspecError(f"{path} is a folder. Name a file, or name a folder from save_pretrained as hf:{path}.")
    try:
        with path.open("rb") as file:
            # A safetensors file opens with the length of its header, and the header is JSON.
            is_safetensors = file.read(9)[8:] == b"{"
    except OSError as error:
        raise VitspecError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        return load_file(path) if is_safetensors else _unwrapped(_unpickled(path), path)
    except SafetensorError as error:
        raise _damaged(path, error) from None


def loaded(contents: ModelContents, state: State, what: str) -> Weights:
    """All the model's tensors after a strict load of `state`, in the precision of `state`. The model is unchanged.

    `what` opens the sentence of an error.
    """
    expected = contents.model.state_dict()
    state = _renamed(state, expected)
    resized = [
        f"{key} is {list(tensor.shape)}, not {list(expected[key].shape)}"
        for key, tensor in state.items()
        if isinstance(expected.get(key), Tensor) and tensor.shape != expected[key].shape
    ]
    if resized:
        raise _misfit(what, some(resized, "; "))
    # The model's own load_state_dict does the work, since it may know keys from its older versions.
    with contents.lent({name: tensor.clone() for name, tensor in contents.own().items()}):
        try:
            missing, spare = contents.model.load_state_dict(state, strict=False)
        except RuntimeError as error:
            raise _misfit(what, one_line(error)) from None
        weights = {name: tensor.data for name, tensor in contents.tensors.items()}
    if missing or spare:
        problems = {"it lacks": missing, "the model has no place for": spare}
        raise _misfit(what, "; ".join(f"{words} {some(keys)}" for words, keys in problems.items() if keys))
    if broken := [name for name in weights if name in contents.trainable and not weights[name].isfinite().all()]:
        raise VitspecError(f"{what}: {some(broken)} hold NaN or infinity. Use an earlier checkpoint.")
    usual, saved = usual_dtype(state.values()), saved_names(contents)
    for name, tensor in weights.items():
        if name not in saved:
            weights[name] = contents.tensors[name].detach().cpu()
        elif tensor.is_floating_point():
            weights[name] = tensor.to(state[name].dtype if name in state else usual)
    return weights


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
    counts = Counter(tensor.dtype for tensor in tensors if tensor.is_floating_point())
    return max(counts, key=counts.__getitem__, default=torch.float32)


def _unpickled(path: Path) -> Any:
    try:
        # Training scripts save their parsed options beside the weights, and a Namespace has no code to run.
        with torch.serialization.safe_globals([Namespace]), warnings_ignored():
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # zip, pickle and struct each raise their own kinds
        if code := re.search(r"GLOBAL (\S+)|TorchScript archive", str(error)):
            raise VitspecError(
                f"{path} holds pickled code ({code[1] or code[0]}), which vitspec never runs. If you trust the file, "
                "load it yourself and save only the weights: torch.save(model.state_dict(), FILE)."
            ) from None
        raise _damaged(path, error) from None


def _unwrapped(content: Any, path: Path) -> State:
    if _is_state(content):
        return dict(content)
    entries = content if isinstance(content, Mapping) else {}
    for key in _WRAPPERS:
        if isinstance(entries.get(key), Mapping):
            return _unwrapped(entries[key], path)
    states = [key for key, entry in entries.items() if _is_state(entry)]
    if len(states) == 1:
        return dict(entries[states[0]])
    found = f"several sets of weights, under {', '.join(map(str, states))}" if states else "no table of named tensors"
    raise VitspecError(f"{path} holds {found}. Save one model's state_dict(), alone or under the key `state_dict`.")


def _is_state(entry: Any) -> bool:
    if not isinstance(entry, Mapping) or not entry:
        return False
    return all(isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in entry.items())


def _renamed(state: State, expected: Collection[str]) -> State:
    """Without the prefixes of wrappers that the model lacks, and with those that it has."""
    ours = {_bare(key): key for key in expected}
    roots = {key.partition(".")[0] for key in ours}
    theirs = {_bare(key): tensor for key, tensor in state.items()}
    while len(first := {key.partition(".")[0] for key in theirs}) == 1 and first.isdisjoint(roots):
        if not all("." in key for key in theirs):
            break
        theirs = {key.partition(".")[2]: tensor for key, tensor in theirs.items()}
    if ours.keys().isdisjoint(theirs):
        return state  # so that an error shows the keys as they are in the file
    return {ours.get(key, key): tensor for key, tensor in theirs.items()}


def _bare(key: str) -> str:
    return re.sub(r"^(module\.)+", "", key.replace(_COMPILED, ""))


def _damaged(path: Path, error: Exception) -> VitspecError:
    # The rest of torch's message advises weights_only=False.
    reason = one_line(error).partition(". ")[0]
    return VitspecError(
        f"{path} is truncated, damaged or not a checkpoint ({reason}). It has {path.stat().st_size:,} bytes. "
        "Download or save it again."
    )


def _misfit(what: str, why: str) -> VitspecError:
    return VitspecError(f"{what}: {why}. It is for another model, or for other constructor arguments.")
