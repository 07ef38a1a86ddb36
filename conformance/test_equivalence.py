"""Equivalence: the model against the reference, which holds the model's own weights."""

from contextlib import suppress

import torch

from vitspec.measuring import autocast, precision
from vitspec.measuring.angles import angles_in_bfloat16
from vitspec.measuring.backward_crash import cannot_go_back_at, overwrites_at
from vitspec.measuring.batch import batch
from vitspec.measuring.builds import TooLarge
from vitspec.measuring.by_part import compare_parts
from vitspec.measuring.long_sequence import long_reading
from vitspec.measuring.parameters import first_uses
from vitspec.measuring.start import start
from vitspec.measuring.train_gradients import train_gradients
from vitspec.measuring.train_mode import training
from vitspec.measuring.verification import detached_at, matches_the_reference, verification
from vitspec.naming import dtype_name, some
from vitspec.outcome import Agreement, Crash, Held, NotApplicable, Unsupported, Unverified
from vitspec.recovery.measurements import Rotations, Softmax
from vitspec.recovery.views import relative_error
from vitspec.results import TOLERANCE, size_in_words
from vitspec.rules import clause, finding
from vitspec.tracing.differences import path_departs_at
from vitspec.tracing.graph import MEAN_DROPOUT

MULTIPLE = 10.0  # correct models that order their sums differently stay within 3 times the reference's error
COARSEST = 4.0  # roundings, which is what a deep model is taken to lose where nothing can be run to measure it
LARGE_GRID = 32  # 512 pixels at a patch of 16
USUAL_HEAD = 32  # a head of that size has the frequencies that real ones do
TF32_ROUNDING = 2**-11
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
    if first := next((stage for stage in stages if stage.error > TOLERANCE), None):
        seen = f"The model first leaves the reference at `{first.name}`, by {first.error:.2g}; at worst by {worst:.2g}."
        yield finding(seen, f"Expected agreement to {TOLERANCE:g}.", first.location)
    parts.require_read()
    yield Agreement(worst)
    if not model.study(verification).gradients:
        raise Unverified("On other weights and images, the model does not do what it did when it was traced.")
    return Held(f"{len(stages)} stages and outputs match the reference to {worst:.1e}.")


@clause("equivalence.forward")
def test_long_sequence(builds):
    """So they do among hundreds of tokens, where a model may take another path."""
    long = builds.study(long_reading)
    for found in long.deviations:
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
    count, worst = len(backward.gradients), max(backward.gradients.values(), default=0)
    if wrong:
        named = wrong[-1] if wrong[-1] == "the input" else f"`{wrong[-1]}`"
        seen = f"{len(wrong)} of {count} gradients, such as that of {named}, are off by up to {worst:.2g}."
        hint = "If the forward pass agrees, look for a detach, .data or no_grad, or a hand-written backward."
        yield finding(seen, hint, detached_at(model))
    parts.require_read()
    require_agreement_in_float64(model)
    if not count:
        raise Unverified("There is no gradient to compare.", None, "equivalence.forward")
    return Held(f"The gradients of {count} tensors match to {worst:.1e}.")


@clause("equivalence.gradients", once=True)
def test_backward_in_float32(model):
    """The backward pass also runs in train mode and in float32, where `.float()` makes no copy."""
    model.require_vit()
    try:
        model.study(training)
    except Crash as crash:
        raise model.behind("equivalence.paths", "The model does not run in train mode.", crash.location) from None
    if crash := model.study(start).crash:
        yield crash_on_the_way_back(model, crash, torch.float32, train=True)
    return Held("A training step runs in float32.")


@clause("equivalence.paths")
def test_kernels(model):
    """Fused and explicit kernels, and grad and no-grad, all agree.

    Otherwise the model that is served is not the one that was trained.
    """
    model.require_vit()
    explicit = model.study(batch).outputs
    runs = [("With the model's own kernels", True, model.batch), ("Under no_grad", False, model.batch)]
    if not model.crash_alone:
        runs.append(("On one image under no_grad", False, 1))
    for path, grad, count in runs:
        images = model.images(model.batch)[-count:]
        run = model.in_float64(images, path.lower(), grad=grad)
        outputs = model.by_image(model.outputs(run), count)
        error = max(relative_error(outputs[name], explicit[name][-count:]) for name in explicit)
        if error > TOLERANCE:
            location = path_departs_at(model.record(run), model.record(model.in_float64(images, "")))
            yield finding(f"{path}, the output differs by {error:.2g}.", SAME_FUNCTION, location)
            return
    return Held("Fused and explicit attention agree, as do grad and no-grad.")


@clause("equivalence.paths")
def test_train_mode(model, parts):
    """So do eval and train mode, once each random mask is replaced by its mean."""
    model.require_vit()
    train = model.study(training)
    if train.error > TOLERANCE:
        seen = f"In train mode, with each random mask at its mean, the output differs from eval's by {train.error:.2g}."
        yield finding(seen, SAME_FUNCTION, train.departs_at, follows=("training.dropout",) * (train.mask_mean != 1))
    elif train.detour:
        yield from gradients_in_train_mode(model)
    parts.require_no_opaque()
    if train.eval_modules:
        kept = some([f"`{path or 'the model'}`" for path in sorted(train.eval_modules)])
        return Held(f"So do eval and train, with {kept} kept in eval mode.")
    return Held("So do eval and train.")


@clause("equivalence.paths", once=True)
def test_training_step(model):
    """So do their gradients, on images that ask for none.

    A re-entrant checkpoint builds no graph unless one of its inputs asks for one, as it does not behind a frozen stem.
    """
    model.require_vit()
    yield from gradients_in_train_mode(model)
    return Held("So do their gradients.")


@clause("equivalence.paths", once=True)
def test_channels_last(model):
    """So does an image in the memory format channels_last, which is how a decoded picture arrives."""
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
    outputs = model.by_image(returned, len(images))
    error = max(relative_error(outputs[name], rows) for name, rows in model.study(batch).outputs.items())
    if error > TOLERANCE:
        strided = (node.location for node in model.scope.nodes if node.name == "as_strided")
        location = next(strided, None) or model.recovery.sites.get("patch_embed")
        yield finding(f"On a channels_last image the output differs by {error:.2g}.", hint, location)
    return Held("So does channels_last.")


@clause("equivalence.paths")
def test_accelerator_kernels(model):
    """An accelerator computes what the CPU does, on each of its fused kernels.

    They do not take float64, so they are held to the bound on rounding below. A cast that crashes or rounds badly on
    the CPU too is no fault of the device's path, and only warns, below.
    """
    device, agreeing = model.settings.device, []
    if device == "cpu":
        raise NotApplicable("No accelerator is named.")
    model.require_vit()
    for name, dtype in precision.dtypes(model).items():
        with suppress(Crash, Unsupported):  # on the CPU, or for want of an operator
            if dtype is not torch.float32:
                precision.own_error(model, dtype, "cpu")
            if counterexample := on_the_device(model, dtype):
                yield counterexample
                return None
            agreeing.append(name)
    if not agreeing:
        raise Unverified(f"torch cannot run the model on {device}.")
    return Held(f"So do the kernels of {device}, in {', '.join(agreeing)}.")


@clause("equivalence.paths", once=True)
def test_autocast(model):
    """bfloat16 autocast with gradients on computes the same too, to the bound on rounding below."""
    model.require_torch()
    model.require_vit()
    if (in_eval := model.study(verification)).crash:
        raise Unverified("The backward pass crashes.", in_eval.crash.location, "equivalence.gradients")
    try:
        mixed = autocast.under_autocast(model)
        autocast.under_autocast(model, model.study(training).eval_modules)
    except Unsupported as missing:
        raise NotApplicable(f"There is no such path on this device. {missing}") from None
    except Crash as crash:
        if crash.is_refusal:
            raise NotApplicable(f"It refuses autocast. {crash}") from None
        yield crash.finding("Under autocast, products are in 16 bits and weights are not. Cast where they meet.")
        return None
    if lost := [name for name in model.contents.tensors if name in in_eval.moving - mixed.connected]:
        location = first_uses(model.scope.nodes)[lost[0]].location
        yield finding(f"Under autocast `{lost[0]}` gets no finite gradient.", SAME_FUNCTION, location)
        return None
    error = precision.error_of(model, model.by_image(mixed.outputs, model.batch))
    if excess := beyond_rounding(model, torch.bfloat16, error):
        seen = f"Under bfloat16 autocast the error is {error:.1e}, {excess}."
        yield finding(seen, SAME_FUNCTION, autocast.parts_at(model))
    return Held("So does autocast.")


@clause("equivalence.precision")
def test_precision(model, parts):
    """In float32 and bfloat16 the error *should* stay within a stated multiple of the reference's own.

    Formulas that agree in float64 can cancel or overflow at the precision that people run.
    """
    parts.require_read()
    require_agreement_in_float64(model)
    if noisy := next((node for node in model.scope.nodes if node.name == MEAN_DROPOUT), None):
        raise Unverified("Dropout in eval mode hides the rounding error.", noisy.location, "training.eval")
    errors = []
    for name, dtype in precision.dtypes(model).items():
        try:
            error = precision.own_error(model, dtype, model.settings.device)
        except Crash as crash:
            yield crash.finding("Give new tensors the dtype and device of the input.")
            return
        errors.append(f"{error:.1e} in {name}")
        if excess := excessive(model, dtype, error):
            hint = f"At most {MULTIPLE:g} times is expected. Look for a narrowing cast, or large numbers that cancel."
            yield finding(f"The error is {errors[-1]}, {excess}.", hint, model.trace.downcast_at)
            return
    return Held(f"The error is {' and '.join(errors)}, within {MULTIPLE:g} times the reference's.")


@clause("equivalence.precision", once=True)
def test_large_logits(model):
    """So it should under float16 autocast with logits of about 30, as training makes them. float16 ends at 65504."""
    model.require_torch()
    require_agreement_in_float64(model)
    model.require_reference()
    try:
        error, usual = autocast.errors_with_large_logits(model)
    except Crash as crash:
        yield crash.finding("Is a constant too large for float16? For a mask, take torch.finfo(x.dtype).min.")
        return
    if error > MULTIPLE * max(usual, SHARP_ROUNDING):
        seen = f"Under float16 autocast with large logits the error is {error:.1e}, and the reference's is {usual:.1e}."
        softmax = next(iter(model.recovery.measured(Softmax)))
        yield finding(
            seen, "Take the softmax and the norms in float32.", autocast.overflows_at(model) or softmax.location
        )
    return Held(f"Under float16 autocast with large logits it is {error:.1e}.")


@clause("equivalence.precision")
def test_rotary_angles(model, builds):
    """After `.to(torch.bfloat16)`, so should the angles of rotary positions on a large grid.

    bfloat16 holds 20 radians to an eighth, and whole numbers only up to 256.
    """
    model.require_torch()
    if not (rotations := model.recovery.measured(Rotations)):
        raise NotApplicable("There are no rotary positions.")
    try:
        is_image = len(model.built.input_shape) == 3
        large = builds.changed(grid=(LARGE_GRID,) * 2, head_size=USUAL_HEAD) if is_image else model
    except (Crash, TooLarge):
        large = model
    angles, hint = angles_in_bfloat16(large), "Keep the angles in float32, and cast only their cos and sin."
    if angles.made_real:
        seen = f"After .to(torch.bfloat16), the complex buffer `{angles.made_real[0]}` has lost its imaginary part."
        yield finding(seen, hint, rotations[0].location)
    elif angles.error > MULTIPLE * torch.finfo(torch.bfloat16).eps / 2:
        size = size_in_words(large.built.input_shape[1:])
        seen = f"In bfloat16, rotary angles on a {size} image are off by up to {angles.error:.2g} radians."
        yield finding(seen, hint, angles.location, case=large.built.call)
    return Held(f"Rotary angles on a {size_in_words(large.built.input_shape[1:])} image keep their precision.")


def crash_on_the_way_back(model, crash, dtype, train):
    """The finding for a backward pass that raises, at the line of the forward pass that is to blame."""
    if crash.location:
        return crash.finding("A model must be trainable: correct this backward.")
    if location := overwrites_at(model, dtype, train):
        hint = "This line overwrites a tensor that the backward pass needs. Compute a new tensor instead."
    else:
        location = cannot_go_back_at(model, dtype, train)
        hint = "A model must be trainable: give this step a derivative, or detach it."
    return finding(str(crash), hint, location, case=crash.case)


def gradients_in_train_mode(model):
    in_eval = model.study(verification)
    if in_eval.crash:
        raise Unverified("The backward pass crashes.", in_eval.crash.location, "equivalence.gradients")
    step = model.study(train_gradients)
    if step.missing:
        others = f" (and {len(step.missing) - 1} more)" * (len(step.missing) > 1)
        seen = f"In train mode, on images that ask for no gradient, `{step.missing[0]}`{others} gets none."
        yield finding(seen, "Look for a detach or no_grad, or pass use_reentrant=False to checkpoint.", step.cut_at)
    elif step.error is None:
        raise Unverified("A training step cannot be repeated with the same masks, so its gradients were not compared.")
    elif step.error > TOLERANCE:
        if max(in_eval.gradients.values(), default=0) > TOLERANCE:
            raise model.behind("equivalence.gradients", "The gradients are off in eval mode already.")
        seen = f"In train mode the outputs agree with eval's, but the gradients differ by {step.error:.2g}."
        yield finding(seen, SAME_FUNCTION, step.cut_at)


def on_the_device(model, dtype):
    """A finding if the model crashes on the device in `dtype`, or if some kernel leaves what the CPU gives."""
    for kernel in (None, *precision.KERNELS):
        try:
            error = precision.error_on_kernel(model, dtype, kernel)
        except Crash as crash:
            return crash.finding("Give new tensors the device of the input, and make constant ones buffers.")
        if error is None or not (excess := beyond_rounding(model, dtype, error)):
            continue
        if dtype is torch.float32 and error <= MULTIPLE * TF32_ROUNDING and precision.asks_for_tf32(model):
            continue
        how = f"With the {kernel.name} kernel" if kernel else f"On {model.settings.device}"
        seen = f"{how} the error is {error:.1e} in {dtype_name(dtype)}, {excess}."
        return finding(seen, SAME_FUNCTION, precision.device_departs_at(model, dtype))
    return None


def beyond_rounding(model, dtype, error):
    """By how much the error of one path exceeds what `dtype` explains, in words. None if it does not.

    The measure is the reference's error. Where there is no reference, or the model rounds badly on its plain path too,
    which only warns, it is the model's own error there.
    """
    least = torch.finfo(dtype).eps / 2
    if error <= MULTIPLE * least:
        return None
    has_reference = matches_the_reference(model)
    excess = excessive(model, dtype, error) if has_reference else None
    if has_reference and not excess:
        return None
    try:
        own = max(precision.own_error(model, dtype, "cpu"), least)
    except (Crash, Unsupported):
        own = least if has_reference else COARSEST * least
    if error <= MULTIPLE * own and (not has_reference or excessive(model, dtype, own)):
        return None
    return excess or f"{error / own:.0f} times that of a plain run"


def excessive(model, dtype, error):
    """The reference's error counts as at least half of the dtype's eps, lest a lucky reference set the bar."""
    least = torch.finfo(dtype).eps / 2
    if error <= MULTIPLE * least:
        return None
    usual = max(precision.reference_error(model, dtype), least)
    return None if error <= MULTIPLE * usual else f"{error / usual:.0f} times the reference's"


def compared_stages(model):
    return model.study(verification if model.recovery.architecture else compare_parts).stages


def require_agreement_in_float64(model):
    if any(stage.error > TOLERANCE for stage in compared_stages(model)):
        raise Unverified("The model differs from the reference in float64 already.", None, "equivalence.forward")
