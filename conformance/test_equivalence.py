"""Equivalence: the model against the reference, which holds the model's own weights."""

from contextlib import suppress

import torch

from vitspec.toolkit import (
    MEAN_DROPOUT,
    TOLERANCE,
    Agreement,
    Crash,
    Held,
    NotApplicable,
    Note,
    Rotations,
    Softmax,
    TooLarge,
    Unsupported,
    Unverified,
    batch,
    cannot_go_back_at,
    clause,
    compare_parts,
    detached_at,
    distance,
    dtype_name,
    finding,
    first_uses,
    long_reading,
    matches_the_reference,
    overwrites_at,
    precision,
    routes,
    size_in_words,
    some,
    start,
    train_gradients,
    training,
    verification,
)

MULTIPLE = 10.0  # correct models that order their sums differently stay within 3 times the reference's error
COARSEST = 4.0  # roundings, which is what a deep model is taken to lose where nothing can be run to measure it
LARGE_GRID = 32  # 512 pixels at a patch of 16
USUAL_HEAD = 32  # a head of that size has the frequencies that real ones do
TF32_ROUNDING = 2**-11  # TF32 keeps 10 bits of the mantissa
SHARP_ROUNDING = 2**-7  # half of float16's step at a logit of 30, which any attention weight may be off by
SAME_FUNCTION = "Every path must compute the same function."


@clause("equivalence.forward")
def test_forward(model, parts):
    """On fresh weights, images and batch sizes, outputs and every stage match the reference to 1e-9 in float64.

    The other clauses each rule out a known fault. This one rules out those that nobody thought of. A model that
    was read whole is compared from end to end; in any other, each part is given the model's own input to it.
    """
    stages = compared_stages(model)
    worst = max((stage.error for stage in stages), default=0.0)
    wrong = [stage for stage in stages if stage.error > TOLERANCE]
    if wrong:
        first = wrong[0]
        seen = f"The model first leaves the reference at `{first.name}`, by {first.error:.2g}; at worst by {worst:.2g}."
        yield finding(seen, f"Expected agreement to {TOLERANCE:g}.", first.location)
    parts.require_read()
    yield Agreement(worst)
    if not model.study(verification).gradients:
        require_separate_images(model)
        raise Unverified("On other weights and images, the model does not do what it did when it was traced.")
    return Held(f"{len(stages)} stages and outputs match the reference to {worst:.1e}.")


@clause("equivalence.forward")
def test_long_sequence(builds):
    """The model also matches the reference among hundreds of tokens, where it may take another path."""
    long = builds.study(long_reading)
    if long.deviations:
        found = long.deviations[0]
        seen = f"Among {long.tokens} tokens: {found.seen}"
        yield finding(seen, found.expected, found.location, case=long.case, follows=(found.clause,))
        return
    if long.stray and not long.stray.is_windowed and (long.stray.error or 0) > TOLERANCE:
        seen = f"Among {long.tokens} tokens, and not among a few, attention is off by {long.stray.error:.2g}."
        yield finding(seen, SAME_FUNCTION, long.stray.location, case=long.case)
    long.require_read()
    return Held(f"It computes the same among {long.tokens} tokens.")


@clause("equivalence.gradients")
def test_gradients(model, parts):
    """The gradients for the input and for every mapped trainable parameter match the reference's.

    A `detach()` or a hand-written backward pass leaves every output right, and trains another model.
    """
    backward = model.study(verification)
    if backward.crash:
        yield crash_on_the_way_back(model, backward.crash, torch.float64, train=False)
        return
    model.require_vit()
    wrong = [name for name, error in backward.gradients.items() if error > TOLERANCE]
    count = len(backward.gradients)
    worst = max(backward.gradients.values(), default=0)
    if wrong:
        named = wrong[-1] if wrong[-1] == "the input" else f"`{wrong[-1]}`"
        seen = f"{len(wrong)} of {count} gradients, such as that of {named}, are off by up to {worst:.2g}."
        hint = "If the forward pass agrees, look for a detach, .data or no_grad, or a hand-written backward."
        yield finding(seen, hint, detached_at(model))
    parts.require_read()
    require_agreement_in_float64(model)
    if not count:
        require_separate_images(model)
        raise Unverified("There is no gradient to compare.", None, "equivalence.forward")
    return Held(f"The gradients of {count} tensors match to {worst:.1e}.")


@clause("equivalence.gradients", once=True)
def test_backward_in_float32(model):
    """The backward pass runs in train mode and in float32, where `.float()` makes no copy."""
    model.require_vit()
    try:
        model.study(training)
    except Crash as crash:
        raise Unverified("The model does not run in train mode.", crash.location, "equivalence.paths") from None
    first_steps = model.study(start)
    if first_steps.crash:
        yield crash_on_the_way_back(model, first_steps.crash, torch.float32, train=True)
    return Held("A training step runs in float32.")


@clause("equivalence.paths", once=True)
def test_every_route(model):
    """The model computes one function under every condition, to 1e-9, with each random mask at its mean.

    The conditions are float32, bfloat16, float16 and autocast; gradients, no_grad and inference_mode; eval and train;
    one image and several. A route that is not the proved one is computed again in float64, so rounding hides nothing.
    Otherwise the model that is served is not the one that was trained, and neither is the one that was verified.
    """
    model.require_vit()
    found = model.study(routes.every_route)
    yield from departures_of(found)
    others = "1 other route" if found.replayed == 1 else f"{found.replayed} other routes"
    proved = f"the proved route, or {others} with the same result" if found.replayed else "the proved route"
    return Held(f"In {found.conditions} conditions of dtype, mode and batch it takes {proved}.")


@clause("equivalence.paths")
def test_usual_routes(model, parts):
    """So it does at each size, as it is trained, validated and served. A kernel may be chosen by the size of a head."""
    model.require_vit()
    yield from departures_of(model.study(routes.usual_routes))
    train = model.study(training)
    if train.detour:
        yield from gradients_in_train_mode(model)
    parts.require_no_opaque()
    if train.eval_modules:
        kept = some([f"`{path or 'the model'}`" for path in sorted(train.eval_modules)])
        return Held(f"So it does at each size, with {kept} kept in eval mode.")
    return Held("So it does at each size.")


@clause("equivalence.paths")
def test_routes_on_other_images(model, builds):
    """So it does on an image of another size than its own, and among hundreds of tokens."""
    model.require_vit()
    surveys = builds.study(routes.routes_at_other_sizes)
    for found in surveys:
        yield from departures_of(found)
    if not surveys:
        raise NotApplicable("It takes one image size.")
    return Held(f"So it does on {' and '.join(found.size for found in surveys)} images.")


@clause("equivalence.paths", once=True)
def test_training_step(model):
    """A training step gives the gradients that eval mode does, on images that ask for none.

    A re-entrant checkpoint builds no graph unless one of its inputs asks for one, as it does not behind a frozen stem.
    """
    model.require_vit()
    yield from gradients_in_train_mode(model)
    return Held("So do their gradients.")


@clause("equivalence.paths", once=True)
def test_channels_last(model):
    """An image gives the same output in the memory format channels_last, which is how a decoded picture arrives."""
    model.require_torch()
    model.require_vit()
    images = model.images(model.batch)
    if images.ndim != 4:
        raise NotApplicable("It takes clips or signals, which have no channels_last.")
    hint = "Do not rely on strides: use reshape, unfold or rearrange, or call contiguous() first."
    try:
        returned = model.run(images.contiguous(memory_format=torch.channels_last), "on a channels_last image")
    except Crash as crash:
        if crash.is_refusal:
            raise NotApplicable(f"It refuses a channels_last image. {crash}") from None
        yield crash.finding(hint)
        return None
    error = distance(model.by_image(returned, len(images)), model.study(batch).outputs)
    if error > TOLERANCE:
        strided = [node for node in model.scope.nodes if node.name == "as_strided"]
        location = model.recovery.sites.get("patch_embed")
        if strided and strided[0].location:
            location = strided[0].location
        yield finding(f"On a channels_last image the output differs by {error:.2g}.", hint, location)
    return Held("So does channels_last.")


@clause("equivalence.paths")
def test_accelerator_kernels(model):
    """An accelerator computes what the CPU does, on each of its fused kernels.

    They do not take float64, so they are held to the bound of `beyond_rounding`. A cast that crashes or rounds badly
    on the CPU too is no fault of the device's path, and only warns, under equivalence.precision.
    """
    device, agreeing = model.settings.device, []
    if device == "cpu":
        raise NotApplicable("No accelerator is named.")
    model.require_vit()
    for name, dtype in precision.dtypes(model).items():
        with suppress(Crash, Unsupported):  # on the CPU, or for want of an operator
            if dtype is not torch.float32:
                precision.own_error(model, dtype, "cpu")
            counterexample = on_the_device(model, dtype)
            if counterexample:
                yield counterexample
                return None
            agreeing.append(name)
    if not agreeing:
        raise Unverified(f"torch cannot run the model on {device}.")
    return Held(f"So do the kernels of {device}, in {', '.join(agreeing)}.")


@clause("equivalence.paths", once=True)
def test_autocast(model):
    """Under bfloat16 autocast, with gradients on, the model computes the same function up to rounding."""
    model.require_torch()
    model.require_vit()
    in_eval = model.study(verification)
    if in_eval.crash:
        raise Unverified("The backward pass crashes.", in_eval.crash.location, "equivalence.gradients")
    try:
        mixed = precision.under_autocast(model)
        precision.under_autocast(model, model.study(training).eval_modules)
    except Unsupported as missing:
        raise NotApplicable(f"There is no such path on this device. {missing}") from None
    except Crash as crash:
        if crash.is_refusal:
            raise NotApplicable(f"It refuses autocast. {crash}") from None
        yield crash.finding("Under autocast, products are in 16 bits and weights are not. Cast where they meet.")
        return None
    lost = [name for name in model.contents.tensors if name in in_eval.moving - mixed.connected]
    if lost:
        location = first_uses(model.scope.nodes)[lost[0]].location
        yield finding(f"Under autocast `{lost[0]}` gets no finite gradient.", SAME_FUNCTION, location)
        return None
    error = precision.error_of(model, model.by_image(mixed.outputs, model.batch))
    excess = beyond_rounding(model, torch.bfloat16, error)
    if excess:
        seen = f"Under bfloat16 autocast the error is {error:.1e}, {excess}."
        yield finding(seen, SAME_FUNCTION, model.trace.downcast_at)
    return Held("So does autocast.")


@clause("equivalence.precision")
def test_precision(model, parts):
    """In float32 and bfloat16 the error *should* stay within a stated multiple of the reference's own.

    Formulas that agree in float64 can cancel or overflow at the precision that people run.
    """
    parts.require_read()
    require_agreement_in_float64(model)
    for node in model.scope.nodes:
        if node.name == MEAN_DROPOUT:
            raise Unverified("Dropout in eval mode hides the rounding error.", node.location, "training.eval")
    errors = []
    for name, dtype in precision.dtypes(model).items():
        try:
            error = precision.own_error(model, dtype, model.settings.device)
        except Crash as crash:
            yield crash.finding("Give new tensors the dtype and device of the input.")
            return
        errors.append(f"{error:.1e} in {name}")
        excess = excessive(model, dtype, error)
        if excess:
            hint = f"At most {MULTIPLE:g} times is expected. Look for a narrowing cast, or large numbers that cancel."
            yield finding(f"The error is {errors[-1]}, {excess}.", hint, model.trace.downcast_at)
            return
    return Held(f"The error is {' and '.join(errors)}, within {MULTIPLE:g} times the reference's.")


@clause("equivalence.precision", once=True)
def test_runs_in_16_bits(model):
    """After a cast to 16 bits, and under float16 autocast, the model *should* run in every mode."""
    model.require_torch()
    model.require_vit()
    found = model.study(routes.every_route)
    for crash in found.mixed_dtypes[:1]:
        yield crash.finding("Give new tensors the dtype of the input, and take a mask's number from torch.finfo.")
    if found.departure:
        raise Unverified("Not every condition was listed.", found.departure.location, "equivalence.paths")
    return Held("It runs in 16 bits in every mode.")


@clause("equivalence.precision", once=True)
def test_large_logits(model):
    """Under float16 autocast with logits of about 30, the error *should* stay within a multiple of the reference's.

    Training makes such logits, and float16 ends at 65504.
    """
    model.require_torch()
    require_agreement_in_float64(model)
    model.require_reference()
    try:
        error, usual = precision.errors_with_large_logits(model)
    except Crash as crash:
        yield crash.finding("Is a constant too large for float16? For a mask, take torch.finfo(x.dtype).min.")
        return
    if error > MULTIPLE * max(usual, SHARP_ROUNDING):
        seen = f"Under float16 autocast with large logits the error is {error:.1e}, and the reference's is {usual:.1e}."
        location = precision.float16_overflows_at(model) or model.recovery.measured(Softmax)[0].location
        yield finding(seen, "Take the softmax and the norms in float32.", location)
    return Held(f"Under float16 autocast with large logits it is {error:.1e}.")


@clause("equivalence.precision")
def test_rotary_angles(model, builds):
    """After `.to(torch.bfloat16)`, the angles of rotary positions on a large grid *should* keep their precision.

    bfloat16 holds 20 radians to an eighth, and whole numbers only up to 256.
    """
    model.require_torch()
    rotations = model.recovery.measured(Rotations)
    if not rotations:
        raise NotApplicable("There are no rotary positions.")
    large = model
    if len(model.built.input_shape) == 3:  # an image, and no clip or signal
        with suppress(Crash, TooLarge):
            large = builds.changed(grid=(LARGE_GRID, LARGE_GRID), head_size=USUAL_HEAD)
    angles = precision.angles_in_bfloat16(large)
    size = size_in_words(large.built.input_shape[1:])
    hint = "Keep the angles in float32, and cast only their cos and sin."
    if angles.made_real:
        seen = f"After .to(torch.bfloat16), the complex buffer `{angles.made_real[0]}` has lost its imaginary part."
        yield finding(seen, hint, rotations[0].location)
    elif angles.error > MULTIPLE * one_rounding(torch.bfloat16):
        seen = f"In bfloat16, rotary angles on a {size} image are off by up to {angles.error:.2g} radians."
        yield finding(seen, hint, angles.location, case=large.built.call)
    return Held(f"Rotary angles on a {size} image keep their precision.")


def departures_of(found):
    """Yield a finding for a route that does not do what was proved, and a note for each that could not be proved."""
    model, departure = found.model, found.departure
    at_size = f" on {found.size} images" if found.size else ""
    for reason in found.absent[:1]:
        yield Note(f"Some routes were not listed. {reason}")
    if departure:
        seen, expected = departure_in_words(departure, f"{departure.condition}{at_size}")
        follows = ("training.dropout",) if departure.mask_mean != 1 else ()
        yield finding(seen, expected, departure.location, follows=follows, case=model.built.call if at_size else None)
        return
    for route in found.unproved:
        why = f"A route in {dtype_name(route.condition.dtype)} cannot be computed again in float64: {route.reason}."
        if route.error is None:
            raise Unverified(f"{why} Nor can its outputs be compared with those of eval mode.", route.location)
        excess = beyond_the_rounding_of(route, model)
        if excess:
            yield finding(f"{why} Its error is {route.error:.1e}, {excess}.", SAME_FUNCTION, route.location)
            return
        yield Note(f"{why} It was held only to the rounding of its dtype.")


def beyond_the_rounding_of(route, model):
    """Say how far a route exceeds its dtype's rounding. On the CPU, a plain run may be that very route."""
    dtype = route.condition.dtype
    if route.condition.device != "cpu":
        return beyond_rounding(model, dtype, route.error)
    if matches_the_reference(model):
        return excessive(model, dtype, route.error)
    roundings = route.error / one_rounding(dtype)
    return f"{roundings:.0f} roundings" if roundings > MULTIPLE * COARSEST else None


def departure_in_words(departure, when):
    """Return what was seen under a condition, and what to do."""
    opening = when[0].upper() + when[1:]
    if departure.crash:
        hint = "It runs in other conditions, and must in this one."
        if departure.condition.autocast:
            hint = "Under autocast, products are in 16 bits and weights are not. Cast where they meet."
        return f"The model crashes {when}: {departure.crash.error}", hint
    if departure.cut_off:
        return f"{opening}, `{departure.cut_off}` gets no gradient.", "Look for a detach, .data or no_grad."
    if departure.overwritten:
        return f"{opening}, a call changes `{departure.overwritten}` in place.", "Compute a new tensor instead."
    if departure.has_limit is not None:
        here, otherwise = ("clamps", "does not") if departure.has_limit else ("does not clamp", "does")
        return (
            f"{opening}, it {here} numbers that training may make large, and otherwise it {otherwise}.",
            SAME_FUNCTION,
        )
    if departure.drops and not departure.condition.train:
        return f"{opening}, dropout stays on in eval mode.", "Tie it to the mode: `p if self.training else 0.0`."
    if departure.drops:
        here, usual = map(masks_in_words, departure.drops)
        return f"{opening}, it drops {here}, and otherwise {usual}.", "Give every path the same dropout."
    if departure.condition.train:
        seen = f"{opening}, with each random mask at its mean, the output differs from eval's by {departure.error:.2g}."
        return seen, SAME_FUNCTION
    return f"{opening}, the output differs by {departure.error:.2g}, and not by rounding.", SAME_FUNCTION


def require_separate_images(model):
    """The reference takes each image by itself, so it cannot be held against a model that mixes them."""
    together = model.study(batch)
    if together.mixes:
        raise Unverified("The images of a batch are mixed with each other.", together.mixed_at, "permutation.batch")


def masks_in_words(drops):
    return " and ".join(f"{rate:.3g} of {count} numbers" for rate, count in sorted(drops.items())) or "nothing"


def crash_on_the_way_back(model, crash, dtype, train):
    """Return the finding for a backward pass that raises, at the line of the forward pass that is to blame."""
    if crash.location:
        return crash.finding("A model must be trainable: correct this backward.")
    location = overwrites_at(model, dtype, train)
    if location:
        hint = "This line overwrites a tensor that the backward pass needs. Compute a new tensor instead."
    else:
        location = cannot_go_back_at(model, dtype, train)
        hint = "A model must be trainable: give this step a derivative, or detach it."
    return finding(str(crash), hint, location, case=crash.case)


def gradients_in_train_mode(model):
    """Yield a finding if a training step loses a gradient, or gets another one than eval mode does."""
    in_eval = model.study(verification)
    if in_eval.crash:
        raise Unverified("The backward pass crashes.", in_eval.crash.location, "equivalence.gradients")
    step = model.study(train_gradients)
    if step.missing:
        others = f" (and {len(step.missing) - 1} more)" if len(step.missing) > 1 else ""
        seen = f"In train mode, on images that ask for no gradient, `{step.missing[0]}`{others} gets none."
        yield finding(seen, "Look for a detach or no_grad, or pass use_reentrant=False to checkpoint.", step.cut_at)
    elif step.error is None:
        raise Unverified("A training step cannot be repeated with the same masks, so its gradients were not compared.")
    elif step.error > TOLERANCE:
        if max(in_eval.gradients.values(), default=0) > TOLERANCE:
            raise Unverified("The gradients are off in eval mode already.", None, "equivalence.gradients")
        seen = f"In train mode the outputs agree with eval's, but the gradients differ by {step.error:.2g}."
        yield finding(seen, SAME_FUNCTION, step.cut_at)


def on_the_device(model, dtype):
    """Return a finding if the model crashes on the device in `dtype`, or if some kernel leaves what the CPU gives."""
    for kernel in (None, *precision.KERNELS):
        try:
            error = precision.error_on_kernel(model, dtype, kernel)
        except Crash as crash:
            return crash.finding("Give new tensors the device of the input, and make constant ones buffers.")
        if error is None:
            continue  # the kernel does not take this dtype and size
        excess = beyond_rounding(model, dtype, error)
        if not excess:
            continue
        if dtype is torch.float32 and error <= MULTIPLE * TF32_ROUNDING and precision.asks_for_tf32(model):
            continue
        how = f"With the {kernel.name} kernel" if kernel else f"On {model.settings.device}"
        seen = f"{how} the error is {error:.1e} in {dtype_name(dtype)}, {excess}."
        return finding(seen, SAME_FUNCTION, precision.device_departs_at(model, dtype))
    return None


def beyond_rounding(model, dtype, error):
    """Say by how much the error of one path exceeds what `dtype` explains, or return None if it does not.

    The measure is the reference's error. Where there is no reference, or the model rounds badly on its plain path too,
    which only warns, it is the model's own error there.
    """
    least = one_rounding(dtype)
    if error <= MULTIPLE * least:
        return None
    if not matches_the_reference(model):
        own = plain_error(model, dtype, otherwise=COARSEST * least)
        if error <= MULTIPLE * own:
            return None
        return f"{error / own:.0f} times that of a plain run"
    excess = excessive(model, dtype, error)
    if excess:
        own = plain_error(model, dtype, otherwise=least)
        if error <= MULTIPLE * own and excessive(model, dtype, own):
            return None
    return excess


def plain_error(model, dtype, otherwise):
    """Return the model's error in `dtype` on the CPU, or `otherwise` if it does not run there."""
    try:
        return max(precision.own_error(model, dtype, "cpu"), one_rounding(dtype))
    except (Crash, Unsupported):
        return otherwise


def excessive(model, dtype, error):
    """Say how many times the reference's error this one is, or return None if that is within `MULTIPLE`.

    The reference's error counts as at least one rounding, lest a lucky reference set the bar.
    """
    least = one_rounding(dtype)
    if error <= MULTIPLE * least:
        return None
    usual = max(precision.reference_error(model, dtype), least)
    if error <= MULTIPLE * usual:
        return None
    return f"{error / usual:.0f} times the reference's"


def one_rounding(dtype):
    return torch.finfo(dtype).eps / 2


def compared_stages(model):
    return model.study(verification if model.recovery.is_whole else compare_parts).stages


def require_agreement_in_float64(model):
    if any(stage.error > TOLERANCE for stage in compared_stages(model)):
        raise Unverified("The model differs from the reference in float64 already.", None, "equivalence.forward")
