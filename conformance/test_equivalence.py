"""Equivalence: the model against the reference, which holds the model's own weights."""

import torch

from vitspec.measuring import autocast, precision
from vitspec.measuring.alone import last_alone, last_image, last_without_gradients
from vitspec.measuring.angles import angles_in_bfloat16
from vitspec.measuring.batch import batch
from vitspec.measuring.builds import LeftOut
from vitspec.measuring.by_part import compare_parts
from vitspec.measuring.long_sequence import long_reading
from vitspec.measuring.parameters import first_uses
from vitspec.measuring.train_gradients import train_gradients
from vitspec.measuring.train_mode import training
from vitspec.measuring.verification import detached_at, matches_the_reference, verification
from vitspec.outcome import Crash, NotApplicable, Unsupported, Unverified
from vitspec.recovery.measurements import Rotations, Softmax
from vitspec.recovery.views import relative_error
from vitspec.results import TOLERANCE, size_in_words
from vitspec.rules import clause, finding
from vitspec.tracing.differences import departures
from vitspec.tracing.graph import MEAN_DROPOUT

MULTIPLE = 10.0  # correct models that order their sums differently stay within 3 times the reference's error
LARGE_GRID, USUAL_HEAD = (
    32,
    32,
)  # 512 pixels at a patch of 16; a head of that size has the frequencies that real ones do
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
    model.error = worst
    if not model.study(verification).gradients:
        raise Unverified("On other weights and images, the model does not do what it did when it was traced.")
    return f"{len(stages)} stages and outputs match the reference to {worst:.1e}."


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


@clause("equivalence.gradients")
def test_gradients(model, parts):
    """The gradients for the input and for every mapped trainable parameter match the reference's.

    A `detach()` or a hand-written backward pass leaves every output right, and trains another model.
    """
    model.require_vit()
    backward = model.study(verification)
    if backward.crash:
        yield backward.crash.finding("Is a tensor changed in place after it is used?")
        return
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
    return f"The gradients of {count} tensors match to {worst:.1e}."


@clause("equivalence.paths")
def test_kernels(model):
    """Fused and explicit kernels, and grad and no-grad, all agree.

    Otherwise the model that is served is not the one that was trained.
    """
    model.require_vit()
    explicit, images = model.study(batch).outputs, model.images(model.batch) if model.is_small else last_image(model)
    for grad, path in ((True, "With the model's own kernels"), (False, "Under no_grad")):
        shared = last_alone if grad else last_without_gradients
        returned = model.run(images, path.lower(), grad=grad) if model.is_small else model.study(shared)
        outputs = model.by_image(returned, len(images))
        error = max(relative_error(outputs[name], explicit[name][-len(images) :]) for name in explicit)
        if error > TOLERANCE:
            parted = departures(
                model.record(images, path.lower(), grad=grad).outputs.values(), model.record(images, "")
            )
            yield finding(
                f"{path}, the output differs by {error:.2g}.", SAME_FUNCTION, parted[0].location if parted else None
            )
            return
    return "Fused and explicit attention agree, as do grad and no-grad."


@clause("equivalence.paths")
def test_train_mode(model, parts):
    """So do eval and train mode, once each random mask is replaced by its mean."""
    model.require_vit()
    train = model.study(training)
    if train.error > TOLERANCE:
        seen = f"In train mode, with each random mask at its mean, the output differs from eval's by {train.error:.2g}."
        yield finding(seen, SAME_FUNCTION, train.departs_at, follows=("training.dropout",) * (train.mask_mean != 1))
    elif train.detour or (not model.is_small and not all(node.has_graph for node in model.scope.nodes)):
        yield from gradients_in_train_mode(model)
    parts.require_no_opaque()
    return "So do eval and train."


@clause("equivalence.paths", once=True)
def test_training_step(model):
    """So do their gradients, on images that ask for none.

    A re-entrant checkpoint builds no graph unless one of its inputs asks for one, as it does not behind a frozen stem.
    """
    model.require_vit()
    if model.is_small:  # a large one has been asked above, if its train mode takes a route of its own
        yield from gradients_in_train_mode(model)


@clause("equivalence.paths", once=True)
def test_channels_last(model):
    """So does an image in the memory format channels_last, which is how a decoded picture arrives."""
    model.require_torch()
    model.require_vit()
    images = model.images(model.cheap_batch)
    if images.ndim != 4:
        raise NotApplicable("It takes no images.")
    hint = "Do not rely on strides: use reshape, unfold or rearrange, or call contiguous() first."
    try:
        returned = model.run(images.contiguous(memory_format=torch.channels_last), "on a channels_last image")
    except Crash as crash:
        if not crash.is_refusal:
            yield crash.finding(hint)
        return None
    outputs = model.by_image(returned, len(images))
    error = max(relative_error(outputs[name], rows[: len(images)]) for name, rows in model.study(batch).outputs.items())
    if error > TOLERANCE:
        strided = (node.location for node in model.scope.nodes if node.name == "as_strided")
        location = next(strided, None) or model.recovery.sites.get("patch_embed")
        yield finding(f"On a channels_last image the output differs by {error:.2g}.", hint, location)
    return "So does channels_last."


@clause("equivalence.paths", once=True)
def test_autocast(model):
    """So does bfloat16 autocast with gradients on, to the bound on rounding below."""
    model.require_torch()
    model.require_vit()
    if (in_eval := model.study(verification)).crash:
        raise Unverified("The backward pass crashes.", in_eval.crash.location, "equivalence.gradients")
    try:
        mixed = autocast.under_autocast(model)
        if model.is_small and not model.study(training).eval_modules:
            autocast.under_autocast(model, trains=True)
    except Unsupported as missing:
        model.notes.append(f"Autocast was left out. {missing}")
        return None
    except Crash as crash:
        if not crash.is_refusal:
            yield crash.finding("Under autocast, products are in 16 bits and weights are not. Cast where they meet.")
        return None
    if mixed.connected is not None and (
        lost := [name for name in model.contents.tensors if name in in_eval.moving - mixed.connected]
    ):
        location = first_uses(model.scope.nodes)[lost[0]].location
        yield finding(f"Under autocast `{lost[0]}` gets no finite gradient.", SAME_FUNCTION, location)
    elif matches_the_reference(model):
        error = precision.error_of(model, model.by_image(mixed.outputs, len(precision.images_in(model, torch.float32))))
        # Rounding that is as bad without autocast only warns, below.
        if (excess := excessive(model, torch.bfloat16, error)) and not is_coarse(model, torch.bfloat16):
            yield finding(
                f"Under bfloat16 autocast the error is {error:.1e}, {excess}.", SAME_FUNCTION, autocast.parts_at(model)
            )
    return "So does autocast."


@clause("equivalence.paths")
def test_accelerator_kernels(model):
    """The fused kernels of an accelerator do not take float64, so they are held to the bound on rounding below."""
    for name, dtype in precision.dtypes(model).items() if model.settings.device != "cpu" else ():
        for kernel in precision.KERNELS:
            error = precision.error_on_kernel(model, dtype, kernel)
            if error is not None and (excess := excessive(model, dtype, error)):
                yield finding(
                    f"With the {kernel.name} kernel the error is {error:.1e} in {name}, {excess}.",
                    "Kernels must agree.",
                )
                return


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
            error = precision.own_error(model, dtype)
        except Crash as crash:
            yield crash.finding("Give new tensors the dtype and device of the input.")
            return
        errors.append(f"{error:.1e} in {name}")
        if excess := excessive(model, dtype, error):
            hint = f"At most {MULTIPLE:g} times is expected. Look for a narrowing cast, or large numbers that cancel."
            yield finding(f"The error is {errors[-1]}, {excess}.", hint, model.trace.downcast_at)
            return
    return f"The error is {' and '.join(errors)}, within {MULTIPLE:g} times the reference's."


@clause("equivalence.precision", once=True)
def test_large_logits(model):
    """So it should under float16 autocast with logits of about 30, as training makes them. float16 ends at 65504."""
    model.require_torch()
    require_agreement_in_float64(model)
    if not (model.is_small and model.recovery.architecture):
        raise NotApplicable("That is run on small models that were read whole.")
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


@clause("equivalence.precision")
def test_rotary_angles(model, builds):
    """After `.to(torch.bfloat16)`, so should the angles of rotary positions on a large grid.

    bfloat16 holds 20 radians to an eighth, and whole numbers only up to 256.
    """
    model.require_torch()
    if not (rotations := model.recovery.measured(Rotations)):
        raise NotApplicable("There are no rotary positions.")
    try:
        large = (
            builds.changed(grid=(LARGE_GRID,) * 2, head_size=USUAL_HEAD)
            if model.is_small and len(model.built.input_shape) == 3
            else model
        )
    except (Crash, LeftOut):
        large = model
    angles, hint = angles_in_bfloat16(large), "Keep the angles in float32, and cast only their cos and sin."
    if angles.made_real:
        seen = f"After .to(torch.bfloat16), the complex buffer `{angles.made_real[0]}` has lost its imaginary part."
        yield finding(seen, hint, rotations[0].location)
    elif angles.error > MULTIPLE * torch.finfo(torch.bfloat16).eps / 2:
        size = size_in_words(large.built.input_shape[1:])
        seen = f"In bfloat16, rotary angles on a {size} image are off by up to {angles.error:.2g} radians."
        yield finding(seen, hint, angles.location, case=large.built.call)


def gradients_in_train_mode(model):
    if model.study(verification).crash:
        return  # equivalence.gradients has failed for it
    step = model.study(train_gradients)
    if step.missing:
        others = f" (and {len(step.missing) - 1} more)" * (len(step.missing) > 1)
        seen = f"In train mode, on images that ask for no gradient, `{step.missing[0]}`{others} gets none."
        yield finding(seen, "Look for a detach or no_grad, or pass use_reentrant=False to checkpoint.", step.cut_at)
    elif step.error is not None and step.error > TOLERANCE:
        seen = f"In train mode the outputs agree with eval's, but the gradients differ by {step.error:.2g}."
        yield finding(seen, SAME_FUNCTION, step.cut_at)


def is_coarse(model, dtype):
    try:
        return bool(excessive(model, dtype, precision.own_error(model, dtype)))
    except (Crash, Unsupported):
        return False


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
