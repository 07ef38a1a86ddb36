"""The clauses on order: of the images in a batch, and of the patches in an image."""

import torch
from einops import rearrange
from torch import Tensor

from vitspec.clauses.judging import judges
from vitspec.measuring import batch as batching
from vitspec.measuring.case import ModelCase, Outputs, recovered
from vitspec.measuring.verification import verification
from vitspec.outcome import Outcome, Unverified, broken, held
from vitspec.recovery.outputs import Binding
from vitspec.recovery.views import relative_error, same
from vitspec.reference.architecture import AnyPoolSpec, Architecture, AverageSpec
from vitspec.reference.assembly import width_after
from vitspec.results import TOLERANCE, Finding, Location
from vitspec.tracing.differences import departures
from vitspec.tracing.graph import Kind
from vitspec.tracing.replay import replay

SWAPS = 3  # for a small model; a large one gets one
NOTICED = 1e-12  # rounding moves an output by 1e-15; the faintest real swap, in a deep mean-pooled model, by 1e-7


@judges("permutation.batch")
def batch(model: ModelCase) -> Outcome:
    study, count = model.study(batching.batch), model.batch
    if study.mixes:
        hint = "Each image must be computed alone: check the axis of each softmax, mean and reshape on this line."
        alike = (one for one in model.study(recovered).findings if one.location == study.mixed_at)
        slip = next((f"{one.seen} {one.expected}" for one in alike if one.clause == "permutation.reach"), hint)
        return broken(
            Finding("permutation.batch", "The images of a batch are mixed with each other.", slip, study.mixed_at)
        )
    if random := next((node for node in model.scope.nodes if node.kind is Kind.RANDOM), None):
        raise Unverified("No images are mixed, but random choices hide any dependence on the slot.", random.location)
    first = {name: model.trace.outputs[name].tensor for name in study.outputs}
    last = model.study(batching.last_alone)
    for slot, alone in ((0, first), (count - 1, last)):
        error = max((relative_error(outputs[slot], alone[name]) for name, outputs in study.outputs.items()), default=0)
        if error > TOLERANCE:
            seen = f"An image's output in slot {slot} of {count} differs by {error:.2g} from its output alone."
            hint = "No tensor may be indexed or sized by the batch; expand one shared token instead."
            return broken(Finding("permutation.batch", seen, hint, _slot_enters(model)))
    return held("An image gives the same tokens and output in any slot, among any others.")


@judges("permutation.reach")
def reach(model: ModelCase) -> Outcome:
    outcome = model.by_recovery("permutation.reach", lambda whole: f"All {whole.patches} patches reach the output.")
    if not outcome:
        return outcome
    whole, pull = model.architecture, model.study(verification).pull
    pulls = torch.zeros(whole.patches) if pull is None else _tiles(pull[None, None], whole)[0].sum(-1)
    image, plain = model.images(1), {name: model.trace.outputs[name].tensor for name in model.recovery.outputs}
    # A zero gradient may only be a `detach`, so those patches are put to the test.
    for patch in (pulls == 0).nonzero().flatten().tolist():
        tiles = _tiles(image, whole).clone()
        tiles[0, patch] = _tiles(model.images(1, salt=1), whole)[0, patch]
        outputs = model.run(_image(tiles, whole), "on a batch of 1")
        if all(same(outputs[name], plain[name], NOTICED) for name in plain):
            seen = f"The output does not depend on the patch at {divmod(patch, whole.grid[1])}."
            return broken(
                Finding("permutation.reach", seen, "Every patch must count.", model.recovery.sites.get("patch_size"))
            )
    return outcome


@judges("permutation.sensitive")
def sensitive(model: ModelCase) -> Outcome:
    outcome = model.by_recovery("permutation.sensitive", lambda _: "No two positions are equal, and swaps show.")
    if not outcome:
        return outcome
    whole, generator = model.architecture, torch.Generator().manual_seed(model.seed)
    tiles, orders = _tiles(model.images(1), whole)[0], []
    for _ in range(SWAPS if model.is_small else 1):
        pair = torch.randperm(whole.patches, generator=generator)[:2]
        orders.append(torch.arange(whole.patches).index_put((pair,), pair.flip(0)))
    for order in orders if whole.patches > 1 else ():
        if _moved(model, model.run(_image(tiles[order][None], whole), "on a batch of 1"), None, order) <= NOTICED:
            first, second = (divmod(int(patch), whole.grid[1]) for patch in (order != order.sort().values).nonzero())
            seen = f"Swapping the patches at {first} and {second} changes nothing."
            location = model.recovery.sites.get("relative_bias") or model.recovery.sites.get("positions")
            return broken(Finding("permutation.sensitive", seen, "Positions must tell all patches apart.", location))
    return outcome


@judges("permutation.invariant")
def invariant(model: ModelCase) -> Outcome:
    outcome = model.by_recovery("permutation.invariant", lambda _: "Order enters through the positions alone.")
    if not outcome:
        return outcome
    whole, recovery = model.architecture, model.recovery
    order = (
        torch.arange(whole.patches).roll(1).flip(0) if whole.patches < 3 else _derangement(whole.patches, model.seed)
    )
    view, names = recovery.stages["tokens"], [name for name in recovery.outputs if recovery.outputs[name].is_readout]
    values = [model.trace.outputs[name] for name in names]

    def outputs(tokens: Tensor) -> Outputs:
        return dict(zip(names, replay(values, view.fill(tokens), recovery.remove_positions), strict=True))

    # Shuffled after the table is added, the patches take their positions along.
    shuffled = outputs(view.read()[_with_prefix(order, whole)])
    error = _moved(model, shuffled, outputs(view.read()) if recovery.remove_positions else None, order)
    if error > TOLERANCE:
        seen = f"With positions taken out of play, shuffling the patches still changes the output, by {error:.2g}."
        earlier = next((finding.location for finding in recovery.findings), None)
        return broken(Finding("permutation.invariant", seen, "Only positions may tell tokens apart.", earlier))
    return outcome


def _slot_enters(model: ModelCase) -> Location | None:
    copies = model.record(model.images(1).expand(model.batch, -1, -1, -1), "on a batch")
    parted = departures(copies.outputs.values(), model.trace)
    return parted[0].location if parted else None


def _tiles(images: Tensor, whole: Architecture) -> Tensor:
    return rearrange(images, "b c (h p) (w q) -> b (h w) (c p q)", p=whole.patch_size[0], q=whole.patch_size[1])


def _image(tiles: Tensor, whole: Architecture) -> Tensor:
    sides = {"h": whole.grid[0], "p": whole.patch_size[0], "q": whole.patch_size[1]}
    return rearrange(tiles, "b (h w) (c p q) -> b c (h p) (w q)", **sides)


def _derangement(count: int, seed: int) -> Tensor:
    cycle = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return torch.empty_like(cycle).index_put((cycle,), cycle.roll(1))


def _with_prefix(order: Tensor, whole: Architecture) -> Tensor:
    return torch.cat([torch.arange(whole.prefix_tokens), order + whole.prefix_tokens])


def _moved(model: ModelCase, shuffled: Outputs, plain: Outputs | None, order: Tensor) -> float:
    """How far the readouts differ, once the tokens among them are put back in order."""
    whole, errors = model.architecture, [0.0]
    for name, binding in model.recovery.outputs.items():
        if not binding.is_readout:
            continue
        before = model.trace.outputs[name].tensor if plain is None else plain[name]
        steps = whole.readouts[int(binding.stage.removeprefix("outputs."))]
        if not any(isinstance(step, AnyPoolSpec | AverageSpec) for step in steps):
            width = _token_width(binding, whole)
            rows = torch.zeros(whole.tokens * width, dtype=before.dtype).put(binding.index, before).view(-1, width)
            before = rows[_with_prefix(order, whole)].take(binding.index)
        errors.append(relative_error(shuffled[name], before))
    return max(errors)


def _token_width(binding: Binding, whole: Architecture) -> int:
    width = whole.width
    for step in whole.readouts[int(binding.stage.removeprefix("outputs."))]:
        width = width_after(step, width)
    return width
