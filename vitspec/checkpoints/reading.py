"""From a checkpoint, or a repository's published weights, to a state_dict for one model."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from vitspec.checkpoints.formats import USUAL_FILES, file_at, read_content, shard_names
from vitspec.checkpoints.quantised import dequantised
from vitspec.checkpoints.renaming import is_of_transformers, renamed
from vitspec.checkpoints.sets import Checkpoint, Chosen, State, choose
from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.translation import Translation
from vitspec.implementations.finding.repositories import Repository
from vitspec.lfs import refuse_lfs_pointer
from vitspec.naming import folded
from vitspec.workers.child import unhurried

_SMALL_FOLDER = 10_000  # files. A folder with more is no checkpoint, and its reader says so


def read_checkpoint(model: nn.Module, checkpoint: Checkpoint, whole: nn.Module | None = None) -> Chosen:
    """Return the checkpoint's entries that are the model's. `whole` is what was built, if `model` is a part of it."""
    if whole is None:
        whole = model
    with unhurried(f"reading {checkpoint.path}"):
        content = _content(model, checkpoint.path)
        chosen = choose(content, model.state_dict(), checkpoint)
        if is_of_transformers(whole) and (_lacking(model, chosen.state) or _is_from_save_pretrained(whole, checkpoint)):
            chosen = _as_transformers_reads(model, whole, content, checkpoint)
        own = model.state_dict(keep_vars=True)
        spare = [key for key in chosen.state if key not in own]
        state = dequantised(chosen.state, own, [*chosen.beside, *spare], checkpoint.path)
    return replace(chosen, state=state)


def read_published(model: nn.Module, repository: Repository, whole: nn.Module | None) -> Chosen:
    """Read a repository's weights, in float32 or wider. As in transformers, they may hold more than a class uses."""
    if whole is None:
        whole = model
    if repository.why_no_weights:
        raise VitspecError(f"Cannot load the weights of {repository.impl}: {repository.why_no_weights}")
    with unhurried(f"fetching the weights of {repository.impl}"):
        path = _fetched(repository)
    chosen = read_checkpoint(model, Checkpoint(path, is_published=True), whole)
    own = model.state_dict()
    state = {}
    spare = []
    for key, tensor in chosen.state.items():
        if key not in own and is_of_transformers(whole):
            spare.append(key)
        elif isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype.itemsize < 4:
            state[key] = tensor.float()
        else:
            state[key] = tensor
    notes = list(chosen.notes)
    if spare:
        notes.append(f"{type(whole).__name__} has no place for these tensors of {repository.impl}: {folded(spare)}.")
    return Chosen(state, tuple(notes))


def _fetched(repository: Repository) -> Path:
    """Fetch a repository's checkpoint, with all its shards if it is an index, and return its path."""
    names = USUAL_FILES if repository.weights_file is None else (repository.weights_file,)
    for name in names:
        path = repository.file(name)
        if path is None:
            continue
        if path.suffix == ".json":
            for shard in shard_names(path):
                repository.file(shard)  # which puts it beside the index
        return path
    raise VitspecError(
        f"{repository.impl} has no weights: none of {', '.join(names)}. Give a checkpoint with --weights FILE, or "
        "compare the code alone with --drawn."
    )


def _content(model: nn.Module, path: Path) -> Any:
    """Read a checkpoint. A model of another framework also reads its own formats, of which some are folders."""
    if isinstance(model, Translation):
        refuse_lfs_pointer(path)
        for file in islice(path.rglob("*"), _SMALL_FOLDER):
            refuse_lfs_pointer(file)
        state = model.source.read_weights(path)
        if state is not None:
            return state
    return read_content(path)


def _lacking(model: nn.Module, state: State) -> int:
    """Count the keys of the model's state_dict that `state` does not have."""
    return len(model.state_dict().keys() - state.keys())


def _is_from_save_pretrained(whole: nn.Module, checkpoint: Checkpoint) -> bool:
    """Return whether transformers wrote the file. It may then have the model's keys, but tensors in other layouts."""
    file = file_at(checkpoint.path)
    is_in_folder = file.name in USUAL_FILES and file.with_name("config.json").is_file()
    return checkpoint.is_published or (is_in_folder and type(whole).__module__.startswith("transformers."))


def _as_transformers_reads(model: nn.Module, whole: nn.Module, content: Any, checkpoint: Checkpoint) -> Chosen:
    """Choose the weights of `model` after `from_pretrained` has renamed them for `whole`, of which it may be a part."""
    prefix = ""
    for path, module in whole.named_modules():
        if module is model and path:
            prefix = f"{path}."

    def of_the_model(stored: Mapping[str, Any]) -> State:
        try:
            state = renamed(whole, stored)
        except Exception as error:  # the class's constructor and each conversion of a tensor raise their own kinds
            raise VitspecError(
                f"transformers cannot load {checkpoint.path} into {type(whole).__name__}: {one_line(error)}. It may "
                "be for another model, or for other constructor arguments."
            ) from None
        return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}

    # The weights are the whole file if save_pretrained wrote it. A training script may have put them under a key.
    whole_file = None
    if checkpoint.key is None and all(isinstance(entry, Tensor) for entry in content.values()):
        whole_file = Chosen(of_the_model(content))
        if not _lacking(model, whole_file.state) and _is_from_save_pretrained(whole, checkpoint):
            return whole_file
    found = choose(content, whole.state_dict(), checkpoint)
    found = replace(found, state=of_the_model(found.state))
    if whole_file is not None and _lacking(model, whole_file.state) < _lacking(model, found.state):
        return whole_file
    return found
