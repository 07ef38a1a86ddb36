"""Permutations: what may depend on order, and what may not."""

import math

import torch
from hypothesis import strategies as st

from vitspec.toolkit import (
    ANGLE,
    TOLERANCE,
    UNMOVED,
    AttentionSpec,
    Crash,
    Held,
    NotApplicable,
    Positions,
    Reach,
    Rotations,
    Scan,
    Selection,
    Tiles,
    TokensAlike,
    Unverified,
    batch,
    clause,
    distance,
    faults,
    finding,
    geometry,
    has_index_of_the_grid,
    is_causal,
    large_batch,
    largest,
    last_alone,
    long_model,
    long_reading,
    mixer_of_a_graph,
    of_the_case,
    reordered_at,
    resolution,
    select_images,
    shuffling,
    size_in_words,
    slot_enters_at,
)

MOST_DRAWN_PLACES = 256  # Hypothesis has no room to draw thousands one by one
ROOMY_GRID = (8, 8)  # it has patches that a few convolutions see no edge from
RELATIVE = "Only then does q·k depend on the offset between two patches, and not on where they lie."
NO_GRID = "No table or index shows a grid."
BY_SLOT = "No tensor may be reduced over the batch, or indexed or sized by it; expand one shared token instead."


@clause("permutation.batch")
def test_batch(model):
    """Neither an image's output nor any of its tokens depends on its slot in the batch or on the other images.

    Attention along the wrong axis mixes images instead of patches, so a prediction changes with its neighbours.
    """
    mixed = "The images of a batch are mixed with each other."
    hint = "Each image must be computed alone: check the axis of each softmax, mean and reshape on this line."
    mixer = model.study(mixer_of_a_graph)
    if mixer:
        yield finding(mixed, hint, mixer.location)
        return
    together = model.study(batch)
    if together.mixes:
        for fault in model.recovery.faults(faults.CutOff, faults.LostPatches):
            if fault.location == together.mixed_at:
                hint = " ".join(cut_off(fault))
                break
        yield finding(mixed, hint, together.mixed_at)
        return
    require_no_random_choice(model)
    first = {name: model.trace.outputs[name].tensor for name in together.outputs}
    returned = model.study(last_alone)
    last = {name: returned[name] for name in together.outputs}
    for slot, alone in ((0, first), (model.batch - 1, last)):
        error = distance(select_images(together.outputs, slot), alone)
        if error > TOLERANCE:
            require_no_drift(model)
            seen = f"An image's output in slot {slot} of {model.batch} differs by {error:.2g} from its output alone."
            yield finding(seen, BY_SLOT, slot_enters_at(model))
            return
    return Held("An image gives the same tokens and output in any slot, among any others.")


@clause("permutation.batch")
def test_any_batch(model, data):
    """The same images in another order, or with some of them repeated, give the same results."""
    require_no_random_choice(model)
    slots = st.sampled_from(range(model.batch))
    chosen = data.draw(st.lists(slots, min_size=model.batch, max_size=model.batch))
    outputs = model.by_image(model.run(model.images(model.batch)[chosen], "on a batch"), model.batch)
    error = distance(outputs, select_images(model.study(batch).outputs, chosen))
    if error > TOLERANCE:
        require_no_drift(model)
        seen = f"In a batch of the images {chosen}, their outputs differ by {error:.2g} from those in the first order."
        yield finding(seen, BY_SLOT, slot_enters_at(model))
    return Held("So does it in a drawn order.")


@clause("permutation.batch", once=True)
def test_large_batch(model):
    """An image gives the same result in a batch of hundreds, which a model may cut up and join in another order."""
    require_no_random_choice(model)
    try:
        large = model.study(large_batch)
    except Crash as crash:
        if crash.is_refusal:
            raise NotApplicable(f"It refuses a large batch. {crash}") from None
        raise Unverified("The model does not run on a large batch.", crash.location, "shape.output") from None
    if not large.slots:
        return Held(f"A batch of {large.listed} takes the same operators as a small one.")
    outputs = model.by_image(large.outputs, len(large.slots))
    own = model.by_image(model.run(model.images(model.batch), "under no_grad", grad=False), model.batch)
    error = distance(outputs, select_images(own, large.slots))
    if error > TOLERANCE:
        require_no_drift(model)
        if distance(own, model.study(batch).outputs) > TOLERANCE:
            raise Unverified("Under no_grad a small batch gives other results already.", None, "equivalence.paths")
        seen = f"In a batch of {len(large.slots)}, outputs differ by {error:.2g} from those in one of {model.batch}."
        yield finding(seen, "Each image must come out in the slot that it went into.", reordered_at(model))
    return Held(f"So does it in a batch of {len(large.slots)}.")


def without_mask(spec, stream):
    """Take the mask off each attention."""
    return spec.with_steps(masked=False) if isinstance(spec, AttentionSpec) else spec


@clause("permutation.reach", correction=without_mask)
def test_reach(parts):
    """The output depends on every patch, and every token can attend to every other.

    A mask left over from a language model, or a class token written over a patch, hides part of the image.
    """
    for fault in parts.faults(faults.CutOff, faults.LostPatches):
        yield fault.finding(*cut_off(fault))
    for leak in parts.respelled.leaks:
        tokens = "The padding token changes" if leak.tokens == 1 else f"The {leak.tokens} padding tokens change"
        yield finding(
            f"{tokens} the result: other numbers there move an output by {leak.error:.1e}.",
            "Mask the padding as keys, and leave it out of the pooling.",
            leak.location,
            stage=parts.stage_at(leak.location),
        )
    for reach in parts.of(Reach):
        hidden = int((~reach.visible).sum())
        if hidden:
            mask = "A causal mask" if is_causal(reach.visible) else "A mask"
            seen = f"{mask} hides {hidden} of {reach.visible.numel()} token pairs."
            yield reach.finding(seen, "In a ViT every token attends to every other. Remove the mask.")
    return Held("No mask hides a token.")


@clause("permutation.reach")
def test_cores_hear_every_patch(parts):
    """A core of any design hides no patch from all the others, and not all of a model's cores look only one way.

    Scans may take turns in both directions.
    """
    for fault in parts.faults(faults.UnheardPatches):
        seen = f"No other token hears {fault.unheard} of the {fault.patches} patches, and all hear the rest."
        yield fault.finding(seen, "Mix all the tokens: is a slice off by one?")
    scans = parts.measured(Scan)
    mixers = [part for part in parts.parts if part.kind == "attention" or (part.core and part.core.mixes_tokens)]
    if len(scans) == len(mixers) and len({scan.direction for scan in scans}) == 1:
        side = "before" if scans[0].direction > 0 else "after"
        seen = f"In every block, a patch hears only those that come {side} it."
        yield scans[0].finding(seen, "An image has no order. Mix all the tokens, or scan in both directions.")
    if mixers and not parts.is_a_transformer and all(part.core for part in parts.opaque):
        seen = "No branch lets a token hear another."
        yield finding(
            seen, "Mix the tokens: does a sum or a softmax run over the features instead?", mixers[0].location
        )
    if not any(part.core for part in parts.parts):
        raise NotApplicable("No branch is of an unknown design.")
    return Held("No core hides a patch.")


@clause("permutation.reach")
def test_every_patch_counts(model, parts):
    """Every patch counts: where its gradient is zero, as behind a `detach`, another patch changes the output."""
    parts.require_read()
    model.require_vit()
    tiles = parts.one(Tiles)
    for patch in shuffling.without_gradient(model, tiles):
        if shuffling.with_another_patch(model, tiles, patch) <= UNMOVED:
            seen = f"The output does not depend on the patch at {place(patch, tiles.grid)}."
            yield finding(seen, "Every patch must count.", tiles.location)
            return
    return Held(f"All {shuffling.patch_count(model)} patches reach the output.")


@clause("permutation.reach")
def test_long_reach(builds):
    """Every token can attend to every other among hundreds of tokens too.

    Attention in chunks may cut up the queries, but each needs all the keys.
    """
    long = builds.study(long_reading)
    for found in long.deviations:
        if found.clause == "permutation.reach":
            yield finding(f"Among {long.tokens} tokens: {found.seen}", found.expected, found.location, case=long.case)
    if long.stray and not (long.stray.is_global or long.stray.is_windowed):
        heard = min(int(group.sum()) for group in long.stray.groups)
        seen = f"Among {long.tokens} tokens, a patch reaches only {heard} patches: attention is cut up by token count."
        hint = "Chunk the queries alone, and give each chunk all the keys."
        yield finding(seen, hint, long.stray.location, case=long.case)
    long.require_read()
    return Held(f"So it is among {long.tokens} tokens.")


@clause("permutation.sensitive")
def test_positions_differ(parts):
    """No two patches have the same position, counting the table and any rotation together.

    Attention treats its tokens as a set. Without positions, a ViT cannot tell an image from its shuffled tiles.
    """
    positions = parts.one(Positions)
    count = math.prod(positions.grid)
    if not len(positions.twins):
        return Held("No two positions are equal.")
    if positions.table == "absent":
        seen, hint = "No positions are added to the tokens", "Add the table and keep the result: x = x + positions."
    elif positions.table == "zeros":
        seen, hint = "The position table is frozen at zero", "Make it trainable, or fill it."
    elif len(positions.twins) == count * (count - 1) // 2:
        seen, hint = "Every patch gets the same position", "Give the table one row for each token, and add them all."
    else:
        first, second = (place(patch, positions.grid) for patch in positions.twins[0].tolist())
        seen, hint = f"The patches at {first} and {second} get the same position", "Check how the table is indexed."
    yield positions.finding(f"{seen}, so the model cannot see where a patch lies.", hint)


@clause("permutation.sensitive", examples=3)
def test_swaps_show(model, parts, data):
    """Swapping any two patches changes the result."""
    positions, count = parts.one(Positions), shuffling.patch_count(model)
    if count < 2:
        raise NotApplicable("There are no two patches to swap.")
    first = data.draw(st.sampled_from(range(count - 1)))
    second = data.draw(st.sampled_from(range(first + 1, count)))
    order = torch.arange(count)
    order[first], order[second] = second, first
    if shuffling.leaving_positions(model, order) <= UNMOVED:
        parts.require_whole()  # an unread part may drop both by design
        selections = parts.measured(Selection)
        kept = selections[0].kept.sort().values if selections else range(count)
        places = " and ".join(str(place(int(kept[patch]), positions.grid)) for patch in (first, second))
        location = parts.sites.get("relative_bias") or positions.location
        seen = f"Swapping the patches at {places} changes nothing."
        yield finding(seen, "Positions must tell all patches apart.", location)
    return Held("Swaps show.")


@clause("permutation.sensitive")
def test_positions_beside_unread_parts(model, parts):
    """A part that is not recognised, or is accepted, must really give the positions that no other part gives."""
    return (yield from without_places(model, parts))


@clause("permutation.sensitive")
def test_positions_away_from_the_edges(parts, builds):
    """A part that was not read gives positions on a grid that has an inside, too.

    On a tiny grid, a convolution's padding tells all places apart.
    """
    require_unread_positions(parts)
    try:
        wide = builds.changed(grid=ROOMY_GRID)
        wide.as_built(wide.batch)
    except Crash:
        raise NotApplicable(f"It takes no grid of {size_in_words(ROOMY_GRID)} patches.") from None
    return (yield from without_places(wide, wide.recovery))


@clause("permutation.invariant")
def test_rotations_are_relative(parts):
    """Rotary positions turn q and k alike, leave the prefix alone, and grow evenly along rows and columns."""
    for fault in parts.faults(faults.WrongRotation):
        if fault.how is faults.Rotary.PAIRINGS_DIFFER:
            seen = "Queries and keys are rotated with different pairings of their features."
            yield fault.finding(seen, f"Use one pairing, interleaved or halves, for both. {RELATIVE}")
        else:
            seen = "Pairs of q or k features are mixed by something that is not a rotation."
            turned = "A pair (a, b) becomes (a cos - b sin, a sin + b cos)."
            yield fault.finding(seen, f"{turned} Check the signs, and that the table's layout fits.")
    for rotation in parts.of(Rotations):
        if largest(rotation.query - rotation.key) > ANGLE:
            if largest(rotation.query - 1) < ANGLE:
                seen = "The queries are not rotated."
            elif largest(rotation.key - 1) < ANGLE:
                seen = "The keys are not rotated."
            else:
                seen = "Queries and keys are rotated by different angles."
            yield rotation.finding(seen, f"Rotate both by the same angles. {RELATIVE}")
        if largest(rotation.query[: rotation.prefix] - 1) > ANGLE:
            seen = "A class or register token is rotated, as if it lay somewhere in the image."
            yield rotation.finding(seen, "Rotate the patch tokens only.")
        if rotation.grid and not grows_evenly(rotation):
            seen = f"The rotary angles do not grow evenly along each axis of the {size_in_words(rotation.grid)} grid."
            yield rotation.finding(seen, f"The table may be built for rows and columns swapped. {RELATIVE}")
    if not parts.measured(Rotations):
        raise NotApplicable("There are no rotary positions.")
    return Held("Rotations depend on offsets alone.")


@clause("permutation.invariant")
def test_cores_treat_tokens_alike(parts):
    """A core that has no table and no spatial step treats its tokens alike, whatever its design.

    Heads that are split or merged by a plain reshape break this in any kind of attention.
    """
    for fault in parts.faults(faults.TokensApart):
        seen = f"Shuffling the patches before this branch changes its result by {fault.error:.2g}, order aside"
        if fault.how is faults.Apart.SCRAMBLED:
            hint = "Transpose before the reshape, so that heads split and merge within a token."
            yield fault.finding(
                f"{seen}: this reshape deals the features of a token out to others.", hint, follows=("structure.heads",)
            )
        else:
            yield fault.finding(f"{seen}, and it has no table and no spatial step.", "Treat all the patches alike.")
    if not parts.measured(TokensAlike):
        raise NotApplicable("No core is without a spatial step.")
    return Held("Each core that has no spatial step treats its tokens alike.")


@clause("permutation.invariant")
def test_invariant(model, parts, data):
    """With positions removed, or moved with the patches, shuffling patches changes nothing but token order.

    Positions are the only source of order. Any other is an accident of indexing that ties weights to a layout.
    """
    parts.require_known_order()
    if parts.faults(faults.UnheardPatches):
        raise Unverified("A core hides some patches.", None, "permutation.reach")
    # Each patch takes the place of the next in a drawn cycle, so that all of them move.
    cycle = data.draw(orders(shuffling.patch_count(model)))
    order = torch.empty_like(cycle).index_put((cycle,), cycle.roll(1))
    if parts.has_layout:  # which allows no shuffle from end to end, so each branch gets one within its windows
        errors = list(shuffling.within_windows(model, cycle))
        if not errors:
            raise NotApplicable(
                "Each branch has a convolution, a pooling or a neck, which tells tokens apart by design."
            )
        for part, error in errors:
            if error > TOLERANCE:
                seen = f"Without positions, a shuffle within each window changes `{part.name}` by {error:.2g}."
                yield finding(seen, "Only positions and windows may tell tokens apart.", part.location)
                return None
        return Held("Within each branch, order enters through the positions and the windows alone.")
    error = shuffling.without_positions(model, order)
    if error > TOLERANCE:
        seen = f"With positions taken out of play, shuffling the patches still changes the output, by {error:.2g}."
        earlier = model.deviations[0].location if model.deviations else None
        yield finding(seen, "Only positions may tell tokens apart.", earlier)
    return Held("Order enters through the positions alone.")


@clause("permutation.geometry")
def test_geometry(model, parts):
    """A table of positions and an index of offsets *should* fit the grid: rows to rows, and one entry for each offset.

    With rows and columns mixed up, every patch still has a position of its own, and a square image shows nothing.
    """
    parts.one(Positions)
    return (yield from misfits(model, parts))


@clause("permutation.geometry", once=True)
def test_geometry_of_other_grids(model, parts):
    """The table and the index that a model makes for a wide or a tall image *should* fit that grid.

    Its constructor may know only squares.
    """
    tiles, seen = parts.one(Tiles), None
    resolution.require_other_counts(model)
    for grid in ((3, 5), (5, 3)):
        other = resolution.read_at(model, (grid[0] * tiles.size[0], grid[1] * tiles.size[1]))
        if other and not other.opaque and other.measured(Tiles)[0].grid == grid:
            seen = yield from misfits(model, other)
    if seen is None:
        raise NotApplicable("It makes no table or index for a wide or a tall image.")
    return Held("So do those for a wide and a tall image.")


@clause("permutation.geometry")
def test_geometry_of_a_large_grid(builds):
    """A relative index *should* fit a grid of hundreds of patches, which has more offsets than a byte can count."""
    if not has_index_of_the_grid(builds.model):
        raise NotApplicable("No relative index grows with the grid.")
    builds.study(long_reading)
    large = builds.study(long_model)
    return (yield from of_the_case(large.built.call, misfits(large, large.recovery)))


def grows_evenly(rotation):
    """Tell whether a step along an axis of the grid turns the queries by the same angles, wherever it is taken."""
    plane = rotation.query[rotation.prefix :].unflatten(0, rotation.grid)
    for axis in range(len(rotation.grid)):
        line = plane.movedim(axis, 0)
        steps = (line[1:] / line[:-1]).flatten(0, -2)
        if largest(steps - steps[:1]) > ANGLE:
            return False
    return True


def require_unread_positions(parts):
    if parts.measured(Positions) or not (parts.opaque or parts.accepted):
        raise NotApplicable("No positions lie in an opaque part.")


def without_places(model, parts):
    """Judge whether the parts that were not read tell the tokens apart."""
    require_unread_positions(parts)
    found = shuffling.placeless_tokens(model)
    if found:
        seen = f"{found.tokens} of {found.of} tokens reach the first block with the same position, and shuffling them "
        seen += "there changes nothing, so the model cannot see where a patch lies."
        hint = "Add a table of positions to the tokens, and keep the result."
        yield finding(seen, hint, found.location, case=model.built.call)
    return Held("The parts that were not read tell the tokens apart.")


def orders(count):
    """Return a strategy for the orders of so many places. A short order is drawn place by place, so that it shrinks."""
    if count <= MOST_DRAWN_PLACES:
        return st.permutations(range(count)).map(torch.tensor)
    return st.integers(0, 2**32).map(lambda seed: torch.randperm(count, generator=torch.Generator().manual_seed(seed)))


def misfits(model, parts):
    """Judge whether the table of positions and each relative index are laid out for the grid that they serve."""
    grid = parts.one(Tiles).grid
    table = parts.weights[resolution.TABLE].read(model.weights)
    prefix = len(table) - math.prod(grid)
    seen = []
    layout = geometry.table_layout(table[prefix:], grid, prefix) if len(grid) == 2 else None
    if layout == geometry.GridLayout(grid[-1]):
        seen.append("The position table's rows are the image's.")
    elif layout:
        how = "is shifted by the prefix tokens" if layout.shift else f"is laid out for rows of {layout.columns} patches"
        hint = "Build it row by row, as meshgrid(rows, columns, indexing='ij') does, with the prefix in its place."
        yield finding(f"On a {size_in_words(grid)} grid, the position table {how}.", hint, parts.sites.get("positions"))

    hint = "The index of an offset is (down + rows - 1) * (2 * columns - 1) + right + columns - 1."
    for index in geometry.relative_indices(parts, model.weights):
        layout = geometry.index_layout(index.bias, index.grid)
        if layout is None:
            continue
        where = f"On a {size_in_words(index.grid)} {index.of}"
        if layout != geometry.GridLayout(index.grid[1]):
            transposed = size_in_words(index.grid[::-1])
            yield finding(f"{where}, the relative index is laid out for {transposed}.", hint, index.location)
            continue
        pair = geometry.confused_offsets(index.bias, index.grid, index.is_met)
        if pair:
            yield finding(f"{where}, the offsets {pair[0]} and {pair[1]} share an entry.", hint, index.location)
        else:
            seen.append("The relative bias goes by the offset.")
    if not seen:
        raise NotApplicable(NO_GRID)
    return Held(" ".join(dict.fromkeys(seen)))


def place(patch, grid):
    """Return the row and the column of the patch that has this number."""
    return tuple(map(int, torch.unravel_index(torch.tensor(patch), grid)))


def require_no_random_choice(model):
    drawn = model.stray_draw
    if drawn:
        raise Unverified("No images are mixed, but random choices hide any dependence on the slot.", drawn.location)


def require_no_drift(model):
    """A model whose result changes from call to call gives another in each slot too, for no fault of the batch."""
    traced = {name: model.trace.outputs[name].tensor for name in model.study(batch).outputs}
    if not model.crash_alone and distance(model.run(model.images(1), "on a batch of 1"), traced) > TOLERANCE:
        raise Unverified("Two calls on one image differ as well.", None, "training.state")


def cut_off(fault):
    """Return what was seen where the way from some patches to the output is cut, and what to do."""
    match fault:
        case faults.LostPatches():
            seen = f"{fault.lost} of the {fault.patches} patch tokens never reach the first block."
            return seen, "Join prefix tokens to all of the patches."
        case faults.CutOff(how=faults.Cut.IMAGE_UNUSED):
            seen = "No output depends on the image, which is last used here."
            return seen, "Is a result overwritten or not assigned?"
        case faults.CutOff(how=faults.Cut.SELF_ONLY):
            seen = "Each token attends only to itself: attention runs along the batch axis instead of the token axis."
            hint = "nn.MultiheadAttention and nn.TransformerEncoderLayer take [T, B, D] unless given batch_first=True."
            return seen, hint
        case faults.CutOff(how=faults.Cut.WEIGHTS_SUMMED):
            seen = "The attention weights are summed over the keys by themselves, so they never weigh the values."
            return seen, "In an einsum, the weights' keys and the values' tokens must have the same letter."
