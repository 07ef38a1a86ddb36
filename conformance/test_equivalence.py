"""Equivalence: the model against the reference, which holds the model's own weights."""

import torch

from vitspec.measuring import precision
from vitspec.measuring.batch import batch, last_alone
from vitspec.measuring.by_part import compare_parts
from vitspec.measuring.dropout import training
from vitspec.measuring.verification import detached_at, verification
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.views import relative_error
from vitspec.results import TOLERANCE
from vitspec.rules import clause, finding
from vitspec.tracing.differences import departures
from vitspec.tracing.graph import MEAN_DROPOUT

MULTIPLE = 10.0  # correct models that order their sums differently stay within 3 times the reference's error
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
    explicit, everyone = model.study(batch).outputs, model.images(model.batch)
    images = everyone if model.is_small else everyone[-1:]
    for grad, path in ((True, "With the model's own kernels"), (False, "Under no_grad")):
        shared = grad and not model.is_small
        returned = model.study(last_alone) if shared else model.run(images, path.lower(), grad=grad)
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
    elif train.gradient_error > TOLERANCE:
        seen = f"In train mode the outputs agree with eval's, but the gradients differ by {train.gradient_error:.2g}."
        yield finding(seen, SAME_FUNCTION, train.departs_at)
    parts.require_no_opaque()
    return "So do eval and train."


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
