"""Structure: the parts of a block and of the head, and how they are joined."""

import math
from collections import namedtuple
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import torch

from vitspec.toolkit import (
    NEARLY,
    RATES,
    SIDES,
    USUAL_EPS,
    WIDTHS,
    ActivationSpec,
    BranchNorm,
    BranchSum,
    ChainSpec,
    DenseSpec,
    FinalNorm,
    Held,
    MeasuredBlock,
    MeasuredMlp,
    MeasuredNorm,
    MlpSpec,
    NormSpec,
    NotApplicable,
    Note,
    NotLookedAt,
    Pooled,
    Pooling,
    PoolSpec,
    Projections,
    Readout,
    ResidualSpec,
    Sets,
    Unverified,
    Windowed,
    changes,
    clause,
    faults,
    finding,
    line_of,
    literal,
    options,
    rates,
    settled,
    site_of,
    size_in_words,
    window_trials,
)

SUM = "Expected x = x + branch(norm(x))."
PRE_NORM = "A ViT is pre-norm: x = x + branch(norm(x))."
SPLIT = "Split the features, then move the heads forward: x.reshape(B, T, heads, d).transpose(1, 2)."
CUT = "Split each axis into (windows, size), and bring the window axes to the front before flattening."
UNDO = "Undo each step in reverse: the partition with its permute, the shift with the opposite one, then the padding."
NOT_BACK = "The windows do not go back where they came from"
BLOCK = "A block is attention, then an MLP."
PASS_ON = "Pass the argument on to every block, or remove it."
MOST_CONTRASTS = 8  # a model of another family differs nearly everywhere
COARSEST_ROUNDING = 512  # the largest multiple that an MLP's width is taken to be rounded to
GATED = 3.1  # how far a gated MLP may rescale the width that is asked for: by 2/3, by a half, or by both
ROUNDED = 1e-2  # a model in bfloat16 holds the start of LayerScale to 0.4%

# With an option at `value`, the model `trial` has `shown` something else.
Miss = namedtuple("Miss", ["value", "trial", "shown"])


def plain_sum(spec, stream):
    """Add each branch once to the untouched stream."""
    if not isinstance(spec, ResidualSpec):
        return spec
    placement = "pre" if spec.placement == "shared" else spec.placement
    return replace(spec, skip_weight=1.0, branch_weight=1.0, placement=placement)


def pre_norm(spec, stream):
    """Start each branch with a norm. One that the skip connection shares is left to the rule on sums."""
    if not isinstance(spec, ResidualSpec):
        return spec
    norm = spec.norm or NormSpec("layer", USUAL_EPS, gain=False, bias=False)
    return replace(spec, norm=norm, placement="shared" if spec.placement == "shared" else "pre")


def usual_formula(spec, stream):
    """Divide each norm's variance by D, and put a LayerNorm's eps under the root."""
    if not isinstance(spec, NormSpec):
        return spec
    return replace(spec, unbiased=False, eps_outside=spec.eps_outside and spec.kind == "rms")


def with_activation(spec, stream):
    """Give GELU to an MLP that has no non-linearity."""
    if isinstance(spec, MlpSpec) and spec.activation.name == "identity":
        return replace(spec, activation=ActivationSpec("gelu"))
    return spec


def usual_pooling(spec, stream):
    """Replace each pooling that picks out a patch by the class token, or by the mean if there is no such token."""
    if not isinstance(spec, ChainSpec):
        return spec
    usual = Pooling("token", (0,)) if stream.prefix else Pooling("mean", (), patches=True)
    steps = list(spec.steps)
    for number, step in enumerate(steps):
        if isinstance(step, PoolSpec):
            poolings = []
            for pooling in step.parts:
                picks_patch = any(token >= stream.prefix for token in pooling.tokens)
                poolings.append(usual if picks_patch else pooling)
            steps[number] = PoolSpec(tuple(poolings))
    return ChainSpec(tuple(steps))


def giving_logits(spec, stream):
    """Take the last activations off a readout."""
    if not isinstance(spec, ChainSpec):
        return spec
    steps = list(spec.steps)
    while steps and isinstance(steps[-1], ActivationSpec):
        steps.pop()
    return ChainSpec(tuple(steps))


@clause("structure.heads")
def test_heads(parts):
    """q, k and v are separate projections of the whole token, and heads split and merge within a token.

    A reshape without its transpose deals one token's features out to other tokens, and no shape shows it.
    """
    for fault in parts.faults(faults.MiswiredHeads):
        yield fault.finding(*miswired_heads(fault))
    for made in parts.of(Projections):
        for (first, ours), (second, theirs) in combinations(made.rows.items(), 2):
            if torch.isin(ours, theirs).any():
                seen = f"The {second} are made with the same weights as the {first}."
                yield made.finding(seen, "q, k and v each need a projection of their own.", made.reused_at)
        if any(len(rows.unique()) < len(rows) for rows in made.rows.values()):
            yield made.finding("Several heads have the same weights.", "Give each head its own projection.")
    return Held("q, k and v are separate, and heads stay within a token.")


@clause("structure.windows")
def test_windows(parts):
    """The tokens that attend to each other form rectangles, or regular strides, that tile the grid.

    Each goes back where it came from, and after a cyclic shift opposite edges stay apart. A window that is cut or put
    back by a plain reshape, and a shift that is never undone, keep every shape.
    """
    for fault in parts.faults(faults.WindowFault):
        if isinstance(fault, faults.MisshapenWindow):
            yield fault.finding(*misshapen_window(fault))
        elif isinstance(fault, faults.MisdeliveredResult):
            what = "a result of the padding" if fault.source is None else f"the result of the one at {fault.source}"
            yield fault.finding(f"{NOT_BACK}: the patch at {fault.patch} gets {what}.", UNDO)
        elif fault.how is faults.Return.PATCHES_MOVED:
            yield fault.finding(f"{NOT_BACK}: after them, patches lie in other places.", UNDO)
        elif fault.how is faults.Return.PADDING_KEPT:
            yield fault.finding(f"{NOT_BACK}: padding is kept, and patches are cut off.", UNDO)
    kinds = dict.fromkeys(attention.windows.words() for attention in parts.of(Windowed) if attention.windows)
    if not kinds:
        raise NotApplicable("Every attention takes all the tokens at once.")
    return Held(f"The grid is tiled by {' and by '.join(kinds)}, and each goes back to its place.")


@clause("structure.residual", correction=plain_sum)
def test_residual(parts):
    """Each branch is added once, at weight 1 or a learned one, to the untouched stream.

    The identity path is what lets a deep stack train. A shallow model hides its loss.
    """
    for fault in parts.faults(faults.WrongSum):
        yield fault.finding(wrong_sum(fault), SUM)
    for total in parts.of(BranchSum):
        if total.skip_weight == 0:
            yield total.finding(f"The {total.branch} replaces the stream: there is no skip connection.", SUM)
        elif total.adds_to_norm:
            seen = f"The {total.branch} is added to the normalised stream, not to the stream itself."
            yield total.finding(seen, f"{SUM} Do not overwrite x with norm(x).", origin=total.normalised_at)
        elif abs(total.skip_weight - 1) > NEARLY:
            twice = ", as if it were added twice" if abs(total.skip_weight - 2) < NEARLY else ""
            seen = f"Around the {total.branch}, the stream has weight {total.skip_weight:.4g}{twice}."
            yield total.finding(seen, SUM)
        if abs(total.branch_weight - 1) > NEARLY:
            seen = f"The {total.branch} is added with weight {total.branch_weight:.4g}, not 1."
            yield total.finding(seen, SUM, constant=total.branch_weight)
    return Held("Each branch is added once to the untouched stream.")


@clause("structure.norm", correction=pre_norm)
def test_norm(parts):
    """Each branch starts with a norm over one token's features.

    A norm after the sum, or over tokens or the batch, is another architecture: it trains differently, and pre-norm
    weights mean nothing in it.
    """
    at_the_patches = (faults.NormPlace.BEFORE_PATCH_PROJECTION, faults.NormPlace.AFTER_PATCH_PROJECTION)
    for fault in parts.faults(faults.PartlyNormalised, faults.WrongNorm):
        if isinstance(fault, faults.PartlyNormalised):
            seen = "Some projections of this branch read the normalised stream, and others the raw one."
            yield fault.finding(seen, "Give the same normalised tokens to q, k and v.")
        elif fault.place not in at_the_patches:  # those are left to shape.patches
            yield fault.finding(*wrong_norm(fault))
    for norm in parts.of(BranchNorm):
        if norm.placement is None:
            yield norm.finding(f"No norm comes before the {norm.branch}.", PRE_NORM)
        elif norm.placement == "post":
            seen = f"The norm comes after the sum (post-norm), so the {norm.branch} reads the raw stream."
            yield norm.finding(seen, f"{PRE_NORM} nn.TransformerEncoderLayer needs norm_first=True.")
        elif norm.placement == "res-post":
            seen = (
                f"The norm comes at the end of the branch (res-post-norm), so the {norm.branch} reads the raw stream."
            )
            yield norm.finding(seen, PRE_NORM)
        elif norm.second_at:
            seen = f"Two norms in a row come before the {norm.branch}."
            hint = "One is enough, unless released weights have both."
            yield norm.finding(seen, hint, norm.second_at, only_warns=True)
    return Held("Each branch starts with a norm over one token.")


@clause("structure.norm", correction=usual_formula)
def test_layer_norm(parts):
    """A LayerNorm divides by sqrt(variance + eps), where the variance divides by D."""
    for norm in parts.of(MeasuredNorm):
        if norm.spec.unbiased:
            seen = "The norm divides the variance by D - 1, which is the default of torch.var and torch.std."
            yield norm.finding(seen, "LayerNorm divides by D. Pass correction=0.")
        if norm.spec.eps_outside and norm.spec.kind == "layer":
            seen = "The norm adds eps to the standard deviation."
            yield norm.finding(seen, "LayerNorm adds it to the variance: sqrt(var + eps).")
    if not parts.measured(MeasuredNorm):
        raise NotApplicable("There is no norm.")
    return Held("Each has the usual formula.")


@clause("structure.mlp", correction=with_activation)
def test_mlp(parts):
    """The MLP is a linear layer, one known non-linearity or gate, and a linear layer.

    Without the non-linearity the two layers are one. With a mistyped constant, no other library can run the
    weights.
    """
    for fault in parts.faults(faults.WrongMlp):
        yield fault.finding(*wrong_mlp(fault))
    for mlp in parts.of(MeasuredMlp):
        if mlp.activation.name == "identity":
            effect = "" if mlp.gated else ", so they act as one"
            seen = f"There is no non-linearity between the MLP's two layers{effect}."
            yield mlp.finding(seen, "Apply GELU, or another activation, to the first layer's output.")
    if not parts.measured(MeasuredMlp):
        raise NotApplicable("There is no MLP.")
    return Held(" ".join(dict.fromkeys(f"Linear, {mlp.activation.name}, linear." for mlp in parts.of(MeasuredMlp))))


@clause("structure.mlp")
def test_block(parts):
    """An MLP follows each attention."""
    for block in parts.of(MeasuredBlock):
        if block.after_attention == "attention":
            yield block.finding("Attention follows attention, with no MLP between.", BLOCK)
        elif block.after_attention != "mlp":
            yield block.finding("No MLP follows this attention.", BLOCK)
    if not parts.measured(MeasuredBlock):
        raise NotApplicable("No attention ends without its own MLP.")
    return Held("An MLP follows each attention.")


@clause("structure.readout", correction=usual_pooling)
def test_pooling(parts):
    """The head reads the class token, or a known pooling of all the patches.

    An index that is off by one reads a patch.
    """
    for fault in parts.faults(faults.WrongReadout, faults.PartialPooling, faults.UnscaledMean, faults.SummedHeads):
        yield fault.finding(*wrong_readout(fault))
    for pooled in parts.of(Pooled):
        if pooled.prefix:
            hint = "Read the class token where it was put."
        else:
            hint = "There is no class token, so pool the patches."
        for token in pooled.tokens:
            if token >= pooled.prefix:
                yield pooled.finding(f"The head reads patch {token - pooled.prefix} as if it were a class token.", hint)
    if not parts.measured(Pooled):
        raise NotApplicable("It returns its tokens, and pools none.")
    return Held("No patch is read as a class token.")


@clause("structure.readout", correction=giving_logits)
def test_logits(parts):
    """The model returns logits, log-probabilities or features.

    A softmax before the loss's own flattens the gradients.
    """
    for readout in parts.of(Readout):
        dense = [number for number, step in enumerate(readout.steps) if isinstance(step, DenseSpec)]
        after_the_head = max(dense, default=-1) + 1
        last_steps = readout.steps[after_the_head:]
        for step, line in zip(last_steps, readout.lines[after_the_head:], strict=True):
            if not isinstance(step, ActivationSpec):
                continue
            is_log_probability = step.name == "log_softmax" and len(last_steps) == 1
            is_pooler = step.name == "tanh" and dense and readout.may_be_features  # BERT's: a linear layer and tanh
            if not (is_log_probability or is_pooler or step.name == "unit length"):
                what = "probabilities" if step.name == "softmax" else f"logits that have gone through {step.name}"
                hint = "Return the logits: cross-entropy applies its own softmax."
                yield readout.finding(f"The model returns {what}.", hint, line)
    return Held("Every output is a known readout of the last block.")


@clause("structure.final-norm")
def test_final_norm(parts):
    """A norm *should* stand between the last block and the head.

    In a pre-norm model nothing else bounds the stream, which grows with depth.
    """
    norm = parts.one(FinalNorm)
    if not norm.found:
        seen = "No norm stands between the last block and the head."
        yield norm.finding(seen, "Nothing else bounds a pre-norm stream. Add a LayerNorm.")
    return Held("A norm follows the last block.")


@clause("structure.options")
def test_options(model, parts, builds):
    """An MLP width or ratio, a bias flag, eps, an activation, a norm or LayerScale's start changes every block so.

    An argument that is accepted and ignored makes an ablation train the same model twice. All are changed at once,
    and any that then falls short is tried again alone.
    """
    model.require_vit()
    together = options.all_changed(builds)
    followed, untold = [], []
    for option in builds.options:
        if option.sets in RATES:
            continue
        holds = holds_among_the_others(option, model, together)
        if not holds:
            holds = yield from judged_alone(option, builds)
        if holds:
            followed.append(option.name)
        else:
            untold.append(option.name)
    parts.require_read()
    unseen = f"No block shows {', '.join(untold)}, which may mean another part or give way to another argument."
    if not followed:
        raise NotApplicable(unseen if untold else "No argument has a plain meaning.")
    if untold:
        yield Note(unseen)
    return Held(f"Every block follows {', '.join(followed)}.")


@clause("structure.options")
def test_rates(model, parts, builds):
    """A dropout or drop-path rate brings about masks of its own kind, and if in one block then in all.

    It need not reach every site that could have one, and it may rise from 0.
    """
    model.require_vit()
    found = builds.study(rates.drops_by_rate)
    on_weights = any(rates.WEIGHTS in drops.sites for drops in found.values())
    for option, drops in found.items():
        if drops.masks:
            fault, location = misplaced(option, drops, on_weights, parts), drops.masks[0].location
        elif may_be_idle(option, drops, parts, builds):
            continue
        else:
            fault, location = "changes nothing in train mode", site_of(due_site(option), parts.sites) or model.location
        if fault:
            seen, argument = f"`{option.name}={rates.RATE}` {fault}.", (option.name, repr(rates.RATE))
            yield finding(seen, PASS_ON, location, case=drops.case, argument=argument)
    parts.require_read()
    if not found:
        raise NotApplicable("No argument is a rate.")
    acting = [option.name for option, drops in found.items() if drops.masks]
    if not acting:
        raise NotApplicable("No rate brings about a mask of torch's here.")
    return Held(f"Masks come of {', '.join(acting)}.")


@clause("structure.options")
def test_window_size(model, builds):
    """The size of a window changes the model, by itself or beside another argument."""
    model.require_vit()
    trials = list(window_trials(builds))
    for trial in trials:
        if trial.has_effect is False:
            seen = (
                f"`{trial.name}` changes nothing: the model is the same with windows of {SIDES[0]} and of {SIDES[1]}."
            )
            location = site_of("blocks.0.attn", model.recovery.sites) or model.location
            yield finding(seen, PASS_ON, location, case=trial.case, argument=(trial.name, repr(SIDES[0])))
    acting = [trial.name for trial in trials if trial.has_effect]
    if not trials:
        raise NotApplicable("No argument is the size of a window.")
    if not acting:
        raise NotApplicable(f"It takes no grid that has room for several windows of `{trials[0].name}`.")
    return Held(f"{', '.join(acting)} changes the model.")


@clause("structure.locked")
def test_locked(model):
    """The architecture is the one in the lock file, where there is one, and computes the same on the same weights.

    Released checkpoints still load after a change of eps, GELU flavour or pooling, and then compute something else.
    """
    if model.settings.locked is None:
        raise NotApplicable("There is no lock for this implementation.")
    hint = "Released checkpoints would load, and compute something else. If that is meant, run `vitspec lock` again."
    changed = changes(model, model.settings.locked)
    for seen, location in changed.found:
        yield finding(seen, hint, location)
    if changed.has_other_names and not changed.found:
        yield Note("The lock knows its tensors by other names or shapes, so outputs were not compared. Lock again.")
    return Held("The architecture is the one in the lock.")


@clause("structure.locked")
def test_like(model, likeness):
    """The architecture is that of the model that `--vit-like` names, whatever the two call their parts."""
    if likeness is None:
        raise NotApplicable("No model is named that it is to be like.")
    if isinstance(likeness, NotLookedAt):
        raise Unverified(likeness.reason, likeness.location, likeness.because)
    for caveat in likeness.theirs.caveats:
        yield Note(caveat)
    other, case = likeness.name, likeness.ours.call
    hint = f"Expected the architecture of {other}, built as {likeness.theirs.call}."
    by_lines = {}
    for contrast in likeness.contrasts():
        seen = f"{contrast.name} is {contrast.ours} here, and {contrast.theirs} in {other}."
        by_lines.setdefault((contrast.location, contrast.their_location), {})[seen] = None
    if len(by_lines) > MOST_CONTRASTS:
        hint += f" They differ in {len(by_lines)} places, and these are the first."
    for (ours, theirs), seen in list(by_lines.items())[:MOST_CONTRASTS]:
        yield finding("\n".join(seen) + line_of(theirs), hint, ours, case=case)
    for path, unmatched in likeness.unmatched_cores.items():
        if not unmatched.is_certain:
            raise Unverified(f"The cores of {path} were not compared: {unmatched.reason}.", likeness.ours.line(path))
    if likeness.other_defaults and not by_lines:
        sizes = (f"{kind} {ours}, not {theirs}" for kind, (ours, theirs) in likeness.other_defaults.items())
        seen = f"Its default sizes are not those of {other}: {'; '.join(sizes)}."
        hint = "Built at the same sizes, the two have the same architecture."
        yield finding(seen, hint, model.location, case=case, only_warns=True)
    return Held(f"The architecture is that of {other}, built as {likeness.theirs.call}.")


def holds_among_the_others(option, model, together):
    """Tell whether the blocks follow an option as it stands, and also in `together`, where all options are changed."""
    if misses(option, option.value, model):
        return False
    if option.is_fixed or not option.others:
        return True
    if together is None:
        return False
    return options.moves(option, model, together) and not misses(option, option.others[0], together)


def misses(option, value, model, may_round=False):
    """List what the model shows that is not what `value` asks for. With `may_round`, a narrow MLP may be rounded."""
    asked = option.asks_for(value)
    if asked is None:
        return []
    found = options.shown(option.sets, model)
    if option.sets in (Sets.LAYER_SCALE, Sets.HAS_LAYER_SCALE) and asked:
        found = of_the_scaled_branches(found)
    return [Miss(value, model, shown) for shown in found if not is_as_asked(option, asked, shown, may_round)]


def of_the_scaled_branches(found):
    """Leave out the attentions, or the MLPs, if LayerScale is only on the others. The two alternate in `found`."""
    scaled = []
    for branches in (found[::2], found[1::2]):
        if any(shown.value for shown in branches):
            scaled += branches
    return scaled or found


def is_as_asked(option, asked, shown, may_round):
    """Tell whether what one part shows is the value that an option asks for."""
    if option.sets in WIDTHS:
        width = asked * shown.width if option.sets is Sets.RATIO else asked
        rounding = 1
        if may_round or width > options.WIDE_MLP / 2:  # only on a wide MLP can rounding be told from a slip
            power_of_two = shown.value & -shown.value  # the largest that divides the width
            rounding = min(power_of_two, COARSEST_ROUNDING)
        return abs(shown.value - width) < rounding or (shown.is_gated and 1 / GATED <= shown.value / width <= GATED)
    if isinstance(asked, float):
        return shown.value is not None and math.isclose(shown.value, asked, rel_tol=ROUNDED)
    return shown.value == asked


def judged_alone(option, builds):
    """Yield the findings of one option at several values, and return whether the blocks were seen to follow it."""
    alone = options.tried_alone(option, builds)
    if alone.crash:
        seen = f"With `{option.name}={not option.value}`: {alone.crash}"
        yield finding(seen, "Both values of a flag must work.", alone.crash.location, case=alone.crash.case)
    # One that takes no other value is still held to the one that it has, if it can only mean the blocks.
    if not alone.trials and option.is_sure:
        alone = replace(alone, trials=((option.value, builds.model),))
    missed = []
    for value, trial in alone.trials:
        missed += misses(option, value, trial, may_round=True)
    if not missed:
        for value, trial in alone.trials:
            if option.asks_for(value) is not None and options.shown(option.sets, trial):
                return True
        return False

    in_the_blocks = [miss for miss in missed if miss.shown.is_main]
    if in_the_blocks and is_excused(option, alone, missed):
        return False
    at_a_usual_value = misses(option, *alone.usual) if alone.usual else []  # which makes a plainer message
    value, trial, shown = (at_a_usual_value or in_the_blocks or missed)[0]
    known = {found.clause for found in builds.model.deviations}
    for found in trial.deviations:
        if found.clause not in known and found.location == shown.location:  # which keeps it from showing the value
            seen = f"With `{option.name}={literal(value)}`: {found.seen}"
            yield finding(seen, found.expected, found.location, case=trial.built.call, follows=(found.clause,))
            return False
    seen = f"With `{option.name}={literal(value)}`, {shown.words(option.sets)}."
    hint = PASS_ON if shown.is_main else "Pass it on to this norm too, unless that is meant to differ."
    argument = (option.name, repr(value))
    yield finding(seen, hint, shown.location, case=trial.built.call, argument=argument, only_warns=not shown.is_main)
    return False


def is_excused(option, alone, missed):
    """Tell whether there is a sound reason why the blocks do not show what an option asks for."""
    if gives_way_to_a_given_switch(option, alone):
        return True
    if alone.moves_the_blocks:
        return (
            may_mean_one_stage_or_an_unread_part(alone)
            or falls_back_on_unknown_names(option, missed)
            or may_be_another_width(option)
        )
    return (
        acts_outside_the_blocks(option, alone)
        or option.may_be_unused
        or alone.takes_other_names
        or alone.acts_beside_another
    )


def gives_way_to_a_given_switch(option, alone):
    """Tell whether the blocks follow the option once a flag or a choice that the user has given is changed."""
    for trials in alone.without_given_switches():
        with suppress(Unverified):
            if all(options.shown(option.sets, trial) and not misses(option, value, trial) for value, trial in trials):
                return True
    return False


def may_mean_one_stage_or_an_unread_part(alone):
    """Tell whether the model has more than one stack of blocks, or a part that was not read."""
    parts = alone.builds.model.recovery
    if parts.opaque:
        return True
    return parts.is_whole and not parts.is_one_stack


def falls_back_on_unknown_names(option, missed):
    """Tell whether it follows its own name and some others. One that it does not know may give any activation."""
    values = [miss.value for miss in missed]
    if not isinstance(option.value, str) or option.value in values:
        return False
    return len(set(values)) < len(option.others)


def may_be_another_width(option):
    """Tell whether the option's name leaves it open that it is the width of something else than the MLP."""
    return option.sets is Sets.HIDDEN and not settled(option.path)


def acts_outside_the_blocks(option, alone):
    """Tell whether the option changes something, and need not mean the blocks that were read."""
    must_mean_the_blocks = option.is_sure and not may_mean_one_stage_or_an_unread_part(alone)
    return not must_mean_the_blocks and alone.changes_anything


def misplaced(option, drops, on_weights, parts):
    """Say how a rate's masks are out of place, or return None. `on_weights` tells whether any reaches the weights."""
    sites = drops.sites
    by_sample = [mask.by_sample for mask in drops.masks]
    if option.sets is Sets.DROP_PATH and not any(by_sample):
        return "drops single elements, and not the whole branch of a sample"
    if option.sets is Sets.DROPOUT and all(by_sample) and parts.is_whole:
        return "drops whole branches, as stochastic depth does, and not single elements"
    # Some models have it on the attention's output instead.
    if option.is_of_attention and rates.WEIGHTS not in sites and (on_weights or "attention" not in sites):
        return "does not reach the attention weights"
    if option.is_beside_attention and sites == {rates.WEIGHTS}:
        return "reaches the attention weights alone"
    blocks = {mask.block for mask in drops.masks} - {None}
    first = 1 if drops.rises else 0  # a rate that rises may start from 0
    lacking = set(range(first, drops.blocks)) - blocks
    if blocks and lacking and parts.is_one_stack:
        return f"reaches some blocks, but not block {min(lacking)}"
    return None


def may_be_idle(option, drops, parts, builds):
    """Tell whether there is a sound reason why a rate brings about no mask."""
    # A backbone may share its config with a classifier.
    is_for_an_absent_head = option.is_of_head and not options.ends_in_a_linear_head(parts)
    if drops.has_other_randomness or option.may_be_unused or is_for_an_absent_head:
        return True
    return rates.is_switched_off(option, builds)


def due_site(option):
    """Return the place in the first block at which a rate's mask is most likely to belong."""
    if option.is_of_attention:
        return "blocks.0.attn"
    if option.sets is Sets.DROP_PATH:
        return "blocks.0.mlp_residual"
    return "blocks.0.mlp"


def miswired_heads(fault):
    """Return what was seen of heads that do not stay within a token, and what to do."""
    match fault.how:
        case faults.Heads.SLICED_INPUT:
            seen = "Each head projects only its own slice of the token."
            return seen, "q, k and v are projections of the whole token; split afterwards."
        case faults.Heads.SPLIT_ACROSS_TOKENS:
            seen = "Heads are split across tokens: one head holds features of some tokens and others' of the rest."
            return seen, SPLIT
        case faults.Heads.VALUES_OF_OTHER_TOKENS:
            seen = "The attention weights meet the values of other tokens than the keys that they were made from."
            return seen, SPLIT
        case faults.Heads.VALUES_OF_OTHER_HEADS:
            seen = "Heads that share their keys have other values, so keys and values of different heads are paired."
            return seen, "Repeat the keys and the values in the same way."
        case faults.Heads.POOLED:
            return "The heads are summed or averaged.", "Put them side by side: [B, T, heads * d]."
        case faults.Heads.MERGED_ACROSS_TOKENS:
            seen = f"Heads are merged across tokens: the next layer reads {fault.next_reads}."
            return seen, "Move the heads back behind the tokens before merging: x.transpose(1, 2).reshape(B, T, D)."


def misshapen_window(fault):
    """Return what was seen of a window that is no tile of the grid, and what to do."""
    match fault.how:
        case faults.Window.CUT_INTO_NO_RECTANGLE:
            grid = size_in_words(fault.grid)
            return f"The window of the patch at {fault.patch} is no rectangle of the {grid} grid.", CUT
        case faults.Window.MASKED_INTO_NO_RECTANGLE:
            return f"The patches that the one at {fault.patch} attends to are no rectangle.", CUT
        case faults.Window.MASK_OF_OTHER_WINDOWS:
            seen = f"The mask does not fit the windows: it hides patches from the one at {fault.patch}."
            return seen, "Cut the mask into windows just as the tokens are, and in the same order."
        case faults.Window.MASKED_WHERE_NO_EDGE_RUNS:
            seen = f"The mask parts the patch at {fault.patch} from its neighbours, where no edge runs."
            return seen, "Mask only where the shift has brought opposite edges together."
        case faults.Window.ACROSS_AN_EDGE:
            seen = f"The patch at {fault.patch} attends to the one at {fault.far_patch}, across a gap or an edge."
            return seen, "Pad first and shift then, and mask the pairs that the shift has brought together."


def wrong_sum(fault):
    """Return what was seen where a branch joins the stream by anything but a weighted sum of the two."""
    match fault.how:
        case faults.Sum.MULTIPLIED:
            return "The branch and the stream are multiplied, not added."
        case faults.Sum.OLDER_IN_PLACE_OF_STREAM:
            return "The branch is added to an older tensor than the stream that it read."
        case faults.Sum.OLDER_AS_WELL:
            return "An older tensor is added to the stream as well as the branch."
        case faults.Sum.NORMED_AS_WELL:
            return "There are two skip connections: the branch adds its normed input, and the block adds the stream."
        case faults.Sum.STREAM_SCALED:
            return "The stream is scaled, feature by feature, on its way to the sum. LayerScale belongs on the branch."
        case faults.Sum.STREAM_PERMUTED:
            return "The branch's result is added to other tokens or features than those that it was made from."
        case faults.Sum.STREAM_CHANGED:
            return "The stream is changed on its way to the sum."
        case faults.Sum.BRANCH_TWICE:
            return "One branch is computed twice, and added twice."


def wrong_mlp(fault):
    """Return what was seen of an MLP that has other layers than it should, and what to do."""
    match fault.how:
        case faults.Layers.SINGLE_LAYER:
            return "The MLP has a single linear layer.", "Expected linear, non-linearity, linear."
        case faults.Layers.ACROSS_TOKENS:
            return "The MLP's second layer reads pieces of several tokens at once.", "An MLP acts on each token alone."
        case faults.Layers.HALVES_ADDED:
            return "The two halves of the gated MLP are added.", "Multiply them: activation(a) * b."
        case faults.Layers.ACTIVATION_TWICE:
            return f"The MLP applies {fault.activation} twice.", "Apply it once."
        case faults.Layers.ACTIVATION_LAST:
            seen = f"The branch's last linear layer is followed by {fault.activation}, which skews what it can add."
            return seen, "A branch ends with its linear layer."


def wrong_readout(fault):
    """Return what was seen of a readout that is no choice of tokens and no plain pooling, and what to do."""
    match fault:
        case faults.WrongReadout(how=faults.Output.PARTS_OF_TOKENS):
            return "The readout takes some features of many tokens, not whole tokens.", "Index the token axis: x[:, 0]."
        case faults.WrongReadout(how=faults.Output.WEIGHED_BY_PLACE):
            return "The pooling weighs patches by their place in the sequence.", "Use a plain mean."
        case faults.WrongReadout(how=faults.Output.SOFTMAX_ON_OTHER_AXIS):
            return "A softmax is applied to the logits, along another axis than the classes.", "Return the logits."
        case faults.WrongReadout(how=faults.Output.SCRAMBLED):
            seen = "The returned tokens are reshaped so that an axis runs over both tokens and features."
            return seen, "Transpose before reshaping."
        case faults.PartialPooling():
            seen = f"The {fault.pooling} covers {fault.covered} of the {fault.patches} patch tokens."
            return seen, f"Pool all the patches; this model has {fault.prefix} other tokens."
        case faults.UnscaledMean():
            ending = ": it is a sum." if fault.weight == 1 else "."
            seen = f"The weights of the pooling sum to {fault.total:.4g}{ending}"
            return seen, "Divide by the number of tokens that are pooled."
        case faults.SummedHeads():
            weights = ", ".join(f"{weight:.4g}" for weight in fault.weights)
            return f"The heads are added with weights {weights}.", "Average them: (a + b) / 2."


def wrong_norm(fault):
    """Return what was seen of a norm that takes other statistics than those of one token, and what to do."""
    norm = f"The norm {fault.place.value}"
    hint = "A norm takes its mean and variance over the features of one token."
    match fault.statistics:
        case faults.Statistics.OF_THE_BATCH:
            return f"{norm} is a batch norm, whose statistics come from other images.", f"{hint} Use LayerNorm."
        case faults.Statistics.ACROSS_TOKENS:
            return f"{norm} takes its statistics across tokens.", hint
        case faults.Statistics.ACROSS_HEADS:
            return f"{norm} takes its statistics across heads.", "Normalise the features of one head."
        case faults.Statistics.KEEP_THE_SCALE:
            return f"{norm} does not remove the scale of its input.", "Divide by the square root of the variance."
