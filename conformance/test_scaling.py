"""Scaling: how logits, parameters and work grow with the sizes."""

import math
from contextlib import suppress
from dataclasses import replace

from hypothesis import strategies as st

from vitspec.toolkit import (
    NEARLY,
    AttentionSpec,
    BranchSpec,
    Crash,
    Held,
    Logits,
    MeasuredBlock,
    NotApplicable,
    ParallelSpec,
    Softmax,
    Tiles,
    Unverified,
    batch,
    clause,
    deviations,
    faults,
    finding,
    flops_formula,
    largest,
    of_the_case,
    overflows_at,
    parameter_counts,
    resolution,
    same,
)

LOGIT_RANGES = (30, 300, 3000)  # exp overflows float64 at 710
LONGEST_SIDE = 32  # patches: 512 pixels at a patch of 16
FLOPS_SLACK = 1.02  # for a small extra head, which no formula could know of
RIPPLE = 0.2  # of one step of the grid: bicubic interpolation overshoots a ramp by less
LEVEL = 1e-3  # likewise, how far a row of the ramp may be from level
SUBTRACT = "Subtract each row's maximum first, or use torch.softmax."
RESAMPLE = "Split off the prefix rows, reshape the rest to the old (rows, columns), and interpolate to the new ones."


def is_usual(scale, size):
    """Tell whether a factor on q·k is d^-0.5, as nearly as float32 makes it."""
    return math.isclose(scale, size**-0.5, rel_tol=NEARLY)


def usual_scale(spec, stream):
    """Give the factor d^-0.5 to each attention whose factor is fixed."""
    if not isinstance(spec, AttentionSpec) or spec.has_free_scale or is_usual(spec.scale, spec.head_size):
        return spec
    return replace(spec, scale=spec.head_size**-0.5)


@clause("scaling.attention", correction=usual_scale)
def test_attention(parts):
    """The measured factor on q·k is d^-0.5 in every block, at every drawn d.

    A sum of d products has variance d. Unscaled, the softmax saturates and its gradient vanishes; scaled by the
    width instead of the head size, it is too flat, and weights from any other ViT give other results.
    """
    for fault in parts.faults(faults.MisplacedScale):
        if fault.on == "values":
            seen = f"The values are scaled by {fault.factor:.4g}."
            yield fault.finding(seen, "The scale belongs on the logits, or on the queries.")
        else:
            seen = f"The output of attention is scaled by {fault.factor:.4g}."
            yield fault.finding(seen, "The scale belongs on the logits.")
    for logits in parts.of(Logits):
        size = logits.head_size
        if logits.is_free or is_usual(logits.scale, size):
            continue
        heads = heads_that_fit(logits) if logits.heads == 1 else None
        if heads:
            seen = f"The attention has one head of {size}, and its logits are scaled as for {heads} heads."
            expected = "Split the features into heads, or else scale by the size of this one."
            yield logits.finding(seen, expected, follows=("scaling.parameters",))
        else:
            seen = f"Attention logits are scaled by {logits.scale:.4g}{likely_slip(logits)}."
            expected = f"Expected {size**-0.5:.4g} = 1/sqrt({size}), the size of one head. Use head_size ** -0.5, once."
            yield logits.finding(seen, expected, constant=logits.scale)
    first = parts.one(Logits)
    if first.is_free:
        return Held("The factor is a learned temperature, or that of cosine attention.")
    return Held(f"The factor is {first.scale:.4g} = 1/sqrt({first.head_size}).")


@clause("scaling.softmax")
def test_softmax(parts):
    """The attention weights are a softmax over the keys.

    Over queries, a token's weights no longer sum to 1.
    """
    for fault in parts.faults(faults.NoSoftmax):
        yield fault.finding(*no_softmax(fault))
    for tiled in parts.respelled.miscomputed:
        yield finding(
            f"Attention over {tiled.keys} keys, taken {tiled.widest_tile} at a time, is not the softmax over all of "
            f"them: on random queries, keys and values its result is off by {tiled.error:.0%}.",
            "Expected softmax(q·k / sqrt(d)) over all the keys.",
            tiled.location,
            stage=parts.stage_at(tiled.location),
        )
    for location in parts.respelled.overflows:
        seen = f"The attention weights are not finite for logits of about {LOGIT_RANGES[-1]}: exp overflows."
        yield finding(seen, SUBTRACT, location, stage=parts.stage_at(location))
    return Held(f"The weights of {len(list(parts.of(Softmax)))} attentions are a softmax over keys.")


@clause("scaling.softmax", examples=len(LOGIT_RANGES))
def test_large_logits(parts, data):
    """The attention weights stay finite for logits in the thousands.

    A bare `exp` overflows once training has sharpened the logits.
    """
    spread = data.draw(st.sampled_from(LOGIT_RANGES))
    for softmax in parts.of(Softmax):
        node = overflows_at(softmax, spread)
        if node:
            seen = f"The attention weights are not finite for logits of about {spread}: exp overflows."
            yield softmax.finding(seen, SUBTRACT, node.location)
    return Held("They do not overflow.")


@clause("scaling.parameters")
def test_arguments(model, parts):
    """Each patch, width, depth and heads argument takes effect.

    An argument that is accepted and ignored builds another model than the one in the experiment's config.
    """
    followed = []
    for size, values, site in measured_sizes(parts):
        declared = model.built.declared.get(size)
        if not values or declared is None:
            continue
        followed.append(declared.argument)
        if values != {declared.value}:
            asked = f"{size.replace('_', ' ')} {declared.value}"
            found = " and ".join(map(str, sorted(values)))
            seen = f"The argument `{declared.argument}` asks for {asked}, but the model has {found}."
            # Blocks go missing with many a fault, but the other sizes only with these.
            follows = () if size == "depth" else ("shape.patches", "structure.heads")
            location = parts.sites.get(site, model.location)
            yield finding(seen, "Pass the argument on to where it is needed.", location, follows=follows)
    if not followed:
        raise NotApplicable("No argument sets a size that all blocks share.")
    return Held(f"The model follows {', '.join(followed)}.")


@clause("scaling.parameters")
def test_parameter_count(model, parts):
    """The parameters in use are those that the parts call for."""
    parts.require_read()
    in_use, formula, odd = parameter_counts(model)
    if in_use != formula:
        seen = f"{in_use:,} parameters are in use, where the formula gives {formula:,}; see `{odd}`."
        yield finding(seen, "Each part needs parameters of its own, and no more.", model.location)
    return Held(f"{in_use:,} parameters are in use, as the formula gives.")


@clause("scaling.compute")
def test_compute(model, parts):
    """The FLOPs counted from the trace *should* stay within the closed formula as B, N, D and depth grow.

    Work that is repeated or thrown away changes no output, so nothing else reveals it.
    """
    parts.require_read()
    formula, counted = model.batch * flops_formula(model), model.study(batch)
    seen = f"A batch of {model.batch} takes {counted.flops:,} FLOPs; the formula gives {formula:,}."
    if counted.flops > FLOPS_SLACK * formula:
        hint = "Something is computed twice, thrown away, or computed for all pairs of images."
        yield finding(seen, hint, counted.wasteful_at)
    return Held(seen)


@clause("scaling.resolution")
def test_resolution(model, data):
    """A model that accepts another image size *should* resample its positions in 2-D, rows to rows.

    A table that is sliced, or stretched in one dimension, has the right shape and puts patches in the wrong places.
    """
    grid = data.draw(st.tuples(st.integers(2, 8), st.integers(2, 8)))
    return (yield from resamples_in_two_dimensions(model, [grid]))


@clause("scaling.resolution")
def test_telling_resolutions(model):
    """Positions *should* be resampled in 2-D on a larger, a smaller, a square and the transposed grid.

    Some models take only one of them.
    """
    rows, columns = flat_grid(model)
    smaller = (max(rows - 2, 2), max(columns - 1, 2))
    side = min(rows, columns) + 2
    grids = [(rows + 1, columns + 3), smaller, (side, side), (columns, rows)]
    if not model.recovery.is_plain:  # few other grids may suit it
        grids.append((2 * rows, 2 * columns))
    return (yield from resamples_in_two_dimensions(model, grids))


@clause("scaling.resolution")
def test_as_many_patches(builds):
    """A model that takes other numbers of patches *should* tell its grid from a wide or a tall one of as many."""
    model = builds.model
    resolution.require_other_counts(model)
    with suppress(Crash):
        model = builds.changed(grid=(4, 4))
    count = model.whole.patches.patches
    divisors = [side for side in range(2, count) if count % side == 0]
    columns = max(divisors, default=1)
    grids = [(count // columns, columns), (columns, count // columns)]
    return (yield from of_the_case(model.built.call, resamples_in_two_dimensions(model, grids)))


@clause("scaling.resolution")
def test_every_side(builds):
    """A model that takes other numbers of patches *should* run on each side of up to 32, or refuse it in words.

    This is on a table of the model's own size, since a factor such as 15 / 11 rounds down for some tables only.
    """
    resolution.require_other_counts(builds.model)
    patch = builds.model.whole.patch_size
    model = resolution.with_own_table(builds)
    _, height, width = model.built.input_shape
    rows, columns = height // patch[0], width // patch[1]
    crash = resolution.crash_at(model, patch, (2, 3))
    refuses_oblongs = crash is not None and crash.is_refusal
    for side in range(2, LONGEST_SIDE + 1):
        grids = [(side, side)] if refuses_oblongs else [(side, 2), (2, side)]
        for grid in grids:
            crash = resolution.crash_at(model, patch, grid)
            if crash and not crash.is_refusal:
                seen = f"A model of {rows}x{columns} patches runs on some other grids, but not on {grid[0]}x{grid[1]}."
                hint = f"{RESAMPLE} Or refuse such an image."
                yield finding(f"{seen} {crash}", hint, crash.location, case=model.built.call)
                return None
    return Held(f"Each side of up to {LONGEST_SIDE} patches runs, or is refused.")


def measured_sizes(parts):
    """Yield each size that an argument may set, the values that the model shows for it, and the site of its line."""
    yield "patch", {tiles.size for tiles in parts.measured(Tiles) if not tiles.is_stem}, "patch_size"
    # In a pyramid an argument may stand for one stage, so only a stack of like blocks is held to it.
    branches = [part for part in parts.parts if part.kind == "attention"]
    if not all(isinstance(part.spec, BranchSpec | ParallelSpec) for part in branches):
        return
    if len({part.start.stream for part in branches}) != 1:
        return
    yield "width", {branches[0].start.stream.width}, "width"
    if any(part.core for part in branches):  # a block of unknown design may have any number of them
        return
    if all(block.after_attention == "mlp" for block in parts.measured(MeasuredBlock)):
        yield "depth", {len(branches)}, None
    yield "heads", {attention.heads for attention in parts.attentions}, "blocks.0.attn"
    yield "head_size", {attention.head_size for attention in parts.attentions}, "blocks.0.attn"


def flat_grid(model):
    """Return the model's rows and columns of patches, or raise if it has no table that can be read on a plane."""
    whole = model.whole
    if len(whole.grid) < 2 or (whole.token_embed.positions == "none" and not model.recovery.is_plain):
        raise NotApplicable("It has no table of positions for a plane.")
    if len(whole.grid) > 2 or whole.token_embed.kept_patches:
        if resolution.crash_at(model, whole.patch_size[-2:], [2 * side for side in whole.grid[-2:]]):
            raise NotApplicable(resolution.ONE_SIZE)
        raise Unverified("It takes other sizes, but resampling is not read in a model that masks or takes clips.")
    return whole.grid


def resamples_in_two_dimensions(model, grids):
    """Judge what becomes of the positions on each of these grids, leaving out those that the model refuses."""
    whole, accepted = model.whole, []
    flat_grid(model)
    if model.built.traits and model.built.traits.takes_any_image and not model.study(resolution.takes_other_counts):
        raise NotApplicable("Its table is made for the first image that it is given.")
    for grid in dict.fromkeys(grids):
        if grid == whole.grid:
            continue
        height, width = grid[0] * whole.patch_size[0], grid[1] * whole.patch_size[1]
        other = resolution.read_at(model, (height, width))
        if other is None:
            continue
        if resolution.is_resized(other) and not resolution.is_resized(model.recovery):
            return Held(f"A {height}x{width} image is resized or padded to the model's own size.")
        # Coarser or finer positions may repeat without being wrong, so they are left to the ramps below.
        known = {found.clause for found in model.deviations} | {"permutation.sensitive"}
        for found in deviations(model.rules, other):
            if found.clause not in known:
                yield finding(f"At {height}x{width}: {found.seen}", found.expected, found.location)
                return None
        if other.measured(Tiles) and other.measured(Tiles)[0].grid != grid:
            continue  # a stem has made another grid of it
        if any(not part.core for part in other.opaque):
            unknown = other.opaque[0].unknown
            raise Unverified(f"Not recognised at {height}x{width}: {unknown.reason}.", unknown.location)
        count = len(resolution.table(model, other))
        if count != whole.prefix_tokens + grid[0] * grid[1]:
            raise Unverified(f"At {height}x{width} the model has {count} tokens.", other.sites.get("positions"))
        problem = misplacement(model, other, grid)
        if problem:
            seen = f"Going from a {whole.grid[0]}x{whole.grid[1]} grid to {grid[0]}x{grid[1]}, {problem}."
            yield finding(seen, RESAMPLE, resolution.resampled_at(other))
            return None
        accepted.append(f"{grid[0]}x{grid[1]}")
    if not accepted:
        raise NotApplicable(resolution.ONE_SIZE)
    return Held(f"Positions go rows to rows on grids of {', '.join(accepted)}.")


def misplacement(model, other, grid):
    """Say what is wrong with the positions in `other`, the parts as they were read on `grid`, or return None."""
    whole = model.whole
    if not same(resolution.prefix_tokens(model, other), resolution.prefix_tokens(model, model.recovery)):
        return "the positions of the prefix tokens change"
    if whole.token_embed.positions == "none":
        return None
    before = resolution.table(model, model.recovery)[whole.prefix_tokens :]
    after = resolution.table(model, other)[whole.prefix_tokens :]
    count = min(len(before), len(after))
    if grid[1] != whole.grid[1] and count > min(grid[1], whole.grid[1]) and same(after[:count], before[:count]):
        return "the table is sliced as one long row, so patches get the positions of others"
    for ramp, axis, length in zip(resolution.ramps(model, other, grid), ("rows", "columns"), whole.grid, strict=False):
        line = ramp[:, 0, 0]
        if ramp.min() < -1 - RIPPLE:
            return "prefix rows of the table leak into the patches' positions"
        if largest(ramp - ramp[:, :1, :1]) > LEVEL:
            return f"the table's {axis} do not stay {axis}: it is resampled in 1-D, or with the two sides swapped"
        if length > 1 and (line.diff().min() < -RIPPLE or line[-1] - line[0] < RIPPLE):
            return f"the table's {axis} lose their order"
    return None


def heads_that_fit(logits):
    """Return the number of heads for which the scale would be right, or None if there is no such number."""
    exact = logits.head_size * logits.scale**2
    heads = round(exact)
    is_whole = math.isclose(exact, heads, rel_tol=2 * NEARLY)  # a square has twice the error
    if is_whole and 1 < heads < logits.head_size and logits.head_size % heads == 0:
        return heads
    return None


def likely_slip(logits):
    """Return the words for the common mistake that gives this scale, or none if no mistake does."""
    size, heads, tokens, width = logits.head_size, logits.heads, logits.tokens, logits.width
    slips = {
        ": there is no scale": 1.0,
        f" = 1/sqrt({width}), the model's width": width**-0.5,
        f" = sqrt({size}): the scale is inverted": size**0.5,
        f" = 1/{size}: the scale is applied twice, or lacks its square root": 1 / size,
        f" = 1/sqrt({width}/{heads}), which is not the size of these heads": (width / heads) ** -0.5,
        f" = 1/sqrt({heads}), the number of heads": heads**-0.5,
        f" = 1/sqrt({heads * size}), the size of all heads together": (heads * size) ** -0.5,
        f" = 1/sqrt({tokens}), the number of tokens": tokens**-0.5,
        f" = 1/{width}, the model's width": 1 / width,
        f" = sqrt({width}), the model's width, inverted": width**0.5,
    }
    for words, scale in slips.items():
        if math.isclose(logits.scale, scale, rel_tol=NEARLY):
            return words
    return ""


def no_softmax(fault):
    """Return what was seen of attention weights that are no softmax of the logits over the keys, and what to do."""
    over_keys, once = "Take it over the keys: dim=-1.", "Expected softmax(q·k / sqrt(d)) over the keys, once."
    match fault.how:
        case faults.Weights.OVER_HEADS:
            return "The softmax runs over the heads, or over an axis of length 1.", over_keys
        case faults.Weights.OVER_QUERIES:
            return "The softmax runs over the queries.", over_keys
        case faults.Weights.SCALED_AFTERWARDS:
            seen = f"The attention weights of a query sum to {fault.total:.4g}: they are scaled after the softmax."
            return seen, "Scale the logits, before the softmax."
        case faults.Weights.CHANGED_AFTERWARDS:
            seen = f"The attention weights are changed after the softmax; those of one query sum to {fault.total:.4g}."
            return seen, "Add a bias or a mask to the logits, before the softmax."
        case faults.Weights.NOT_NORMALISED:
            seen = f"The attention weights are no softmax over the keys; those of one query sum to {fault.total:.4g}."
            return seen, "They must be positive and sum to 1: softmax(logits, dim=-1)."
        case faults.Weights.SOFTMAX_TWICE:
            return "The softmax is applied twice.", once
        case faults.Weights.UNEVEN_FACTORS:
            return "The softmax is of logits that have another factor for some heads or tokens.", once
        case faults.Weights.BARE_LOGITS:
            return "The logits weigh the values as they are: there is no softmax, nor any function in its place.", once
