"""Find the tensors in whatever a model returns."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor, nn

_DEEPEST = 6  # output objects can refer to themselves


def tensors(output: Any) -> dict[str, Tensor]:
    """Return the tensors of an output in order, by dotted name: "output", "logits", "output.1", "hidden_states.0"."""
    return {_name(path): tensor for path, tensor in _walk(output, ())}


def _name(path: tuple[str, ...]) -> str:
    if not path or path[0].isdigit():
        path = ("output", *path)
    return ".".join(path)


def _walk(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif len(path) < _DEEPEST:
        for key, part in _parts(value):
            yield from _walk(part, (*path, str(key)))


def _parts(value: Any) -> list[tuple[Any, Any]]:
    """List what a container or an output object holds, each with its key, index or field name."""
    if isinstance(value, type | nn.Module):
        return []
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in fields(value)]
    return [(name, part) for name, part in getattr(value, "__dict__", {}).items() if not name.startswith("_")]
