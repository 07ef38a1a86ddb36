"""Structure: the parts of a block and of the head, and how they are joined."""

import math
import re
from contextlib import suppress
from itertools import combinations

import torch

from vitspec.implementations.arguments.blueprint import literal
from vitspec.implementations.arguments.options import RATES, Sets
from vitspec.measuring import rates
from vitspec.measuring.fingerprint import changes
from vitspec.measuring.options import acts_alike, circumstances, shown
from vitspec.outcome import Crash, NotApplicable, Unverified
from vitspec.recovery.facts import site_of
from vitspec.recovery.measurements import (
    Block,
    BranchNorm,
    BranchSum,
    FinalNorm,
    Mlp,
    Norm,
    Pooled,
    Projections,
    Readout,
)
from vitspec.recovery.views import NEARLY
from vitspec.reference.parts import ActivationSpec, DenseSpec, PoolSpec, walk
from vitspec.rules import clause, finding

SUM = "Expected x = x + branch(norm(x))."
PRE_NORM = "A ViT is pre-norm: x = x + branch(norm(x))."
BLOCK = "A block is attention, then an MLP."
PASS_ON = "Pass the argument on to every block, or remove it."
WIDE_MLP = 3870  # several of any multiple that a width is rounded to
COARSEST_ROUNDING = 512
GATED_SHARE = 0.3  # of the asked width. A gated MLP takes 2/3 or a half of it, or both


@clause("structure.heads")
def test_heads(parts):
    """q, k and v are separate projections of the whole token, and heads split and merge within a token.

    A reshape without its transpose deals one token's features out to other tokens, and no shape shows it.
    """
    yield from parts.violations("structure.heads")
    for made in parts.of(Projections):
        for (first, ours), (second, theirs) in combinations(made.rows.items(), 2):
            if torch.isin(ours, theirs).any():
                seen = f"The {second} are made with the same weights as the {first}."
                yield made.finding(seen, "q, k and v each need a projection of their own.", made.reused_at)
        if any(len(rows.unique()) < len(rows) for rows in made.rows.values()):
            yield made.finding("Several heads have the same weights.", "Give each head its own projection.")
    return "q, k and v are separate, and heads stay within a token."


@clause("structure.residual")
def test_residual(parts):
    """Each branch is added once, at weight 1 or a learned one, to the untouched stream.

    The identity path is what lets a deep stack train. A shallow model hides its loss.
    """
    yield from parts.violations("structure.residual")
    for total in parts.of(BranchSum):
        if total.skip_weight == 0:
            yield total.finding(f"The {total.branch} replaces the stream: there is no skip connection.", SUM)
        elif total.adds_to_norm:
            seen = f"The {total.branch} is added to the normalised stream, not to the stream itself."
            yield total.finding(seen, f"{SUM} Do not overwrite x with norm(x).", origin=total.normalised_at)
        elif abs(total.skip_weight - 1) > NEARLY:
            twice = ", as if it were added twice" if abs(total.skip_weight - 2) < NEARLY else ""
            yield total.finding(
                f"Around the {total.branch}, the stream has weight {total.skip_weight:.4g}{twice}.", SUM
            )
        if abs(total.branch_weight - 1) > NEARLY:
            seen = f"The {total.branch} is added with weight {total.branch_weight:.4g}, not 1."
            yield total.finding(seen, SUM, constant=total.branch_weight)
    return "Each branch is added once to the untouched stream."


@clause("structure.norm")
def test_norm(parts):
    """Each branch starts with a norm over one token's features.

    A norm after the sum, or over tokens or the batch, is another architecture: it trains differently, and pre-norm
    weights mean nothing in it.
    """
    yield from parts.violations("structure.norm")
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
    return "Each branch starts with a norm over one token."


@clause("structure.norm")
def test_layer_norm(parts):
    """A LayerNorm divides by sqrt(variance + eps), where the variance divides by D."""
    for norm in parts.of(Norm):
        if norm.spec.unbiased:
            seen = "The norm divides the variance by D - 1, which is the default of torch.var and torch.std."
            yield norm.finding(seen, "LayerNorm divides by D. Pass correction=0.")
        if norm.spec.eps_outside and norm.spec.kind == "layer":
            seen = "The norm adds eps to the standard deviation."
            yield norm.finding(seen, "LayerNorm adds it to the variance: sqrt(var + eps).")


@clause("structure.mlp")
def test_mlp(parts):
    """The MLP is a linear layer, one known non-linearity or gate, and a linear layer.

    Without the non-linearity the two layers are one. With a mistyped constant, no other library can run the
    weights.
    """
    yield from parts.violations("structure.mlp")
    for mlp in parts.of(Mlp):
        if mlp.activation.name == "identity":
            seen = "There is no non-linearity between the MLP's two layers" + (
                "." if mlp.gated else ", so they act as one."
            )
            yield mlp.finding(seen, "Apply GELU, or another activation, to the first layer's output.")
    return " ".join(dict.fromkeys(f"Linear, {mlp.activation.name}, linear." for mlp in parts.of(Mlp)))


@clause("structure.mlp")
def test_block(parts):
    """An MLP follows each attention."""
    for block in parts.of(Block):
        if block.after_attention == "attention":
            yield block.finding("Attention follows attention, with no MLP between.", BLOCK)
        elif block.after_attention != "mlp":
            yield block.finding("No MLP follows this attention.", BLOCK)


@clause("structure.readout")
def test_pooling(parts):
    """The head reads the class token, or a known pooling of all the patches.

    An index that is off by one reads a patch.
    """
    yield from parts.violations("structure.readout")
    for pooled in parts.of(Pooled):
        hint = (
            "Read the class token where it was put."
            if pooled.prefix
            else "There is no class token, so pool the patches."
        )
        for patch in (token - pooled.prefix for token in pooled.tokens if token >= pooled.prefix):
            yield pooled.finding(f"The head reads patch {patch} as if it were a class token.", hint)


@clause("structure.readout", once=True)
def test_registers_in_the_mean(model, parts):
    """A mean may take in the prefix tokens. With several, some are likely registers, so the report says so."""
    for spec in (spec for part in parts.parts for spec in walk(part.spec) if isinstance(spec, PoolSpec)):
        for pooling in (one for one in spec.parts if one.how == "mean" and one.patches and len(one.tokens) > 1):
            count = len(pooling.tokens)
            model.notes.append(f"The mean takes in {count} tokens that are no patches. Registers are usually left out.")


@clause("structure.readout")
def test_logits(parts):
    """The model returns logits, log-probabilities or features.

    A softmax before the loss's own flattens the gradients.
    """
    for readout in parts.of(Readout):
        dense = [number for number, step in enumerate(readout.steps) if isinstance(step, DenseSpec)]
        last = list(zip(readout.steps, readout.lines, strict=True))[dense[-1] + 1 if dense else 0 :]
        for step, line in ((step, line) for step, line in last if isinstance(step, ActivationSpec)):
            is_log_probability = step.name == "log_softmax" and len(last) == 1
            is_pooler = step.name == "tanh" and dense and readout.may_be_features  # BERT's: a linear layer and tanh
            if not (is_log_probability or is_pooler):
                what = "probabilities" if step.name == "softmax" else f"logits that have gone through {step.name}"
                hint = "Return the logits: cross-entropy applies its own softmax."
                yield readout.finding(f"The model returns {what}.", hint, line)
    return "Every output is a known readout of the last block."


@clause("structure.final-norm")
def test_final_norm(parts):
    """A norm *should* stand between the last block and the head.

    In a pre-norm model nothing else bounds the stream, which grows with depth.
    """
    if not (norm := parts.one(FinalNorm)).found:
        seen = "No norm stands between the last block and the head."
        yield norm.finding(seen, "Nothing else bounds a pre-norm stream. Add a LayerNorm.")
    return "A norm follows the last block."


@clause("structure.options")
def test_options(model, parts, builds):
    """An MLP width or ratio, a bias flag, eps, an activation, a norm or LayerScale's start changes every block as it says.

    An argument that is accepted and ignored makes an ablation train the same model twice. All are changed at once,
    and any that then falls short is tried again alone.
    """
    model.require_vit()
    options = [one for one in builds.options if one.sets not in RATES]
    free = [one for one in options if one.others and not one.is_fixed]
    try:
        # A ratio gives way to a width, and eps to a norm of the caller's.
        together = builds.changed({one.path: one.others[0] for one in free if one.sets is not Sets.NORM})
        if parts.architecture:
            together.recovery.require_read()
    except (Crash, Unverified):
        together = None
    for option in options:
        is_together = together and option.sets is not Sets.NORM
        if misses(option, option.value, model) or (
            option in free and not (is_together and follows(option, option.others[0], together, model))
        ):
            yield from judged_alone(option, builds)
    parts.require_read()
    if not options:
        raise NotApplicable("No argument has a plain meaning.")
    return f"{', '.join(one.name for one in options)} change every block as they say."


@clause("structure.options")
def test_rates(model, parts, builds):
    """A dropout or drop-path rate brings about masks of its own kind, and if in one block then in all.

    It need not reach every site that could have one, and it may rise from 0.
    """
    model.require_vit()
    found = builds.study(rates.drops_by_rate)
    for option, drops in found.items():
        masks, name = drops.masks, option.name.lower()
        is_path, is_attentions = option.sets is Sets.DROP_PATH, bool(re.search("att(n|ention|_)", name))
        site = "blocks.0.attn" if is_attentions else "blocks.0.mlp_residual" if is_path else "blocks.0.mlp"
        sites, blocks = {mask.site for mask in masks}, {mask.block for mask in masks} - {None}
        others_sites = {mask.site for other, theirs in found.items() if other is not option for mask in theirs.masks}
        seen = None
        if not masks:
            if not (
                drops.has_other_randomness
                or option.may_be_unused
                or needs_a_head(name, parts)
                or is_switched_off(option, builds)
            ):
                seen = "changes nothing in train mode"
        elif is_path and not any(mask.by_sample for mask in masks):
            seen = "drops single elements, and not the whole branch of a sample"
        elif not is_path and all(mask.by_sample for mask in masks) and parts.architecture:
            seen = "drops whole branches, as stochastic depth does, and not single elements"
        elif (
            is_attentions
            and "attention weights" not in sites
            and ("attention" not in sites or "attention weights" in others_sites)
            and not re.search("out|proj", name)
        ):
            seen = "does not reach the attention weights"
        elif sites == {"attention weights"} and re.search("proj|mlp|ff|hidden|resid|emb|pos", name):
            seen = "reaches the attention weights alone"
        elif (
            blocks
            and parts.architecture
            and (lacking := set(range(drops.blocks)) - blocks - ({0} if drops.rises else set()))
        ):
            seen = f"reaches some blocks, but not block {min(lacking)}"
        if seen:
            location = masks[0].location if masks else site_of(site, parts.sites) or model.location
            argument = (option.name, repr(rates.RATE))
            yield finding(
                f"`{option.name}={rates.RATE}` {seen}.", PASS_ON, location, case=drops.case, argument=argument
            )
    parts.require_read()
    if not found:
        raise NotApplicable("No argument is a rate.")
    return f"{', '.join(one.name for one in found)} bring about masks."


@clause("structure.locked")
def test_locked(model):
    """The architecture is the one in the lock file, where there is one.

    Released checkpoints still load after a change of eps, GELU flavour or pooling, and then compute something else.
    """
    if model.settings.locked is None:
        raise NotApplicable("There is no lock for this implementation.")
    hint = "Released checkpoints would load, and compute something else. If that is meant, run `vitspec lock` again."
    for seen, location in changes(model, model.settings.locked):
        yield finding(seen, hint, location)
    return "The architecture is the one in the lock."


def misses(option, value, model):
    """What the model shows that is not what `value` asks for."""
    asked = option.asks_for(value)
    found = [] if asked is None else shown(option.sets, model)
    if option.sets is Sets.LAYER_SCALE and any(all(one.value is not None for one in found[n::2]) for n in (0, 1)):
        found = [one for one in found if one.value is not None]  # it may be on one kind of branch alone
    return [one for one in found if not is_as_asked(option, asked, one)]


def is_as_asked(option, asked, one):
    if option.sets in (Sets.HIDDEN, Sets.RATIO):
        width = asked * (one.width if option.sets is Sets.RATIO else 1)
        # Only on a wide MLP can rounding be told from a slip. It is to a multiple of a power of two.
        rounding = min(one.value & -one.value, COARSEST_ROUNDING) if width > WIDE_MLP / 2 else 1
        return abs(one.value - width) < rounding or (
            one.is_gated and GATED_SHARE * width <= one.value <= width + rounding
        )
    if isinstance(asked, float):
        return one.value is not None and math.isclose(one.value, asked, rel_tol=1e-2)
    return one.value == asked


def follows(option, value, changed, model):
    """Whether `changed` shows `value` everywhere. A gated MLP may rescale its width, but that must then move."""
    before, after = ([one.value for one in shown(option.sets, each) if one.is_gated] for each in (model, changed))
    is_stuck = option.sets in (Sets.HIDDEN, Sets.RATIO) and any(a == b for a, b in zip(before, after, strict=False))
    return not is_stuck and not misses(option, value, changed)


def judged_alone(option, builds):
    model, values = builds.model, option.others
    if option.sets in (Sets.HIDDEN, Sets.RATIO):
        values = (wide_mlp(option, builds),)
    trials = []
    for value in values:
        try:
            trial = builds.changed({option.path: value})
            trial.as_built(model.batch)
            trials.append((value, trial, misses(option, value, trial)))
        except Crash as crash:
            # Any other value is a guess at what the argument takes.
            if isinstance(value, bool) and not crash.is_refusal:
                yield finding(
                    f"With `{option.name}={value}`: {crash}",
                    "Both values of a flag must work.",
                    crash.location,
                    case=crash.case,
                )
    if not trials:
        model.notes.append(f"`{option.name}` takes none of the values that were tried, so it was not checked.")
        return
    if option.sets not in (Sets.HIDDEN, Sets.RATIO):  # a narrow MLP may be rounded to anything
        trials.insert(0, (option.value, model, misses(option, option.value, model)))
    missed = [(value, trial, found) for value, trial, found in trials if found]
    if not missed or is_excused(option, trials, builds):
        return
    if option.sets in (Sets.HIDDEN, Sets.RATIO):  # a usual value says it more plainly, if it shows the same
        with suppress(Crash, Unverified):
            usual = builds.changed({option.path: option.others[0]})
            missed = (
                [(option.others[0], usual, found)] if (found := misses(option, option.others[0], usual)) else missed
            )
    value, trial, found = min(missed, key=lambda each: not any(one.is_main for one in each[2]))
    first, *_ = [one for one in found if one.is_main] or found
    has = f"{first.value:.4g}" if isinstance(first.value, float) else first.value or "absent"
    seen = f"With `{option.name}={literal(value)}`, the {option.sets.value} of {first.where} is {has}."
    if isinstance(value, bool):
        seen = f"With `{option.name}={value}`, {first.where} has {'a' if first.value else 'no'} {option.sets.value}."
    elif option.sets is Sets.RATIO:
        seen = f"With `{option.name}={value}`, {first.where} is {first.value} wide, {first.value / first.width:.4g} times the stream."
    hint = PASS_ON if first.is_main else "Pass it on to this norm too, unless that is meant to differ."
    yield finding(
        seen,
        hint,
        first.location,
        case=trial.built.call,
        argument=(option.name, repr(value)),
        only_warns=not first.is_main,
    )


def wide_mlp(option, builds):
    if option.sets is Sets.HIDDEN:
        return WIDE_MLP + 10
    width = next((one.width for one in shown(option.sets, builds.model)), WIDE_MLP)
    whole = WIDE_MLP // width | 1
    return whole if isinstance(option.others[0], int) else whole + 0.9


def is_excused(option, trials, builds):
    """An option may mean another part of the model, give way to another argument, or take a list of its own names."""
    model = builds.model
    others = [trial for _, trial, _ in trials if trial is not model]
    own = [one.value for one in shown(option.sets, model) if one.is_main]
    if any([one.value for one in shown(option.sets, trial) if one.is_main] != own for trial in others):
        is_named = isinstance(option.value, str) and not misses(option, option.value, model)
        return bool(model.recovery.opaque) or (
            is_named and any(not found for _, trial, found in trials if trial is not model)
        )
    if not any(one.is_main for _, _, found in trials for one in found):
        return False
    if (model.recovery.opaque or not option.is_sure) and not all(acts_alike(model, trial) for trial in others):
        return True
    if option.may_be_unused or (isinstance(option.value, str) and takes_other_names(option, builds)):
        return True
    value = trials[-1][0]
    for beside in circumstances(option, builds):
        with suppress(Crash, Unverified):
            before, after = (builds.changed(beside | {option.path: one}) for one in (option.value, value))
            if [one.value for one in shown(option.sets, before)] != [one.value for one in shown(option.sets, after)]:
                return True
    return (
        option.sets is Sets.ACTIVATION
        and builds.takes_its_mlp
        and any(one.is_gated for one in shown(option.sets, model))
    )


def takes_other_names(option, builds):
    for path, value in builds.switches:
        with suppress(Crash, Unverified):
            if path == option.path and not acts_alike(builds.model, builds.changed({path: value})):
                return True
    return False


def needs_a_head(name, parts):
    """A backbone may share its config with a classifier."""
    has_head = any(isinstance(step, DenseSpec) for readout in parts.measured(Readout) for step in readout.steps[-1:])
    return re.search("head|classifier|fc|final", name) and not has_head


def is_switched_off(option, builds):
    """Whether the rate acts beside a flag that speaks of dropout, or that adds layers. A choice of kernel is neither."""
    for path, value in builds.switches:
        with suppress(Crash):
            adds = builds.changed({path: value}).contents.tensors.keys() - builds.model.contents.tensors.keys()
            if adds or re.search("drop|stochastic", path[-1].lower()):
                drops = rates.drops_of(option, builds, {path: value})
                if drops and drops.masks:
                    return True
    return False
