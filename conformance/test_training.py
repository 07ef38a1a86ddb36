"""Training: randomness, and the tensors that an optimiser and a checkpoint see."""

import re

from vitspec.measuring.dropout import change_when_repeated, training
from vitspec.measuring.parameters import first_uses, playing_two_roles
from vitspec.measuring.verification import beyond_unread_cuts, verification
from vitspec.outcome import NotApplicable, Unverified
from vitspec.recovery.facts import role_in_words, site_of
from vitspec.results import TOLERANCE
from vitspec.rules import clause, finding
from vitspec.tracing.graph import MEAN_DROPOUT, Kind

REPEATS = 24  # where random numbers are drawn: a drop rate of 0.1 on one sample then shows in 9 of 10 sizes
MISWIRED = ("structure.heads", "structure.mlp")  # a layer called in place of another has two roles, and the other none
BY_MODE = "Tie it to the mode: `training=self.training`, or `dropout_p=p if self.training else 0.0`."


@clause("training.eval")
def test_eval_mode(model):
    """Eval mode is deterministic.

    Functional dropout ignores `model.eval()` unless it is told, and adds noise to every reported metric.
    """
    if dropouts := [node for node in model.scope.nodes if node.name == MEAN_DROPOUT]:
        yield from (finding("Dropout stays on in eval mode.", BY_MODE, node.location) for node in dropouts)
        return
    # A draw that reaches no output may still steer Python's control flow.
    drawn = next((node for node in (*model.scope.nodes, *model.trace.nodes) if node.kind is Kind.RANDOM), None)
    error = change_when_repeated(model, REPEATS if drawn else 1, enough=TOLERANCE)
    if error <= TOLERANCE:
        return "Two calls in eval mode give the same output."
    if any(value.random and not value.varying for value in model.trace.outputs.values()):
        raise Unverified("The model masks tokens at random by design: it returns its choice.", drawn.location)
    hint = BY_MODE if drawn else "It keeps state between calls, or draws from Python's or NumPy's generator."
    if drawn and drawn.name.startswith(("randn", "normal", "uniform")):
        hint = "Make a random tensor or a layer once, in __init__; or tie the noise to self.training."
    yield finding(f"Two calls in eval mode differ by {error:.2g}.", hint, drawn.location if drawn else None)


@clause("training.parameters")
def test_attention_is_used(parts):
    """Attention that is computed reaches the output."""
    yield from parts.violations("training.parameters")


@clause("training.parameters")
def test_parameters(model, parts):
    """Each trainable tensor is registered, saved and used in one role.

    Layers in a plain list are never trained or saved, and a layer repeated by `[layer] * depth` is only one layer.
    """
    model.require_vit()
    for node in model.trace.unregistered:
        seen = "A trainable tensor is made in the forward pass, or lives outside the model."
        yield finding(seen, "Make it an nn.Parameter in __init__.", node.location)
    tensors, live, touched = model.contents.tensors, first_uses(model.scope.nodes), first_uses(model.trace.nodes)
    trainable = [name for name in tensors if name in model.contents.trainable]
    registered = {id(tensor) for tensor in model.built.model.parameters()}
    saved = {id(tensor) for tensor in model.built.model.state_dict(keep_vars=True).values()}
    loose = [name for name in trainable if name in live and id(tensors[name]) not in registered]
    unsaved = [name for name in trainable if name in live and name not in loose and id(tensors[name]) not in saved]
    idle = [name for name in trainable if name in touched and name not in live]

    hint = "Use nn.Parameter for a tensor, and nn.ModuleList for a list of modules."
    yield from about(model, loose, "is not registered, so no optimiser trains it and no checkpoint holds it.", hint)
    yield from about(model, unsaved, "is missing from the state dict.", "A checkpoint must hold all that is trained.")
    hint = "Is a result overwritten or not assigned?"
    yield from about(model, idle, "is computed with, but the result never reaches the output.", hint, MISWIRED)
    if shared := next(playing_two_roles(model), None):
        name, first, second = shared
        seen = f"`{name}` plays two roles: {role_in_words(first)}, and {role_in_words(second)}."
        hint = "Give each part its own module. `[layer] * n` repeats one layer."
        yield finding(seen, hint, site_of(second, parts.sites), follows=MISWIRED)
    if spare := [name for name in trainable if name not in touched and name in model.contents.registered]:
        patterns = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in spare)
        model.notes.append(f"Spare parameters, which the forward pass never reads: {', '.join(patterns)}.")
    parts.require_read()
    return f"{len(live.keys() & trainable)} tensors are registered, saved and used once."


@clause("training.parameters")
def test_connected(model):
    """Each of them is connected to the autograd graph."""
    model.require_vit()
    backward = model.study(verification)
    if backward.crash:
        raise Unverified("The backward pass crashes.", backward.crash.location, "equivalence.gradients")
    due = (first_uses(model.scope.nodes).keys() & beyond_unread_cuts(model)) - backward.connected
    cut_off = [name for name in model.contents.tensors if name in due]
    yield from about(model, cut_off, "gets no gradient.", "Look for a detach, .data or no_grad.")


@clause("training.dropout")
def test_dropout(model, parts):
    """Each dropout or stochastic-depth mask has mean 1 where it is applied, and differs between samples.

    An unscaled mask shifts activations between training and eval, and a shared one drops a branch for a whole
    batch.
    """
    model.require_vit()
    train = model.study(training)
    if train.mask_mean != 1:
        seen = f"In training, a mask has mean {train.mask_mean:.4g} where it is applied, so eval sees another scale."
        yield finding(seen, "Divide by the probability of keeping, once.", train.mask_at)
    for location in train.shared_at:
        yield finding(
            "One random mask is drawn for the whole batch.", "Draw one for each sample: give it a batch axis.", location
        )
    parts.require_no_opaque()
    if not train.masks:
        raise NotApplicable("There is no dropout or stochastic depth.")
    if train.error > TOLERANCE:
        raise Unverified("Train and eval mode differ for another reason.", train.departs_at, "equivalence.paths")
    return f"{train.masks} random masks have mean 1, and differ between samples."


def about(model, names, seen, hint, follows=()):
    """One finding for all the tensors `names`, at the line that uses the first."""
    if names:
        others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        yield finding(
            f"`{names[0]}`{others} {seen}", hint, first_uses(model.trace.nodes)[names[0]].location, follows=follows
        )
