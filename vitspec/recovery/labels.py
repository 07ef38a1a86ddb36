"""Name each part that the user may have to accept, so that one entry of `accept` holds at every size of the model."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from vitspec.naming import enclosing
from vitspec.recovery.part import ATTENTION, MLP, Part
from vitspec.tracing.graph import computing

_NUMBER = re.compile(r"\[?\d+\]?$")  # that ends the name of a module, as in "3", "layer_3" or "layers[3]"
Step = tuple[str, str]  # a module's path, and the name of an operator that runs in it


def with_labels(parts: Sequence[Part]) -> list[Part]:
    """Label each opaque part by its module or its name, with a star for each number that counts blocks."""
    steps = {(node.module, node.name) for part in parts for node in computing(part.nodes)}
    branches = [number for number, part in enumerate(parts) if part.kind in (ATTENTION, MLP)]
    labelled = []
    for number, part in enumerate(parts):
        label = part.name
        if part.unknown:
            name = part.module if part.core and not part.place else part.name
            is_in_a_block = bool(branches) and branches[0] <= number <= branches[-1]
            label = _starred(name, steps, is_in_a_block or name != part.module)
        labelled.append(replace(part, label=label))
    return labelled


def _starred(path: str, steps: Collection[Step], is_in_a_block: bool) -> str:
    """Turn "stages.1.blocks.0.attn" into "stages.*.blocks.*.attn", and "layers.2.0" into "layers.*.0".

    A number counts blocks if another module beside it takes much the same steps. With one block there is no other, and
    blocks may take turns. So in a block, the first number counts them anyway.
    """
    names, is_first = [], True
    for prefix, name in zip(enclosing(path), path.split("."), strict=True):
        if _NUMBER.search(name):
            insides = _insides(_NUMBER.sub("", prefix), steps)
            own = insides.pop(prefix, set())
            is_repeated = any(own and 2 * len(own & other) >= len(own | other) for other in insides.values())
            if is_repeated or (is_in_a_block and (is_first or (bool(own) and not insides))):
                name = _NUMBER.sub("*", name)
            is_first = False
        names.append(name)
    return ".".join(names)


def _insides(stem: str, steps: Collection[Step]) -> dict[str, set[Step]]:
    """For each module whose path is `stem` and a number, return the steps of the modules inside it."""
    found: dict[str, set[Step]] = {}
    for module, operator in steps:
        number, _, inside = module.removeprefix(stem).partition(".")
        if module.startswith(stem) and _NUMBER.fullmatch(number):
            found.setdefault(stem + number, set()).update([(inside, operator)] if inside else [])
    return found
