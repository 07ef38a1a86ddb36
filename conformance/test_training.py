"""Training: randomness, and the tensors that an optimiser and a checkpoint see."""

import math
import re

from vitspec.toolkit import (
    MEAN_DROPOUT,
    TOLERANCE,
    Crash,
    Held,
    Kind,
    NotApplicable,
    Note,
    Sets,
    Unverified,
    beyond_unread_cuts,
    called_twice,
    clause,
    default_run,
    detached_at,
    faults,
    finding,
    first_uses,
    foreign_draws,
    history,
    not_finite_at,
    patch_dropout,
    playing_two_roles,
    rates,
    read_as_numbers,
    repeated,
    role_in_words,
    second_use,
    some,
    spare_tensors,
    start,
    training,
    uncalled_layers,
    unset_in_use,
    verification,
)

REPEATS = 24  # where random numbers are drawn: a drop rate of 0.1 on one sample then shows in 9 of 10 sizes
MISWIRED = ("structure.heads", "structure.mlp")  # a layer called in place of another has two roles, and the other none
FOR_EACH = "Draw a mask for each sample: give it a batch axis."
CERTAIN = 5  # standard errors, which chance exceeds once in two million times
NO_MASKS = "There is no dropout or stochastic depth."
BY_MODE = "Tie it to the mode: `training=self.training`, or `dropout_p=p if self.training else 0.0`."


@clause("training.eval")
def test_eval_mode(model):
    """Eval mode is deterministic.

    Functional dropout ignores `model.eval()` unless it is told, and adds noise to every reported metric.
    """
    dropouts = [node for node in model.scope.nodes if node.name == MEAN_DROPOUT]
    for node in dropouts:
        yield finding("Dropout stays on in eval mode.", BY_MODE, node.location)
    if dropouts:
        raise Unverified("Two calls differ by their masks already.")

    # A draw that reaches no output may still steer Python's control flow.
    draws = [node for node in (*model.scope.nodes, *model.trace.nodes) if node.kind is Kind.RANDOM]
    calls = repeated(model, REPEATS) if draws and not model.draws else model.study(called_twice)
    if calls.change <= TOLERANCE:
        given = ", given the draw that it returns" if model.draws else ""
        return Held(f"Two calls in eval mode give the same output{given}.")
    if any(value.random and not value.varying for value in model.trace.outputs.values()):
        raise Unverified("The model masks tokens at random by design: it returns its choice.", draws[0].location)

    if draws and draws[0].name.startswith(("randn", "normal", "uniform")):
        hint = "Make a random tensor or a layer once, in __init__; or tie the noise to self.training."
        location = draws[0].location
    elif draws:
        hint, location = BY_MODE, draws[0].location
    elif model.writes(trains=False).weights_at:
        hint = "This line changes a weight in place. Compute a new tensor instead."
        location = model.writes(trains=False).weights_at[0]
    else:
        hint, location = "It keeps state between calls, or draws from Python's or NumPy's generator.", None
    yield finding(f"Two calls in eval mode differ by {calls.change:.2g}.", hint, location)


@clause("training.parameters")
def test_attention_is_used(parts):
    """Attention that is computed reaches the output."""
    for fault in parts.faults(faults.UnusedAttention):
        seen = "Attention is computed, but its result never reaches the output."
        yield fault.finding(seen, "Is a result overwritten or not assigned?")
    parts.require_read()
    return Held("Each attention reaches the output.")


@clause("training.parameters")
def test_parameters(model, parts):
    """Each trainable tensor is registered, saved and used in one role.

    Layers in a plain list are never trained or saved, and a layer repeated by `[layer] * depth` is only one layer.
    """
    model.require_vit()
    for node in model.trace.unregistered:
        seen = "A trainable tensor is made in the forward pass, or lives outside the model."
        yield finding(seen, "Make it an nn.Parameter in __init__.", node.location)
    tensors = model.contents.tensors
    touched = first_uses(model.trace.nodes)
    live = first_uses(model.scope.nodes)  # those on the way to an output
    trainable = [name for name in tensors if name in model.contents.trainable]
    registered = {id(tensor) for tensor in model.built.model.parameters()}
    saved = {id(tensor) for tensor in model.built.model.state_dict(keep_vars=True).values()}
    loose = [name for name in trainable if name in live and id(tensors[name]) not in registered]
    unsaved = [name for name in trainable if name in live and name not in loose and id(tensors[name]) not in saved]
    spare = spare_tensors(model)
    idle = [name for name in trainable if name in touched and name not in live and name not in spare]
    if model.built.access.is_chosen:  # which may leave a head's result aside
        last = end_of_the_blocks(parts)
        idle = [name for name in idle if touched[name].order < last]

    hint = "Use nn.Parameter for a tensor, and nn.ModuleList for a list of modules."
    yield from about(model, loose, "is not registered, so no optimiser trains it and no checkpoint holds it.", hint)
    yield from about(model, unsaved, "is missing from the state dict.", "A checkpoint must hold all that is trained.")
    hint = "Is a result overwritten or not assigned?"
    yield from about(model, idle, "is computed with, but the result never reaches the output.", hint, MISWIRED)
    shared = next(playing_two_roles(model), None)
    if shared:
        name, first, second = shared
        seen = f"`{name}` plays two roles: {role_in_words(first)}, and {role_in_words(second)}."
        hint = "Give each part its own module. `[layer] * n` repeats one layer."
        yield finding(seen, hint, second_use(model, first, second), follows=MISWIRED)
    read_by_python = dict(read_as_numbers(model))
    spare = [name for name in spare if name not in read_by_python]
    if spare and not model.built.access.is_of_a_part:  # whose other parts are not spare
        patterns = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in spare)
        yield Note(f"Spare parameters, which no result depends on: {', '.join(patterns)}.")
    parts.require_read()
    return Held(f"{len(live.keys() & trainable)} tensors are registered, saved and used once.")


@clause("training.parameters")
def test_connected(model):
    """Each trainable tensor in use is connected to the autograd graph."""
    model.require_vit()
    backward = model.study(verification)
    if backward.crash:
        raise Unverified("The backward pass crashes.", backward.crash.location, "equivalence.gradients")
    due = (first_uses(model.scope.nodes).keys() & beyond_unread_cuts(model)) - backward.connected
    cut_off = [name for name in model.contents.tensors if name in due]
    cut_at = detached_at(model, cut_off[0]) if cut_off else None
    yield from about(model, cut_off, "gets no gradient.", "Look for a detach, .data or no_grad.", location=cut_at)
    for name, location in read_as_numbers(model):
        seen = f"`{name}` gets no gradient, since Python reads it as a plain number."
        yield finding(seen, "Compute with the tensor itself, without .item() or float().", location)
        break
    return Held("Each gets a gradient.")


@clause("training.parameters")
def test_initialised(model):
    """Each tensor in use is given its numbers, by the constructor or by `init_weights()` or `reset_parameters()`.

    `torch.empty` holds whatever was in that memory: often zeros, and now and then 1e38 or NaN.
    """
    if model.built.borrowed:
        raise NotApplicable("It was given already built, so its constructor was not watched.")
    for name, found in unset_in_use(model):
        if found.filled_by:
            yield Note(f"The constructor leaves memory unset, so {found.filled_by} was called.")
        elif model.settings.weights is None:  # or else the checkpoint fills it
            seen = f"`{name}` is allocated and never filled, so it starts with whatever that memory held."
            hint = "Initialise it, as with nn.init.trunc_normal_ or torch.zeros."
            yield finding(seen, hint, found.location or first_uses(model.scope.nodes)[name].location)
            return None
    return Held("Each is initialised, or comes from the checkpoint.")


@clause("training.parameters")
def test_layers_are_called(model, builds):
    """A layer that is built and never called is spare, unless it fits a place that nothing else fills."""
    model.require_vit()
    classes = next(iter(builds.class_counts.values()), None)
    for layer in uncalled_layers(model, spare_tensors(model), classes):
        seen = f"`{layer.name}` is built and never called, and nothing else stands in the place of {layer.place}."
        yield finding(seen, "Call it here, or remove it.", layer.location)
        return None
    return Held("No spare layer fits an empty place.")


@clause("training.parameters")
def test_blocks_are_called(model, builds):
    """At the default sizes, every block that is built is called."""
    model.require_vit()
    run = at_the_defaults(builds)
    if run.skipped and builds.implementation.plan.obscure():
        raise NotApplicable(f"`{run.skipped[0]}` is never called, but an argument may pick the block to stop at.")
    if run.skipped:
        seen = f"At the default sizes, `{run.skipped[0]}` is built and never called."
        yield finding(seen, "Run every block that is built.", model.location, case=run.case)
    return Held("Every block runs at the default sizes.")


@clause("training.parameters")
def test_reloaded(model, builds):
    """A fresh model that is given this one's state dict gives the same results.

    A random table in a plain attribute is drawn anew with every model, so a checkpoint means nothing to the next.
    """
    model.require_vit()
    again = history.reloaded(builds)
    if again.error > TOLERANCE:
        why = f": `{again.unsaved[0]}` is not in it, and differs from one build to the next" if again.unsaved else ""
        seen = f"A fresh model that has loaded the state dict gives another output, by {again.error:.2g}{why}."
        hint = "Make it an nn.Parameter, or a buffer that is persistent."
        yield finding(seen, hint, again.location, follows=("training.eval",))
    return Held("A fresh model gives the same from the state dict.")


@clause("training.dropout")
def test_dropout(model, parts):
    """Each dropout or stochastic-depth mask is in its place, has mean 1 there, and differs between samples.

    An unscaled mask shifts activations between training and eval, and a shared one drops a branch for a whole
    batch. One on the stream drops all that the earlier blocks have made.
    """
    model.require_vit()
    train = model.study(training)
    found = misplaced(train)
    if found:
        yield found
        return None
    foreign = model.study(foreign_draws)
    if foreign.skipped_at:
        yield finding("One random draw skips a layer for the whole batch.", FOR_EACH, foreign.skipped_at[0])
        return None
    for mask in foreign.masks:
        if mask.is_shared:
            yield finding("One random mask is drawn for the whole batch.", FOR_EACH, mask.location)
            return None
        if abs(mask.mean - 1) > CERTAIN * mask.standard_error + TOLERANCE and not mask.is_reused:
            seen = f"In training, a mask from NumPy or Python has a mean of about {mask.mean:.2g} where it is applied."
            yield finding(seen, "Divide by the probability of keeping, once.", mask.location)
            return None
    if train.proof.mask_mean != 1:
        mean = train.proof.mask_mean
        seen = f"In training, a mask has mean {mean:.4g} where it is applied, so eval sees another scale."
        yield finding(seen, "Divide by the probability of keeping, once.", train.proof.mask_at)
    for mask in train.shared:
        # In JAX, and so in what is ported or exported from it, the attention's mask is shared to save random numbers.
        is_usual = mask.is_of_token_pairs and model.built.traits is not None
        yield finding("One random mask is drawn for the whole batch.", FOR_EACH, mask.location, only_warns=is_usual)
    parts.require_no_opaque()
    if not train.masks and foreign.masks:
        return Held("The masks from NumPy or Python have mean 1, and differ between samples.")
    if not train.masks and train.random_modules:
        drawing = some([f"`{path or 'the model'}`" for path in sorted(train.random_modules)])
        raise NotApplicable(f"What is drawn in {drawing} is no mask that multiplies or zeroes, and has no mean.")
    if not train.masks:
        raise NotApplicable(NO_MASKS)
    if train.proof.error > TOLERANCE:
        raise Unverified("Train and eval mode differ for another reason.", train.proof.departs_at, "equivalence.paths")
    return Held(f"{train.masks} random masks have mean 1, and differ between samples.")


@clause("training.dropout")
def test_rates(model, parts, builds):
    """A mask drops as often as its argument says. A rate may also rise from block to block, up to that."""
    model.require_vit()
    found = builds.study(rates.drops_by_rate)
    for option, drops in found.items():
        out_of_place = misplaced(drops, drops.case)
        doubled = [mask for mask in drops.masks if mask.is_doubled]
        wrong = at_other_rates(option, drops, parts)
        if out_of_place:
            yield out_of_place
        elif doubled:
            seen = f"With `{option.name}={rates.RATE}`, the attention weights go through dropout twice."
            yield finding(seen, "Drop them once.", doubled[0].location, case=drops.case)
        elif wrong:
            seen = f"With `{option.name}={rates.RATE}`, a mask drops {wrong[0].rates[0]:.3g} of the time"
            if wrong[0].block is not None:
                seen += "; block by block, " + ", ".join(f"{possible[0]:.3g}" for possible in drops.by_block)
            hint = "Expected that rate, or one that rises to it. Keep with 1 - rate."
            yield finding(f"{seen}.", hint, wrong[0].location, case=drops.case)
    if not found:
        raise NotApplicable("No argument is a rate.")
    if not any(drops.masks for drops in found.values()):
        raise NotApplicable("No rate brings about a mask of torch's here.")
    return Held("Each has the rate that is asked for.")


@clause("training.dropout")
def test_patch_dropout(builds):
    """Patch dropout keeps the prefix tokens, and each patch that it keeps has its own position and angles."""
    found = list(patch_dropout.selections(builds))
    for kept in found:
        if kept.tokens < kept.prefix + max(kept.patches):
            seen = "Patch dropout can drop a class or register token."
            yield finding(seen, "Draw among the patches alone.", kept.location, case=kept.case)
        elif not kept.keeps_places and kept.tokens == kept.prefix + min(kept.patches):  # or some patch is drawn twice
            seen = "After patch dropout, the tokens are not what the kept patches give at their own places."
            hint = "Add the positions before dropping, and pick the rotary angles and biases with the same indices."
            yield finding(seen, hint, kept.location, case=kept.case)
    if not found:
        raise NotApplicable("There is no patch dropout.")
    return Held("Patch dropout keeps each patch at its place.")


@clause("training.state", once=True)
def test_callers_tensors(model):
    """A call leaves the caller's image as it was. Otherwise a second view, a teacher or the next epoch gets another."""
    model.require_vit()
    for trains in (False, True):
        lines = model.writes(trains).image_at
        if lines:
            call = "A call in train mode" if trains else "A call"
            seen = f"{call} changes the caller's image in place."
            yield finding(seen, "Make a new tensor: x = (x - mean) / std.", lines[0])
            return None
    return Held("The caller's image is left as it was.")


@clause("training.state", once=True)
def test_history(model):
    """No result depends on earlier calls, running statistics aside, even if other weights were loaded in between.

    A cache that outlives its batch, its image size or its weights gives plausible numbers, and wrong ones.
    """
    model.require_vit()
    hint = "Compute it in each call, or key the cache by all that it depends on, the weights too."
    for earlier in history.histories(model):
        try:
            after = history.state_leak(model, earlier)
        except Crash as crash:
            yield crash.finding(hint)
            return None
        kept = f" That call has set `{after.kept[0]}`." if after.kept else ""
        if after.error > TOLERANCE:
            seen = f"After {earlier.words}, the output differs by {after.error:.2g} from a fresh model's."
        elif after.lost:
            seen = f"After {earlier.words}, `{after.lost[0]}` gets no gradient."
        elif after.overwritten:
            seen, hint = "A call overwrites the tensor that the call before it has returned.", "Return a new tensor."
        else:
            continue
        returned_at = model.main_value.location if model.has_main else model.location
        yield finding(seen + kept, hint, after.location or returned_at)
        return None
    return Held("No result depends on earlier calls.")


@clause("training.state")
def test_masks_are_fresh(model, builds):
    """Each training step draws its masks anew."""
    model.require_vit()
    case = rates.with_all_rates(builds)
    count, reused = history.reused_masks(case)
    foreign = case.study(foreign_draws).masks
    reused += [mask.location for mask in foreign if mask.is_reused]
    if reused:
        seen = "A second training step applies the random mask of the first."
        hint = "Draw it in each call, and do not seed the generator there."
        yield finding(seen, hint, reused[0], case=case.built.call)
    if not (count or foreign):
        raise NotApplicable(NO_MASKS)
    return Held("Each training step draws its own masks.")


@clause("training.start", once=True)
def test_start(model):
    """As constructed, in float32, the output *should* be finite, and a few steps should move every tensor in use.

    A zero head or a zero LayerScale only delays the others. Two zero layers in a row wait for each other for ever.
    """
    model.require_vit()
    crash = model.study(verification).crash
    if crash:
        raise Unverified("The backward pass crashes.", crash.location, "equivalence.gradients")
    run = model.study(start)
    if run.crash:
        raise Unverified("The backward pass crashes.", run.crash.location, "equivalence.gradients")
    if not run.is_finite:
        seen = f"From the constructor's weights, the output has NaN or infinite values in step {run.steps}."
        hint = "Look for a tensor that is left uninitialised, or a division by zero."
        yield finding(seen, hint, not_finite_at(model))
    hint = "Is the root or the norm of a zero token taken? Add an eps under the root."
    yield from about(model, run.not_finite, f"has a gradient that is not finite in step {run.steps}.", hint)
    hint = "Start at most one layer of each product at zero, and let the gradient reach it in train mode."
    seen = f"has not moved after {run.steps} steps of training."
    yield from about(model, run.still, seen, hint, follows=("equivalence.paths",))
    steps = "1 step" if run.steps == 1 else f"{run.steps} steps"
    return Held(f"Every tensor in use has moved after {steps}.")


@clause("training.start")
def test_start_at_the_defaults(model, builds):
    """As constructed at its default sizes, the model *should* give a finite output."""
    model.require_vit()
    run = at_the_defaults(builds)
    if run.is_finite is None:
        raise Unverified("At its default sizes the model is too large to run on numbers, so only shapes were checked.")
    if not run.is_finite:
        seen = "As constructed with the default arguments, the output has NaN or infinite values."
        yield finding(seen, "Scale the initial weights to the width and the depth.", model.location, case=run.case)
    return Held("The output is finite at the default sizes.")


def at_the_defaults(builds):
    try:
        return builds.study(default_run)
    except Crash as crash:
        raise Unverified("The model does not run at its default sizes.", crash.location, "shape.output") from None


def end_of_the_blocks(parts):
    """Return the number of the last operator of any branch, or infinity if no branch was read."""
    orders = []
    for part in parts.parts:
        if part.branches:
            orders += [node.order for node in part.nodes]
    return max(orders, default=math.inf)


def misplaced(masks, case=None):
    """Return a finding if a mask lies on the logits or on the stream."""
    if masks.on_logits:
        seen = "Dropout acts on the logits, before the softmax, so a dropped key keeps a weight."
        return finding(seen, "Drop the attention weights, after the softmax.", masks.on_logits[0], case=case)
    if masks.on_stream:
        seen = "A random mask acts on the stream that skips the branches."
        hint = "Put it on the branch alone: x = x + drop(branch(norm(x)))."
        return finding(seen, hint, masks.on_stream[0], case=case)
    return None


def at_other_rates(option, drops, parts):
    """List the masks that do not drop as often as the option asks."""
    if drops.rises:
        return []
    wrong = [mask for mask in drops.masks if not has_the_asked_rate(mask)]
    # Dropout may be weaker at some sites. Where the blocks lie in stages, each may have its own.
    is_met_somewhere = len(wrong) < len(drops.masks)
    if (is_met_somewhere and option.sets is Sets.DROPOUT) or not parts.is_one_stack:
        return [mask for mask in wrong if mask.rates[0] >= 1 - rates.RATE - rates.ROUNDING]
    return wrong


def has_the_asked_rate(mask):
    return any(abs(rate - rates.RATE) <= rates.ROUNDING for rate in mask.rates)


def about(model, names, seen, hint, follows=(), location=None):
    """Yield one finding for all the tensors `names`, if there are any, by default at the line that uses the first."""
    if names:
        others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        use = first_uses(model.trace.nodes).get(names[0])
        location = location or (use.location if use else model.location)
        yield finding(f"`{names[0]}`{others} {seen}", hint, location, follows=follows)
