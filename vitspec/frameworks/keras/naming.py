"""Names for a Keras model's layers and variables that are the same in every build. Its own count on, as dense_17."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.utils.naming import to_snake_case


def layers_of(model: Any) -> dict[str, Any]:
    found, seen = {"": model}, {id(model)}
    for path in (paths := [""]):
        for name, layer in _named(found[path], found[path]._flatten_layers(include_self=False, recursive=False)):
            if id(layer) not in seen:
                seen.add(id(layer))
                paths.append(f"{path}.{name}".lstrip("."))
                found[paths[-1]] = layer
    return found


def variables_of(layers: dict[str, Any]) -> dict[str, Any]:
    """Each under the innermost layer that has it."""
    found: dict[int, tuple[str, Any]] = {}
    for path, layer in layers.items():
        for name, variable in _named(layer, [*layer._trainable_variables, *layer._non_trainable_variables]):
            found.setdefault(id(variable), (f"{path}.{name}".lstrip("."), variable))
    return dict(found.values())


def _named(owner: Any, members: list[Any]) -> Iterator[tuple[str, Any]]:
    """By the attribute that holds it, or else by the name that it was given, or else by its kind."""
    attributes = {id(one): name for name, one in reversed(list(_attributes(owner)))}
    counts: Counter[str] = Counter()
    for member in members:
        kind = "variable" if isinstance(member, keras.Variable) else to_snake_case(type(member).__name__)
        own = kind if re.fullmatch(rf"{kind}(_\d+)?", member.name) else member.name.replace(".", "_")
        name = attributes.get(id(member), own)
        yield f"{name}_{counts[name]}" if counts[name] else name, member
        counts[name] += 1


def _attributes(owner: Any) -> Iterator[tuple[str, Any]]:
    for name, value in (*owner._modules.items(), *vars(owner).items()):
        if isinstance(value, list | tuple | dict) and not name.startswith("_"):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{key}", one) for key, one in entries)
        else:
            yield name.lstrip("_"), value
