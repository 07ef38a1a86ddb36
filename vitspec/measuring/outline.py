"""Take what `--vit-like` compares from a model: its facts without names, its lines and its sizes."""

from collections.abc import Iterator

from vitspec.checkpoints.loading import saved_names
from vitspec.implementations.following import MeasuredSizes, SizeKind
from vitspec.measuring.case import ModelCase
from vitspec.measuring.core_matching import HeldCore
from vitspec.measuring.fingerprint import behaviour, table_signature
from vitspec.measuring.layer import Layer
from vitspec.measuring.likeness import Outline
from vitspec.recovery.facts import default_facts, facts_of, renumbered
from vitspec.recovery.part import ATTENTION
from vitspec.reference import parts as specs


def outline(model: ModelCase) -> Outline:
    """Return the model's outline. Raise Unverified unless every part was read, is a core or is accepted."""
    recovery = model.recovery
    recovery.require_read_but_for_cores()
    parts, sites = recovery.with_cores, dict(recovery.sites)
    if parts.is_whole:
        main, *others = parts.readouts
        # A result on the way to the main output is the same computation, whether or not it is returned.
        further = (steps for steps in others if steps != main[: len(steps)])
        parts, order = parts.with_readouts([main, *further]).in_usual_order()
        sites = renumbered(sites, order)
    facts = dict(facts_of(parts))
    defaults = default_facts(parts)
    for number, part in enumerate(part for part in recovery.accepted if part.nodes and not part.core):
        facts[f"accepted.{number}"] = behaviour(part)
        if part.location:
            sites[f"accepted.{number}"] = part.location
    facts.update(_fixed_tables(model))
    subject = "a whole model"
    if model.built.access.harness:
        layer = Layer(recovery, model.built.access.harness)
        subject, facts = layer.words(), dict(layer.own_facts(facts))
    sizes, extents = _sizes(model)
    cores = {path: _held(core, model) for path, core in parts.cores.items()}
    return Outline(model.built.call, subject, facts, defaults, sites, sizes, extents, frozenset(parts.branches), cores)


def _held(core: specs.CoreSpec, model: ModelCase) -> HeldCore:
    names, saved = HeldCore(core).program.names, saved_names(model.contents)
    trainable = model.contents.trainable
    untrained = {number: model.weights[name] for number, name in enumerate(names) if name not in trainable}
    return HeldCore(core, untrained, frozenset(number for number in untrained if names[number] in saved))


def _declared(model: ModelCase, size: str) -> int | None:
    """Return a size as its argument gives it, for a model whose cores do not show it."""
    declared = model.built.declared.get(size)
    return declared.value if declared and isinstance(declared.value, int) else None


def _fixed_tables(model: ModelCase) -> Iterator[tuple[str, float]]:
    """Yield a signature of the positions and angles that no training changes, saved in a checkpoint or not."""
    roles = model.recovery.weights
    for role, source in roles.items():
        is_table = role.endswith((".positions", ".rotary.cos", ".rotary.sin"))
        if is_table and source.names.isdisjoint(model.contents.trainable):
            prefix = roles["token_embed.prefix"].shape[0] if role == "token_embed.positions" else 0
            yield f"tables.{role}", table_signature(source.read(model.weights)[prefix:])


def _sizes(model: ModelCase) -> tuple[MeasuredSizes, dict[SizeKind, object]]:
    """Return the sizes at which to build another model like this one, and each kind of size in all its parts."""
    recovery, shape = model.recovery, model.built.input_shape
    found = list(specs.walk(tuple(part.spec for part in recovery.parts)))
    attentions = [spec for spec in found if isinstance(spec, specs.AttentionSpec)]
    widths = [part.start.stream.width for part in recovery.parts if part.kind == ATTENTION and part.start]
    patches = [spec.patch_size for spec in found if isinstance(spec, specs.PatchEmbedSpec)]
    patch = patches[0] if patches else ()
    hidden = [spec.hidden for spec in found if isinstance(spec, specs.MlpSpec)]
    classes = [spec.outputs for spec in found if isinstance(spec, specs.DenseSpec)][-1:]
    sizes = MeasuredSizes(
        image=(shape[1], shape[2]) if len(shape) == 3 else None,
        patch=(patch[0], patch[1]) if len(patch) == 2 else None,
        channels=shape[0],
        width=widths[0] if widths else None,
        heads=attentions[0].heads if attentions else _declared(model, "heads"),
        head_size=attentions[0].head_size if attentions else _declared(model, "head_size"),
        depth=len(widths),
        hidden=hidden[0] if hidden else None,
        classes=classes[0] if classes else None,
    )
    extents: dict[SizeKind, object] = {
        SizeKind.IMAGE: shape[1:],
        SizeKind.PATCH: patch,
        SizeKind.CHANNELS: shape[0],
        SizeKind.WIDTH: set(widths),
        SizeKind.HEADS: {spec.heads for spec in attentions},
        SizeKind.DEPTH: len(widths),
        SizeKind.MLP: set(hidden),
        SizeKind.CLASSES: classes,
        SizeKind.WINDOW: {spec.windows.size for spec in attentions if spec.windows},
        SizeKind.DECODER: (widths, [spec.heads for spec in attentions], hidden),
    }
    # Where one has no head or no windows, the two differ in more than a size.
    return sizes, {kind: extent for kind, extent in extents.items() if extent}
