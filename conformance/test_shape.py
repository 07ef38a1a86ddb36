"""Shapes: what goes in, what comes out, and how an image becomes tokens."""

import math
from contextlib import suppress
from dataclasses import replace

import torch
from hypothesis import strategies as st

from vitspec.toolkit import (
    TOLERANCE,
    Crash,
    Held,
    NotApplicable,
    Note,
    Placed,
    Selection,
    Tiles,
    Unverified,
    clause,
    default_run,
    faults,
    finding,
    first_not_finite,
    first_trace,
    large_batch,
    long_model,
    loses_images_at,
    mixer_of_a_graph,
    options,
    same,
    size_in_words,
    split_batch,
    with_own_draws,
)

TRANSPOSE = "Tokens [B, N, D] and a map [B, D, h, w] are a transposition apart: x.transpose(1, 2).reshape(B, D, h, w)."
CUT = "Split each image axis into (grid, patch), and bring the two grid axes to the front before flattening."
FLATTEN = "A feature map [B, D, h, w] needs a transposition, not a reshape: x.flatten(2).transpose(1, 2)."
NO_PADDING = "An image that divides into patches needs no padding."
SMALL_BATCHES = range(2, 9)  # all are drawn, so that no release of Hypothesis misses one that another finds
ANY_POOLING = "avg"  # for code that only asks whether a choice is set
RUNS = "Every size that the constructor accepts must run, at any batch. Refuse others in the constructor."


@clause("shape.output")
def test_output(model):
    """Every size that the constructor accepts and every batch, 1 included, gives [B,K] or a backbone's features.

    A `squeeze()` or a grid taken to be square works at the one size that was tried, and breaks on the last batch of
    an epoch or on the first wide image.
    """
    count = model.batch
    try:
        of_a_batch, of_one_image = model.as_built(count), model.as_built(1)
    except Crash as crash:
        follows = ("permutation.batch",) if model.study(mixer_of_a_graph) else ()
        yield replace(crash.finding(RUNS, origin=model.squeezed_before(crash)), follows=follows)
        return
    trace = traced(model)
    node = model.study(first_not_finite)
    if node:
        seen = f"The output has NaN or infinite values; the first come from `{node.name}`."
        yield finding(seen, "Look for 0/0, or a root or log of a negative.", node.location)
        return
    floats = [name for name, tensor in of_a_batch.items() if tensor.is_floating_point()]
    if not floats:
        location = trace.nodes[-1].location if trace.nodes else None
        yield finding("The model returns no floating-point tensor.", "Return logits or features.", location)
        return

    name = model.main if model.has_main else floats[0]
    many, single, location = of_a_batch[name], of_one_image[name], trace.outputs[name].location
    if not many.isfinite().all():
        tensor = not_finite_by_design(model)
        if tensor:
            seen = f"With its own weights the output has NaN or infinite values, as has `{tensor}`."
            yield finding(seen, "Initialise or load finite weights.", location)
            return
        yield Note("As constructed the model returns NaN or infinity: is a tensor left uninitialised?")

    seen = f"A batch of {count} gives {list(many.shape)}, and a batch of 1 gives {list(single.shape)}."
    classes = model.built.declared.get("classes")
    leading_axes = many.shape[:2] if many.ndim > 3 else many.shape  # a dense head gives a map for each class
    if model.built.turned_off and many.ndim == 3:  # `test_class_count` looks into that choice
        leading_axes = many.shape[::2]
    if single.ndim < many.ndim:
        yield finding(seen, "The batch axis must stay at size 1 too. Give `squeeze` its axis.", location)
    elif split_batch(many, single.shape, count) is None or (many.ndim < 3 and len(many) != count):
        yield finding(seen, "Expected one result for each image: [B, K], or a backbone's features.", location)
    elif classes and leading_axes != (count, classes.value):
        yield finding(seen, f"Expected [{count}, {classes.value}], since {classes.argument}={classes.value}.", location)
    return Held(seen)


@clause("shape.output", examples=len(SMALL_BATCHES))
def test_other_batches(model, data):
    """The model runs on a small batch of any size."""
    count = data.draw(st.sampled_from(SMALL_BATCHES))
    try:
        model.as_built(count)
    except Crash as crash:
        yield crash.finding(RUNS)
    return Held("Drawn batches run.")


@clause("shape.output", once=True)
def test_large_batch(model):
    """A batch of hundreds, which a model may cut into micro-batches, gives one result for each image."""
    try:
        large = model.study(large_batch)
    except Crash as crash:
        if crash.is_refusal:
            raise NotApplicable(f"It refuses a large batch. {crash}") from None
        yield crash.finding(RUNS)
        return
    count, single = len(large.slots), model.main_value.shape
    if count and split_batch(large.outputs[model.main], single, count) is None:
        shape = large.outputs[model.main].shape
        seen = f"A batch of {count} gives {list(shape)}, and a batch of 1 gives {list(single)}."
        hint = "Expected one result for each image, those of a last, shorter chunk too."
        yield finding(seen, hint, loses_images_at(model))
    if large.listed:
        return Held(f"So does a batch of {large.listed}, on shapes alone.")
    return Held(f"So does a batch of {count}.")


@clause("shape.output")
def test_long_sequence(builds):
    """The model runs on an image of hundreds of patches."""
    try:
        long = builds.study(long_model)
    except Crash as crash:
        yield crash.finding(RUNS)
        return None
    return Held(f"So does an input of {size_in_words(long.built.input_shape[1:])}.")


@clause("shape.output")
def test_defaults(model, builds):
    """The model that the constructor builds when it is given nothing runs too. It is the one that most people get."""
    try:
        run = builds.study(default_run)
    except Crash as crash:
        yield crash.finding("The constructor's own defaults must give a model that runs.")
        return None
    shape, usual = run.shapes.get(model.main), model.main_value
    if shape:
        has_other_classes = run.classes and len(shape) == 2 and shape[1] != run.classes.value
        if len(shape) != usual.ndim or has_other_classes:
            seen = f"With the default arguments one image gives {list(shape)}; at a small size, {list(usual.shape)}."
            yield finding(seen, "Expected [B, K] at every size.", usual.location, case=run.case)
    if run.is_finite is None:
        return Held("So do the default sizes, on shapes alone.")
    return Held("So do the default sizes.")


@clause("shape.output")
def test_class_count(model, builds):
    """A class count that the constructor itself names decides K, where the model ends in a linear head.

    [B,N,K] passes only from a model that is asked not to pool: with that choice switched on, it gives [B,K].
    """
    output = model.main_value
    has_head = options.ends_in_a_linear_head(model.recovery)
    classes = model.built.declared.get("classes")
    if classes:
        if output.ndim == 3 and model.built.turned_off and not pools_if_asked(model, builds):
            expected = f"Expected [1, {classes.value}], since {classes.argument}={classes.value}."
            yield finding(f"One image gives {list(output.shape)}.", expected, output.location)
        return Held(f"K follows `{classes.argument}`.")  # as the first rule has seen, since the sizes are drawn
    if not (builds.class_counts and output.ndim == 2 and has_head):
        raise NotApplicable("No argument names the class count of a linear head.")
    asked = output.shape[1] + 2
    for path in builds.class_counts:
        try:
            other = builds.changed({path: asked})
        except Crash:
            continue  # so the constructor looks at it
        if options.acts_alike(model, other):
            seen = f"With {path[0]}={asked} one image gives {list(output.shape)}: the argument changes nothing."
            argument = (path[0], repr(asked))
            yield finding(seen, "Pass it on to the head.", output.location, case=other.built.call, argument=argument)
    return Held("The class count takes effect.")


@clause("shape.stages")
def test_stages(parts):
    """Images [B,C,H,W] become [B,N,D], then [B,T,D]; each block has weights [B,heads,T,T] and returns [B,T,D].

    The memory layout is free. A token that is lost or doubled on the way leaves the output's shape as it was.
    """
    for fault in parts.faults(faults.MisreadStream):
        if fault.arrived < fault.tokens:
            seen = f"Only {fault.arrived} of the {fault.tokens} tokens enter this branch."
            yield fault.finding(seen, "Every block takes and gives [B, T, D].")
        else:
            yield fault.finding(
                f"A linear layer of this branch reads {fault.reads}.", "Keep tokens and features apart."
            )
    parts.require_read()
    shapes, weights = ["its pixels"], ""
    for name, view in parts.stages.items():
        if not name.startswith("blocks.") or name.endswith(".input"):
            shapes.append(str(list(view.shape)))
        if name.endswith(".maps") and not weights:
            weights = f", with attention weights {list(view.shape)}"
    return Held(f"For each image: {' -> '.join(shapes)}{weights}.")


@clause("shape.patches")
def test_patches(parts):
    """Each patch token is one shared projection of one P×P tile, and the tiles cover the image.

    A plain `reshape` gives tokens of the right size, made from strips of rows. The model still trains, only worse.
    """
    at_the_patches = (faults.NormPlace.BEFORE_PATCH_PROJECTION, faults.NormPlace.AFTER_PATCH_PROJECTION)
    for fault in parts.faults(faults.ScatteredPatch, faults.UnreadPixels, faults.WrongPatches, faults.WrongNorm):
        if not isinstance(fault, faults.WrongNorm):
            yield fault.finding(*wrong_patches(fault))
        elif fault.place in at_the_patches:
            yield fault.finding(*wrong_patch_norm(fault))
    tiles = parts.one(Tiles)
    if tiles.unread:
        seen = f"Padding shifts the tiles, which leave {tiles.unread} of {math.prod(tiles.image)} pixels unread."
        yield tiles.finding(seen, NO_PADDING)
    if tiles.is_stem:
        return Held(f"A stem of known steps gives a grid of {size_in_words(tiles.grid)} tokens.")
    return Held(f"{math.prod(tiles.grid)} tiles of {size_in_words(tiles.size)} cover the image.")


@clause("shape.grid")
def test_grid(parts):
    """Wherever tokens become a map, a map becomes tokens, or tokens are merged or restored, each keeps its place.

    A reshape without its transpose, a merger of four tokens in a row and a restore order that is not the inverse all
    keep the shape, and still train.
    """
    kinds = (faults.Misplaced, faults.WrongSides, faults.WrongMerger, faults.WrongRestore, faults.PositionByDraw)
    for fault in parts.faults(*kinds):
        yield fault.finding(*out_of_place(fault))
    placed = dict.fromkeys(step.what for step in parts.of(Placed))
    if not placed:
        raise NotApplicable("The tokens are never laid out, merged or restored.")
    return Held(f"Each token keeps its place through {', '.join(placed)}.")


@clause("shape.grid")
def test_selection(parts):
    """A model that keeps some patches at random returns masks and indices that say which, by their places."""
    found = parts.measured(Selection)
    if not found:
        raise NotApplicable("No patches are drawn.")
    for drawn in found:
        is_kept = torch.isin(torch.arange(drawn.patches), drawn.kept)
        for name, output in drawn.returned.items():
            told = output.tensor.flatten()
            if len(told.unique()) == 2 and len(told) == drawn.patches:
                if len(told[is_kept].unique()) > 1 or len(told[~is_kept].unique()) > 1:
                    seen = f"The mask `{name}` does not mark the patches that were removed."
                    yield drawn.finding(seen, "Put it back in the order of the grid.", output.location)
            elif not output.is_floating_point() and not tells_of(told, drawn.kept, is_kept):
                seen = f"The indices `{name}` neither list the kept patches nor put them back in their places."
                hint = "The order that restores is the inverse of the shuffle: its argsort."
                yield drawn.finding(seen, hint, output.location)
    return Held("What is returned of the draw fits the patches that were kept.")


@clause("shape.grid", once=True)
def test_draws_of_a_batch(model):
    """In a batch, each image is masked and restored by its own draw."""
    if not model.recovery.measured(Selection):
        raise NotApplicable("No patches are drawn.")
    parted = with_own_draws(model)
    if parted.error > TOLERANCE:
        seen = f"In a batch, an image's output differs by {parted.error:.2g} from what its own draw gives it alone."
        yield finding(seen, "Index each image with its own row of the indices.", parted.location)
    return Held("Each image of a batch keeps to its own draw.")


@clause("shape.refusal")
def test_refusal(model, parts):
    """An image that does not divide into patches *should* be refused or padded.

    A strided convolution drops the last rows and columns without a word.
    """
    tiles, fates = parts.one(Tiles), []
    if tiles.is_stem or len(tiles.size) < 2:
        raise NotApplicable("It does not cut an image into tiles.")
    for axis, line in ((-2, "row"), (-1, "column")):
        size = list(tiles.image[-2:])
        if tiles.size[axis] > 1:
            size[axis] += 1
        image, other = model.images(1, size=size), model.images(1, salt=1, size=size)
        try:
            plain = model.run(image, "on a ragged image")
        except Crash:
            fates.append(f"A {size[0]}x{size[1]} image is refused.")
            continue
        for edge, name in ((-1, "last"), (0, "first")):
            outputs = model.run(image.select_scatter(other.select(axis, edge), axis, edge), "on a ragged image")
            if same(outputs[model.main], plain[model.main], TOLERANCE):
                if parts.measured(Selection):
                    raise NotApplicable("It masks patches, so it may ignore an edge by design.")
                seen = f"A {size[0]}x{size[1]} image is accepted, and its {name} {line} of pixels is ignored."
                hint = "Raise an error if the image does not divide into patches, or pad it."
                yield finding(seen, hint, tiles.location)
                return None
        fates.append(f"A {size[0]}x{size[1]} image is padded or resized: its edges are read.")
    return Held(" ".join(fates))


def tells_of(indices, kept, is_kept):
    """Tell whether returned indices fit the patches that were kept.

    They may restore the order, be the order of the shuffle, or list only the kept places or only the others.
    """
    if len(indices) != len(is_kept):
        is_list = len(indices) in (len(kept), len(is_kept) - len(kept)) and indices.max() < len(is_kept)
        return not is_list or is_kept[indices].all() or not is_kept[indices].any()
    return torch.equal(indices[kept], torch.arange(len(kept))) or torch.equal(indices[: len(kept)], kept)


def pools_if_asked(model, builds):
    """Tell whether some choice that is turned off has another value with which the model gives [B,K]."""
    for path in model.built.turned_off:
        for choice in [value for argument, value in builds.switches if argument == path] or [ANY_POOLING]:
            with suppress(Crash):
                if any(output.ndim == 2 for output in builds.changed({path: choice}).as_built(model.batch).values()):
                    return True
    return False


def traced(model):
    """Return the trace of one image, or raise what keeps a model that runs from being traced."""
    try:
        trace = model.study(first_trace)
        if not model.crash_alone:
            return trace
        crash = model.crash_alone
    except Crash as error:
        crash = error
    model.as_built(1, grad=True)  # a crash here is the model's own, and breaks the clause
    raise Unverified(f"The model runs, but cannot be traced in float64. {crash}", crash.location)


def not_finite_by_design(model):
    """Return the name of a trainable tensor that was given NaN or infinite values, if there is one.

    Memory from torch.empty holds anything, so a verdict on some of a new tensor's elements would not repeat.
    """
    for name, tensor in model.contents.tensors.items():
        if name in model.contents.trainable:
            bad = ~tensor.isfinite()
            is_by_design = bad.any() if model.built.borrowed else bad.all()
            if is_by_design:
                return name
    return None


def wrong_patches(fault):
    """Return what was seen of patch tokens that are not the projected tiles of the image, and what to do."""
    match fault:
        case faults.ScatteredPatch():
            seen = (
                f"A patch token is not one tile: the first reads {fault.values} values spread over "
                f"{size_in_words(fault.span)} pixels in {fault.channels_read} of {fault.channels} channels."
            )
            return seen, f"This is what a plain reshape or a swapped pattern does. {CUT}"
        case faults.UnreadPixels(tile=None):
            return f"Padding shifts the tiles, which leave {fault.unread} of {fault.pixels} pixels unread.", NO_PADDING
        case faults.UnreadPixels():
            seen = f"The {size_in_words(fault.tile)} tiles leave {fault.unread} of {fault.pixels} pixels unread."
            return seen, "Step by the patch size, over the whole image."
        case faults.WrongPatches(how=faults.Patching.UNSHARED):
            return "The patches are not all projected in the same way.", "Use one projection for all tiles."
        case faults.WrongPatches(how=faults.Patching.REGROUPED):
            seen = "The patch features are regrouped, so that a token holds pieces of several patches."
            return seen, FLATTEN


def out_of_place(fault):
    """Return what was seen of tokens that lose their places on the grid, and what to do."""
    match fault:
        case faults.Misplaced():
            return wrong_move(fault)
        case faults.WrongMerger():
            return wrong_merger(fault)
        case faults.WrongSides():
            seen = f"A grid of {size_in_words(fault.grid)} tokens is laid out as a map of {size_in_words(fault.sides)}."
            return seen, "Give the reshape the grid's own rows and columns."
        case faults.WrongRestore():
            seen = f"{fault.wrong} of the {fault.places} places get another token back."
            return seen, "Restore with the inverse of the shuffle: ids_shuffle.argsort(1)."
        case faults.PositionByDraw():
            seen = f"Which position patch {fault.patch} gets depends on the draw, and not on its place."
            return seen, "Add the positions first, or pick them with the same indices."


def wrong_merger(fault):
    """Return what was seen of a merger that does not join each cell's tokens, and what to do."""
    grid = size_in_words(fault.grid)
    if fault.read_twice:
        seen = f"The merger reads {fault.read_twice} tokens twice, and never reads {fault.unread} others."
        return seen, "Take each corner of a cell once."
    if fault.unread:
        seen = f"The merger never reads {fault.unread} of the {grid} tokens."
        return seen, "Pad a grid that does not divide into cells, or refuse it."
    places = ", ".join(map(str, fault.first))
    seen = f"The merger does not join the tokens of one cell of the {grid} grid: the first has {places}."
    return seen, "Split each axis into (cells, size), bring the cells to the front, and join all the tokens of a cell."


def wrong_move(fault):
    """Return what was seen of a step that moves tokens to other places than their own, and what to do."""
    grid = size_in_words(fault.grid)
    in_order = "Lay them out in the order in which they were taken from the grid."
    alike = "Lay both out on the grid in the same way."
    prefix_off = "Take the prefix tokens off where they were joined."
    match fault.how:
        case faults.Move.TOKENS_TO_MAP:
            return "Tokens and features are scrambled: one place of the map holds pieces of several tokens.", TRANSPOSE
        case faults.Move.MAP_TO_TOKENS:
            return "The map is turned into tokens so that a token holds pieces of several places.", TRANSPOSE
        case faults.Move.TRANSPOSED:
            return f"The tokens are laid out on the {grid} map with its rows and columns swapped.", in_order
        case faults.Move.REORDERED:
            return f"The tokens are laid out on the {grid} map in another order than that of their places.", in_order
        case faults.Move.JOINED:
            return "Maps are joined whose tokens lie at different places.", alike
        case faults.Move.COMBINED:
            return "Maps are combined whose tokens lie at different places.", alike
        case faults.Move.SPREAD:
            seen = f"The features of a token are dealt out to other places than its own {grid} cell."
            return seen, "Bring each axis of the cell next to its axis of the grid first."
        case faults.Move.ENLARGED:
            seen = f"A map of {grid} is enlarged by copies that do not stay at their own places."
            return seen, "Repeat each row and column in place, with repeat_interleave."
        case faults.Move.PREFIX_ON_GRID:
            seen = f"A class or register token is put on the grid, and {fault.count} of the patches left off it."
            return seen, prefix_off
        case faults.Move.DROPPED:
            seen = f"{fault.count} of the {grid} tokens are dropped, and nothing reads them."
            return seen, "Merge or pool all the tokens."
        case faults.Move.PREFIX_RETURNED:
            count = "As many tokens are returned as there are patches"
            return f"{count}, but a class or register token is in the place of one.", prefix_off
        case faults.Move.RETURNED:
            seen = f"Tokens are put in the wrong places of the {grid} grid of the map that is returned."
            return seen, "Lay the patches out row by row, each in its own cell."
        case faults.Move.QUERY_BIAS:
            seen = "The relative bias that is made from the queries does not go by the offset between two patches."
            return seen, "Keep rows and columns apart, of queries and keys alike."
        case faults.Move.LOSS_ON_KEPT:
            seen = "The loss is taken over the patches that were kept."
            return seen, "Weigh it by a mask that is 1 at the removed ones."


def wrong_patch_norm(fault):
    """Return what was seen of a norm of the patches that takes other statistics than those of one, and what to do."""
    norm = f"The norm {fault.place.value}"
    hint = "A norm takes its mean and variance over the features of one token."
    match fault.statistics:
        case faults.Statistics.OF_THE_BATCH:
            return f"{norm} is a batch norm, whose statistics come from other images.", f"{hint} Use LayerNorm."
        case faults.Statistics.ACROSS_TOKENS:
            return f"{norm} takes its statistics across tokens.", hint
        case faults.Statistics.KEEP_THE_SCALE:
            return f"{norm} does not remove the scale of its input.", "Divide by the square root of the variance."
