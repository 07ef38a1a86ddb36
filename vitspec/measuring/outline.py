"""Take what `--vit-like` compares from a model: its facts without names, its lines and its sizes."""

from collections.abc import Iterator
from dataclasses import replace

from vitspec.implementations.following import SizeKind, Sizes
from vitspec.measuring.case import ModelCase
from vitspec.measuring.fingerprint import behaviour, table_signature
from vitspec.measuring.layer import Layer
from vitspec.measuring.likeness import Outline
from vitspec.recovery.facts import default_facts, flatten, part_facts, renumbered
from vitspec.recovery.part import ATTENTION
from vitspec.recovery.recovered import Recovery
from vitspec.reference import parts as specs


def outline(model: ModelCase) -> Outline:
    """Raises Unverified unless every part was read or is accepted."""
    recovery = model.recovery
    recovery.require_read()
    whole, sites = recovery.architecture, dict(recovery.sites)
    if whole:
        main, *others = whole.readouts
        # A result on the way to the main output is the same computation, whether or not it is returned.
        further = (steps for steps in others if steps != main[: len(steps)])
        whole, order = replace(whole, readouts=(main, *further)).in_usual_order()
        sites = renumbered(sites, order)
    facts = flatten(whole) if whole else part_facts(recovery.parts)
    accepted = {f"accepted.{number}": behaviour(part) for number, part in enumerate(recovery.accepted)}
    sites |= {f"accepted.{number}": part.location for number, part in enumerate(recovery.accepted) if part.location}
    defaults = default_facts(whole) if whole else part_facts(recovery.parts, defaults=True)
    facts = {**facts, **accepted, **dict(_fixed_tables(model))}
    subject = "a whole model"
    if harness := model.built.access.harness:
        layer = Layer(recovery, harness)
        subject, facts = layer.words(), layer.own_facts(facts)
    return Outline(model.built.call, subject, facts, defaults, sites, *_sizes(recovery, model.built.input_shape))


def _fixed_tables(model: ModelCase) -> Iterator[tuple[str, float]]:
    """Positions and angles that no training changes, whether or not a checkpoint carries them."""
    roles = model.recovery.weights
    for role, source in roles.items():
        if role.endswith((".positions", ".rotary.cos", ".rotary.sin")) and source.names.isdisjoint(
            model.contents.trainable
        ):
            prefix = roles["token_embed.prefix"].shape[0] if role == "token_embed.positions" else 0
            yield f"tables.{role}", table_signature(source.read(model.weights)[prefix:])


def _sizes(recovery: Recovery, shape: tuple[int, ...]) -> tuple[Sizes, dict[SizeKind, object]]:
    found = list(specs.walk(tuple(part.spec for part in recovery.parts)))
    attentions = [one for one in found if isinstance(one, specs.AttentionSpec)]
    widths = [part.start.stream.width for part in recovery.parts if part.kind == ATTENTION and part.start]
    patch = next((one.patch_size for one in found if isinstance(one, specs.PatchEmbedSpec)), ())
    hidden = [one.hidden for one in found if isinstance(one, specs.MlpSpec)]
    classes = [one.outputs for one in found if isinstance(one, specs.DenseSpec)][-1:]
    sizes = Sizes(
        image=(shape[1], shape[2]) if len(shape) == 3 else None,
        patch=(patch[0], patch[1]) if len(patch) == 2 else None,
        channels=shape[0],
        width=next(iter(widths), None),
        heads=attentions[0].heads if attentions else None,
        head_size=attentions[0].head_size if attentions else None,
        depth=len(widths),
        hidden=next(iter(hidden), None),
        classes=next(iter(classes), None),
    )
    extents: dict[SizeKind, object] = {
        SizeKind.IMAGE: shape[1:],
        SizeKind.PATCH: patch,
        SizeKind.CHANNELS: shape[0],
        SizeKind.WIDTH: set(widths),
        SizeKind.HEADS: {one.heads for one in attentions},
        SizeKind.DEPTH: len(widths),
        SizeKind.MLP: set(hidden),
        SizeKind.CLASSES: classes,
        SizeKind.WINDOW: {one.windows.size for one in attentions if one.windows},
        SizeKind.DECODER: (widths, [one.heads for one in attentions], hidden),
    }
    # Where one has no head or no windows, the two differ in more than a size.
    return sizes, {kind: extent for kind, extent in extents.items() if extent}
