"""The clauses on training."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

import torch
from torch import Tensor

from vitspec.clauses.judging import judges
from vitspec.measuring import dropout as randomness
from vitspec.measuring.case import ModelCase
from vitspec.measuring.parameters import distinct_roles
from vitspec.measuring.verification import verification
from vitspec.outcome import Outcome, Unverified, absent, broken, held
from vitspec.recovery.facts import role_in_words, site_of
from vitspec.recovery.views import relative_error
from vitspec.results import TOLERANCE, Finding
from vitspec.tracing.graph import MEAN_DROPOUT, Kind, Node
from vitspec.tracing.promotion import Float64

REPEATS = 24  # where random numbers are drawn: a drop rate of 0.1 on one sample then shows in 9 of 10 sizes
PARAMETERS = "training.parameters"


@judges("training.eval")
def eval_mode(model: ModelCase) -> Outcome:
    draws = [node for node in model.scope.nodes if node.kind is Kind.RANDOM or node.name == MEAN_DROPOUT]
    hint = "Tie it to the mode: `training=self.training`, or `dropout_p=p if self.training else 0.0`."
    if dropout := [node for node in draws if node.name == MEAN_DROPOUT]:
        return broken(
            *(Finding("training.eval", "Dropout stays on in eval mode.", hint, node.location) for node in dropout)
        )
    image, error = model.images(1), 0.0
    with model.running(model.weights, "when it is called again"), Float64(mean_dropout=False).running():
        first = {name: output.detach() for name, output in model.call(image).items()}
        for _ in range(REPEATS if draws or _draws_anywhere(model) else 1):
            again = model.call(image)
            error = max((_difference(again[name], output) for name, output in first.items()), default=0.0)
            if error > TOLERANCE:
                break
    if error <= TOLERANCE:
        return held("Two calls in eval mode give the same output.")
    if any(value.random and not value.varying for value in model.trace.outputs.values()):
        raise Unverified("The model masks tokens at random by design: it returns its choice.", draws[0].location)
    seen = f"Two calls in eval mode differ by {error:.2g}."
    drawn = draws[0] if draws else _draws_anywhere(model)
    if drawn is None:
        hint = "It keeps state between calls, or draws from Python's or NumPy's generator."
    elif drawn.name.startswith(("randn", "normal")) or drawn.name == "uniform":
        hint = "Make a random tensor or a layer once, in __init__; or tie the noise to self.training."
    return broken(Finding("training.eval", seen, hint, drawn.location if drawn else None))


@judges(PARAMETERS)
def parameters(model: ModelCase) -> Outcome:
    if unused := [finding for finding in model.recovery.findings if finding.clause == PARAMETERS]:
        return broken(*unused)
    live, touched = _first_uses(model.scope.nodes), _first_uses(model.trace.nodes)
    trainable = [name for name in model.contents.tensors if name in model.contents.trainable]
    used = [name for name in trainable if name in live]
    saved = {id(tensor) for tensor in model.built.model.state_dict(keep_vars=True).values()}
    registered = {id(tensor) for tensor in model.built.model.parameters()}
    findings = [
        Finding(
            PARAMETERS,
            "A trainable tensor is made in the forward pass, or lives outside the model.",
            "Make it an nn.Parameter in __init__.",
            node.location,
        )
        for node in model.trace.unregistered
    ]

    def report(names: list[str], seen: str, hint: str) -> None:
        if names:
            others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
            findings.append(Finding(PARAMETERS, f"`{names[0]}`{others} {seen}", hint, touched[names[0]].location))

    loose = [name for name in used if id(model.contents.tensors[name]) not in registered]
    hint = "Use nn.Parameter for a tensor, and nn.ModuleList for a list of modules."
    report(loose, "is not registered, so no optimiser trains it and no checkpoint holds it.", hint)
    unsaved = [name for name in used if name not in loose and id(model.contents.tensors[name]) not in saved]
    report(unsaved, "is missing from the state dict.", "A checkpoint must hold all that is trained.")
    idle = [name for name in trainable if name in touched and name not in live]
    report(
        idle, "is computed with, but the result never reaches the output.", "Is a result overwritten or not assigned?"
    )
    findings += _shared(model)
    if findings:
        return broken(*findings)
    study = model.study(verification)
    if study.crash:
        raise Unverified("The backward pass crashes.", study.crash.location, "equivalence.gradients")
    report(
        [name for name in used if name not in study.connected],
        "gets no gradient.",
        "Look for a detach, .data or no_grad.",
    )
    if findings:
        return broken(*findings)
    model.require_reference()
    if spare := [name for name in trainable if name not in touched and name in model.contents.registered]:
        model.notes.append(f"Spare parameters, which the forward pass never reads: {', '.join(_patterns(spare))}.")
    return held(f"{len(used)} tensors are registered, saved, connected and used once.")


@judges("training.dropout")
def dropout(model: ModelCase) -> Outcome:
    model.require_vit()
    study = model.study(randomness.training)
    if study.findings:
        return broken(*study.findings)
    if not study.masks:
        return absent("There is no dropout or stochastic depth.")
    if study.error > TOLERANCE:
        raise Unverified("Train and eval mode differ for another reason.", study.departs_at, "equivalence.paths")
    return held(f"{study.masks} random masks have mean 1, and differ between samples.")


def _difference(actual: Tensor, expected: Tensor) -> float:
    return (
        relative_error(actual.detach().double(), expected.double()) if actual.shape == expected.shape else float("inf")
    )


def _draws_anywhere(model: ModelCase) -> Node | None:
    """Also draws that steer only Python's control flow."""
    return next((node for node in model.trace.nodes if node.kind is Kind.RANDOM), None)


def _first_uses(nodes: list[Node]) -> dict[str, Node]:
    return {value.name: node for node in reversed(nodes) for value in node.inputs if value.name}


def _patterns(names: list[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in names))


def _shared(model: ModelCase) -> Iterator[Finding]:
    """Elements of a trainable tensor that play two roles."""
    uses: defaultdict[str, list[tuple[str, Tensor]]] = defaultdict(list)
    for role, source in distinct_roles(model).items():
        for piece in source.pieces:
            if isinstance(piece.origin, str) and piece.origin in model.contents.trainable:
                # A matrix is taken by whole rows, so its first column stands for it.
                index = piece.parts[0] if len(piece.parts) == 2 else piece.index
                uses[piece.origin].append((role, index[index >= 0]))
    for name, roles in uses.items():
        for (first, ours), (second, theirs) in combinations(roles, 2):
            if first != second and torch.isin(ours, theirs).any():
                seen = f"`{name}` plays two roles: {role_in_words(first)}, and {role_in_words(second)}."
                hint = "Give each part its own module. `[layer] * n` repeats one layer."
                yield Finding(PARAMETERS, seen, hint, site_of(second, model.recovery.sites))
                return
