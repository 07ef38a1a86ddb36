"""The clauses on shapes."""

import torch
from torch import Tensor

from vitspec.clauses.judging import judges
from vitspec.measuring.case import ModelCase, Outputs, first_not_finite, first_trace, split_batch
from vitspec.outcome import Crash, Outcome, Unverified, broken, held
from vitspec.recovery.views import same
from vitspec.reference.architecture import Architecture
from vitspec.results import TOLERANCE, Finding

RUNS = "Every size that the constructor accepts must run, at any batch. Refuse others in the constructor."


@judges("shape.output")
def output(model: ModelCase) -> Outcome:
    count = model.batch
    try:
        many, one = _as_built(model, count), _as_built(model, 1)
    except Crash as crash:
        return broken(crash.finding("shape.output", RUNS))
    try:
        trace = model.study(first_trace)
    except Crash as crash:
        _as_built(model, 1, grad=True)  # a crash here is the model's own, and breaks the clause
        raise Unverified(f"The model runs, but cannot be traced in float64. {crash}", crash.location) from None
    if node := model.study(first_not_finite):
        seen = f"The output has NaN or infinite values; the first come from `{node.name}`."
        return broken(Finding("shape.output", seen, "Look for 0/0, or a root or log of a negative.", node.location))
    if not any(tensor.is_floating_point() for tensor in many.values()):
        seen = "The model returns no floating-point tensor."
        return broken(
            Finding(
                "shape.output", seen, "Return logits or features.", trace.nodes[-1].location if trace.nodes else None
            )
        )
    name = model.main or next(name for name, tensor in many.items() if tensor.is_floating_point())
    location = trace.outputs[name].location
    if problem := _own_weights_problem(model, many[name]):
        return broken(Finding("shape.output", problem, "Initialise or load finite weights.", location))
    if mismatch := _shape_problem(model, one[name], many[name]):
        return broken(Finding("shape.output", *mismatch, location))
    return held(f"A batch of {count} gives {list(many[name].shape)}, and a batch of 1 gives {list(one[name].shape)}.")


@judges("shape.stages")
def stages(model: ModelCase) -> Outcome:
    def seen(whole: Architecture) -> str:
        image = [whole.channels, *whole.image_size]
        steps = image, [whole.patches, whole.width], [whole.tokens, whole.width]
        maps = [whole.blocks[0].attn.heads, whole.tokens, whole.tokens]
        return f"For each image: {' -> '.join(map(str, steps))}, with attention weights {maps}."

    return model.by_recovery("shape.stages", seen)


@judges("shape.patches")
def patches(model: ModelCase) -> Outcome:
    return model.by_recovery(
        "shape.patches",
        lambda whole: f"{whole.patches} tiles of {whole.patch_size[0]}x{whole.patch_size[1]} cover the image.",
    )


@judges("shape.refusal")
def refusal(model: ModelCase) -> Outcome:
    whole = model.architecture
    ragged = tuple(side + (patch > 1) for side, patch in zip(whole.image_size, whole.patch_size, strict=True))
    image, size = model.images(1, size=(ragged[0], ragged[1])), f"{ragged[0]}x{ragged[1]}"
    try:
        plain = model.run(image, "on a ragged image")
    except Crash:
        return held(f"A {size} image is refused.")
    for edge in (-1, 0):
        changed = image.clone()
        changed[..., edge, :] += 1
        outputs = model.run(changed, "on a ragged image")
        if all(same(outputs[name], plain[name], TOLERANCE) for name in model.recovery.outputs):
            seen = f"A {size} image is accepted, and its {'last' if edge else 'first'} row of pixels is ignored."
            hint = "Raise an error if the image does not divide into patches, or pad it."
            return broken(Finding("shape.refusal", seen, hint, model.recovery.sites.get("patch_size")))
    return held(f"A {size} image is padded or resized: its edges are read.")


def _as_built(model: ModelCase, count: int, grad: bool = False) -> Outputs:
    """With the model's own weights and dtype, as its user would run it."""
    like = next((one for one in model.contents.tensors.values() if one.is_floating_point()), torch.empty(0))
    height, width = model.built.input_shape[1:]
    with (
        model.running(None, f"on a batch of {count} {height}x{width} image{'s' * (count > 1)}"),
        torch.set_grad_enabled(grad),
    ):
        return model.call(model.images(count).to(like.device, like.dtype))


def _own_weights_problem(model: ModelCase, result: Tensor) -> str | None:
    if result.isfinite().all():
        return None
    bad = {
        name: ~tensor.isfinite() for name, tensor in model.contents.tensors.items() if name in model.contents.trainable
    }
    names = [name for name, where in bad.items() if where.all() or (model.built.borrowed and where.any())]
    if names:
        return f"With its own weights the output has NaN or infinite values, as has `{names[0]}`."
    # Memory from torch.empty holds anything, so a verdict on it would not repeat.
    model.notes.append("As constructed the model returns NaN or infinity: is a tensor left uninitialised?")
    return None


def _shape_problem(model: ModelCase, one: Tensor, many: Tensor) -> tuple[str, str] | None:
    count, classes = model.batch, model.built.declared.get("classes")
    seen = f"A batch of {count} gives {list(many.shape)}, and a batch of 1 gives {list(one.shape)}."
    if one.ndim < many.ndim:
        return seen, "The batch axis must stay at size 1 too. Give `squeeze` its axis."
    if split_batch(many, one.shape, count) is None or (many.ndim < 3 and len(many) != count):
        return seen, "Expected one result for each image: [B, K], or a backbone's features."
    if classes and many.shape != (count, classes.value):
        return seen, f"Expected [{count}, {classes.value}], since {classes.argument}={classes.value}."
    return None
