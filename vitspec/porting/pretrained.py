"""`from_pretrained`: convert a model's weights to the plain `ViT`, and make that ready for fine-tuning."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.destinations import is_checkpoint_name
from vitspec.errors import VitspecError
from vitspec.frameworks.registry import is_model_file
from vitspec.implementations.finding.repositories import in_folder
from vitspec.locations import line_of
from vitspec.naming import folded
from vitspec.port_results import Difference, Effect, Refusal
from vitspec.porting.conversion import Port, port, verify
from vitspec.porting.fine_tuning import FineTuning
from vitspec.porting.host import only_a_layer
from vitspec.porting.messages import Request
from vitspec.porting.reproducing import check_reproducible
from vitspec.porting.sides import POSITIONS, Side, open_model, recovered
from vitspec.recovery.facts import renumbered
from vitspec.recovery.wording import variants
from vitspec.reference import parts as specs
from vitspec.reference.model import HEAD_ACTIVATIONS, ViT
from vitspec.reference.part_list import PartList
from vitspec.reference.parts.activation import Activation
from vitspec.reference.parts.norm import USUAL_EPS
from vitspec.reference.resampling import resampled
from vitspec.workers.progress import report

Arguments = dict[str, Any]  # of `ViT`

_HUB_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")  # owner/name, and maybe a revision
_NO_HEAD: Arguments = {"num_classes": 0, "representation_size": None}
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, approximate="tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}
_USE_TO_REFERENCE = (
    "`vitspec.to_reference` gives any recovered architecture as shape-checked layers, which can be trained too."
)


def named(model: str | os.PathLike[str]) -> str:
    """Return the `--impl` name for the first argument of `from_pretrained`.

    Those who know transformers' function of that name give it a repo or a folder. A folder gets its prefix, and a
    bare repo or a file of weights gets an error that says what to write.
    """
    name = os.fspath(model)
    path = Path(name)
    if path.is_file() and is_checkpoint_name(path) and not is_model_file(name):
        raise VitspecError(f"{name} holds only weights. Name the model that they are for, with weights={name!r}.")
    if _HUB_REPO.fullmatch(name) and not Path(path.parts[0]).exists():
        raise VitspecError(f'There is no file {name}. For a model on the Hugging Face Hub, write "hf:{name}".')
    if not (path / "config.json").is_file() or (path / "__init__.py").exists():
        return name
    is_of_timm = "architecture" in in_folder(name, name).config()
    return f"timm:local-dir:{name}" if is_of_timm else f"hf:{name}"


def pretrained_vit(request: Request, asked: Mapping[str, Any]) -> tuple[ViT, list[str]]:
    """Build a `ViT` with a model's weights, and return it with what its user should be warned of.

    `asked` has the arguments of `ViT` that are not to be the model's. The conversion is verified at the model's own
    size, where the two must agree. What was asked for is applied to the result, so a larger image costs nothing.
    """
    with open_model(request, "the model", report) as opened:
        if not (opened.origin or opened.borrowed):
            raise VitspecError(f"{request.name} comes with no weights. Give a checkpoint with weights=FILE.")
        unchecked = check_reproducible(opened, report)
        source = _in_usual_order(recovered(opened, report))
        _check_plain(source)
        own = _trunk_arguments(source.parts) | _head_arguments(source.parts)
        has_new_head = asked.get("num_classes", own["num_classes"]) != own["num_classes"]
        if has_new_head:
            own |= _NO_HEAD
        model = _built(request.name, own | dict(asked))
        ported = _verified_port(source, own)

    state = dict(ported.state)
    new_grid = source.parts.with_image_size(model.patch_embed.image_size).grid
    state[POSITIONS] = resampled(state[POSITIONS].double(), source.prefix_tokens, source.parts.grid, new_grid)
    if has_new_head:
        state.update(model.head.state_dict(prefix="head."))
    model.load_state_dict(state)
    return model.eval(), [*unchecked, *_warnings(source, ported, has_new_head)]


def _built(name: str, arguments: Arguments) -> ViT:
    try:
        return ViT(**arguments)
    except ValueError as error:
        raise VitspecError(f"Cannot build the ViT for {name}: {error}.") from None


def _verified_port(source: Side, arguments: Arguments) -> Port:
    """Convert the source's weights for a `ViT` with these arguments. Raise unless the two compute the same."""
    given = source.request.settings
    settings = Settings(arguments, time_limit=given.time_limit, memory_limit=given.memory_limit)
    request = Request("vitspec.reference.model:ViT", replace(settings, in_process=given.in_process))
    with open_model(request, "ViT", report, published=False) as opened:
        try:
            ported = port(source, recovered(opened, report), FineTuning(new_head=not arguments["num_classes"]))
        except Refusal as refusal:
            raise _inexpressible(source, refusal.obstacles, refusal.reasons) from None
        # `convert` only warns of these, since its user can change B. Here they would stay in the result.
        shifts = [difference for difference in ported.differences if difference.effect is Effect.SHIFT]
        if shifts:
            raise _inexpressible(source, shifts)
        verify(ported, ported.state)
    return ported


def _check_plain(source: Side) -> None:
    """Raise for a model of another family, since it has no sizes that `ViT` could be built with."""
    if source.is_layer:
        raise only_a_layer(source.request)
    whole = source.parts
    for path in whole.cores:
        raise _inexpressible(source, (), [f"Its `{path}` is of a design that is not known."])
    has_layout = any(block.before for block in whole.blocks) or any(
        attention.windows or attention.pooling or attention.pools_heads for attention in whole.attentions
    )
    has_tiles = isinstance(whole.embedding, specs.PatchEmbedSpec) and len(whole.image.grid) == 2
    if has_layout or not has_tiles or whole.token_embed.kept_patches or whole.class_blocks or not whole.blocks[0].mlp:
        told = "; ".join(variants(whole, source.roles, class_token_last=False))
        reason = f"ViT is one stage of blocks that attend to all the patches of an image. That model has: {told}."
        raise _inexpressible(source, (), [reason])


def _inexpressible(source: Side, obstacles: Sequence[Difference], reasons: Sequence[str] = ()) -> VitspecError:
    """Make the error for a model that `ViT` cannot be. It lists the obstacles, or the reasons if there are none."""
    lines = [f"ViT cannot express {source.request.name}."]
    for obstacle in obstacles:
        location = obstacle.places[0].in_a if obstacle.places else None
        lines.append(f"{obstacle.what}: {obstacle.a} there, {obstacle.b} in ViT.{line_of(location)}")
    if not obstacles:
        lines += reasons
    lines.append(_USE_TO_REFERENCE)
    return VitspecError("\n".join(lines))


def _trunk_arguments(whole: PartList) -> Arguments:
    """Read all arguments of `ViT` but the head's. The first block stands for all: the port tells if another differs."""
    first = whole.blocks[0]
    attention, mlp, norm = first.attn, first.mlp, first.attn_residual.norm
    assert isinstance(attention, specs.AttentionSpec) and isinstance(mlp, specs.MlpSpec)
    heads = attention.heads if whole.width % attention.heads == 0 else 1
    return {
        "image_size": whole.image.grid,
        "patch_size": whole.patch_size,
        "in_channels": whole.image.width,
        "embed_dim": whole.width,
        "depth": len(whole.blocks),
        "num_heads": heads,
        "mlp_ratio": (mlp.hidden + 0.5) / whole.width,  # Block rounds down, and the plain quotient may fall short
        "qkv_bias": any(attention.query_bias or attention.value_bias for attention in whole.attentions),
        "qk_scale": attention.scale,
        "act_layer": _ACTIVATIONS.get(mlp.activation.name, partial(Activation, mlp.activation)),
        "norm_eps": norm.eps if norm else USUAL_EPS,
        "pool": _pool_argument(whole),
        "num_registers": max(whole.prefix_tokens - 1, 0),
    }


def _pool_argument(whole: PartList) -> str:
    """Return "mean" if the first pooling of the readouts is a mean, and "token" in any other case."""
    for step in specs.walk(whole.readouts):
        if isinstance(step, specs.PoolSpec) and step.parts:
            return "mean" if step.parts[0].how == "mean" else "token"
    return "token"


def _head_arguments(whole: PartList) -> Arguments:
    """Read the arguments of `ViT` for the head of the main output. What a backbone pools beside its tokens is none."""
    steps = specs.walk(whole.readouts[0])
    layers = [step for step in steps if isinstance(step, specs.DenseSpec | specs.ActivationSpec)]
    match layers:
        case [specs.DenseSpec(hidden), specs.ActivationSpec(name), specs.DenseSpec(classes), *_] if (
            name in HEAD_ACTIVATIONS
        ):
            return {"num_classes": classes, "representation_size": hidden, "head_activation": name}
        case [specs.DenseSpec(whole.width), specs.ActivationSpec()] if len(whole.readouts) > 1:
            return _NO_HEAD
    widths = [layer.outputs for layer in layers if isinstance(layer, specs.DenseSpec)]
    return {"num_classes": widths[-1] if widths else 0}


def _in_usual_order(side: Side) -> Side:
    """Put the steps of the main readout in the order that `ViT` has, where that changes nothing.

    Picking one token and then normalising it, say, is the same as the other way round.
    """
    whole, order = side.parts.in_usual_order()
    return replace(side, parts=whole, roles=renumbered(side.roles, order), sites=renumbered(side.sites, order))


def _warnings(source: Side, ported: Port, has_new_head: bool) -> Iterator[str]:
    """Yield what the ViT leaves out of the source, and each required clause that both deviate under."""
    name = source.request.name
    yield from source.notes
    left_out = sorted(_tensors_with_a_role(source) - _tensors_with_a_role(ported.pair.a))
    if left_out and not has_new_head:
        yield f"ViT has no place for these tensors of {name}, which serve other outputs: {folded(left_out)}."
    for steps in ported.pair.b.tails.values():
        yield f"{name} ends with {specs.ChainSpec(steps).words()}, which the ViT leaves to its caller."
    first_by_clause = {}
    for finding in reversed(source.findings):
        if CLAUSES[finding.clause].must:
            first_by_clause[finding.clause] = finding
    for finding in first_by_clause.values():
        told = f"{finding.seen} The ViT computes the same.{line_of(finding.location)}"
        yield f"{name} deviates under {finding.clause}. {told}"


def _tensors_with_a_role(side: Side) -> set[str]:
    names: set[str] = set()
    for source in side.roles.values():
        names |= source.names
    return names
