"""An architecture in words: as flat facts, as a list of variants, and as one line."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from vitspec.recovery.sources import WeightMap
from vitspec.reference import architecture as specs
from vitspec.results import Facts, Location

_STEPS = {
    specs.NormSpec: "norm",
    specs.ActivationSpec: "activation",
    specs.PoolSpec: "pooling",
    specs.DenseSpec: "linear",
    specs.AttentionPoolSpec: "attention pooling",
    specs.ScorePoolSpec: "pooling by a learned score",
    specs.ResidualMlpSpec: "residual MLP",
    specs.AverageSpec: "average",
}
_ACTIVATIONS = {"gelu_tanh": "tanh GELU", "quick_gelu": "quick GELU", "relu": "ReLU", "silu": "SiLU", "gelu": "GELU"}
_GATES = {"silu": "SwiGLU", "gelu": "GEGLU"}
_USUAL_EPS = 1e-6
# Format 1 writes these fields at their defaults too. Any other is left out there, so that it changes no model's facts.
_ALWAYS_WRITTEN = """
    gain bias unbiased eps_outside pixel_affine norm_before norm_after query_bias key_bias value_bias query_norm
    key_norm rotary relative_bias masked inner_norm projection projection_bias gated first_bias gate_bias second_bias
    placement layer_scale skip_weight branch_weight query_projection skips
""".split()  # noqa: SIM905
_DIGITS = 6  # finer differences come from constants made in float32


def flatten(architecture: specs.Architecture) -> Facts:
    """`norm_eps` and `activation` repeat the first block's, for a quick look."""
    first = architecture.blocks[0]
    norms = [spec for spec in walk(architecture.blocks) if isinstance(spec, specs.NormSpec)]
    norm = first.attn_residual.norm or next(iter(norms), None)
    summary: Facts = {"depth": len(architecture.blocks), "activation": first.mlp.activation.name}
    return {**summary, **({"norm_eps": norm.eps} if norm else {}), **dict(_flat("", architecture))}


def default_facts(architecture: specs.Architecture) -> Facts:
    """What each key of this architecture stands for in a lock that lacks it."""
    return dict(_flat("", architecture, defaults=True))


def site_of(key: str, sites: Mapping[str, Location]) -> Location | None:
    """The line behind a fact: that of the most specific part that it belongs to."""
    for ours, theirs in (
        ("norm_before", "before"),
        ("norm_after", "after"),
        ("query_norm", "after_query.heads.norm"),
        ("key_norm", "after_key.heads.norm"),
        ("layer_scale", "scale"),
    ):
        key = key.replace(ours, theirs)
    parts = key.split(".")
    return next((sites[name] for n in range(len(parts), 0, -1) if (name := ".".join(parts[:n])) in sites), None)


def walk(spec: Any) -> Iterator[Any]:
    if is_dataclass(spec):
        yield spec
    for inner in spec if isinstance(spec, tuple) else vars(spec).values() if is_dataclass(spec) else ():
        yield from walk(inner)


def headline(architecture: specs.Architecture) -> str:
    block = architecture.blocks[0]
    image, patch = ("x".join(map(str, size)) for size in (architecture.image_size, architecture.patch_size))
    return (
        f"{architecture.channels}x{image} images, {patch} patches, {architecture.tokens} tokens of width "
        f"{architecture.width}, {len(architecture.blocks)} blocks of {block.attn.heads}x{block.attn.head_size} "
        f"attention and MLP {block.mlp.hidden}, then {_chain(architecture.readouts[0]) or 'the tokens as they are'}"
    )


def variants(architecture: specs.Architecture, roles: WeightMap, class_token_last: bool) -> tuple[str, ...]:
    """Each choice in which the model differs from the plain reference."""
    names = [*_embedding_variants(architecture, roles, class_token_last)]
    for spec in walk(architecture):
        names += _part_variants(spec, architecture)
    if len(set(architecture.blocks)) > 1:
        names.append("options that differ from block to block")
    gains = (source for role, source in roles.items() if "norm" in role or "readouts" in role)
    if any(source.pieces and source.fixed is not None and (source.fixed == 1).all() for source in gains):
        names.append("gain stored as 1+g")
    return tuple(dict.fromkeys([*names, *_readout_variants(architecture)]))


def role_in_words(role: str) -> str:
    for ours, words in (
        ("patch_embed.proj", "patch projection"),
        ("token_embed.prefix", "class and other prefix tokens"),
        ("token_embed.positions", "position table"),
        ("attn_residual.norm", "attention norm"),
        ("mlp_residual.norm", "MLP norm"),
        ("_residual.scale", " LayerScale"),
        ("attn.proj", "attention output"),
        ("attn.logit_bias", "relative position bias"),
        ("attn.after_query.heads", "query"),
        ("attn.after_key.heads", "key"),
        ("attn.", ""),
        ("blocks", "block"),
        ("readouts.0.", "readout step "),
    ):
        role = role.replace(ours, words)
    return role.replace(".", " ").replace("_", " ")


def _flat(path: str, item: Any, defaults: bool = False) -> Iterator[tuple[str, Any]]:
    def under(name: object) -> str:
        return f"{path}.{name}".lstrip(".")

    if defaults and is_dataclass(item) and not isinstance(item, specs.ActivationSpec | specs.PoolSpec):
        for one in fields(item):
            key = under(one.metadata.get("key", one.name))
            yield from () if one.default is MISSING else _flat(key, one.default)
            yield from _flat(key, getattr(item, one.name), defaults)
    elif defaults:
        for number, inner in enumerate(item) if isinstance(item, tuple) else ():
            yield from _flat(under(number), inner, defaults)
    elif isinstance(item, specs.ActivationSpec):
        yield path, item.name
    elif isinstance(item, specs.PoolSpec):
        yield path, _pooling(item)
    elif is_dataclass(item):
        for one in fields(item):
            key, value = one.metadata.get("key", one.name), getattr(item, one.name)
            if key in _ALWAYS_WRITTEN or value != one.default:
                yield from _flat(under(key), value)
    elif isinstance(item, tuple) and item and isinstance(item[0], int):
        yield path, "x".join(map(str, item))
    elif isinstance(item, tuple):
        for number, inner in enumerate(item):
            if type(inner) in _STEPS:
                yield f"{under(number)}.step", _STEPS[type(inner)]
            yield from _flat(
                f"{under(number)}.is" if isinstance(inner, specs.ActivationSpec | specs.PoolSpec) else under(number),
                inner,
            )
    else:
        yield path, "none" if item is None else float(f"{item:.{_DIGITS}g}") if isinstance(item, float) else item


def _pooling(spec: specs.PoolSpec) -> str:
    def words(part: specs.Pooling) -> str:
        tokens = [f"token {token}" for token in part.tokens]
        return (
            tokens[0]
            if part.how == "token"
            else f"{part.how} of {' and '.join([*tokens, *['patches'] * part.patches])}"
        )

    return " joined with ".join(map(words, spec.parts))


def _chain(steps: tuple[specs.StepSpec, ...]) -> str:
    def words(step: specs.StepSpec) -> str:
        if isinstance(step, specs.AverageSpec):
            return f"the average of {' and '.join(f'({_chain(head)})' for head in step.heads)}"
        if isinstance(step, specs.DenseSpec):
            return f"linear to {step.outputs}"
        if isinstance(step, specs.PoolSpec):
            return _pooling(step)
        return step.name if isinstance(step, specs.ActivationSpec) else _STEPS[type(step)]

    return ", ".join(map(words, steps))


def _chosen(options: Mapping[str, object]) -> list[str]:
    return [name for name, holds in options.items() if holds]


def _embedding_variants(whole: specs.Architecture, roles: WeightMap, class_token_last: bool) -> list[str]:
    patches, prefix = whole.patch_embed, whole.prefix_tokens
    table = roles["token_embed.positions"][:prefix]
    steps = [spec for spec in walk(whole.readouts) if isinstance(spec, specs.Pooling) and spec.how == "token"]
    distilled = {0, 1} <= {token for spec in steps for token in spec.tokens}
    extra = prefix - 1 - distilled
    return _chosen(
        {
            "no patch bias": not patches.bias,
            "pixel scaling on entry": patches.pixel_affine,
            "norm before the patch projection": patches.norm_before,
            "norm after the patch projection": patches.norm_after,
            "non-square patches": len(set(whole.patch_size)) > 1,
            "no class token": not prefix,
            "class token last": prefix and class_token_last,
            "distillation token": distilled,
            f"{prefix} prefix tokens (registers)": extra > 0,
            "fixed positions": whole.positions == "fixed",
            "no position table": whole.positions == "none",
            "no positions on the prefix": prefix
            and whole.positions != "none"
            and not table.pieces
            and table.fixed is None,
            "norm before the first block": whole.input_norm,
        }
    )


def _part_variants(spec: object, whole: specs.Architecture) -> list[str]:
    match spec:
        case specs.NormSpec():
            return _chosen(
                {
                    f"eps {spec.eps:.3g}": spec.eps != _USUAL_EPS,
                    "RMSNorm": spec.kind == "rms",
                    "eps added to the root mean square": spec.kind == "rms" and spec.eps_outside,
                    "norm without an affine part": not spec.gain and not spec.bias,
                    "norm without a bias": spec.gain and not spec.bias and spec.kind == "layer",
                }
            )
        case specs.AttentionSpec():
            biased = [
                name for name, has in zip("qkv", (spec.query_bias, spec.key_bias, spec.value_bias), strict=True) if has
            ]
            normed = [name for name, has in zip("qk", (spec.query_norm, spec.key_norm), strict=True) if has]
            return _chosen(
                {
                    f"bias on {' and '.join(biased)} only" if biased else "no qkv bias": len(biased) < 3,
                    f"{''.join(normed)}-norm": normed,
                    f"2-D rotary positions ({spec.rotary})": spec.rotary,
                    "relative position bias": spec.relative_bias,
                    "norm inside attention": spec.inner_norm,
                    "heads x d differs from the width": spec.heads * spec.head_size != whole.width,
                    "no output projection": not spec.projection,
                    "no bias on the attention output": spec.projection and not spec.projection_bias,
                    "one head": spec.heads == 1,
                }
            )
        case specs.MlpSpec():
            name = _ACTIVATIONS.get(spec.activation.name, spec.activation.name)
            return _chosen(
                {
                    name: not spec.gated and spec.activation.name not in ("gelu", "identity"),
                    _GATES.get(spec.activation.name, f"MLP gated by {name}"): spec.gated,
                    "norm inside the MLP": spec.inner_norm,
                    "MLP without biases": not (spec.first_bias and spec.second_bias),
                }
            )
        case specs.ResidualSpec():
            return _chosen({"LayerScale": spec.layer_scale, "post-norm": spec.placement == "post"})
    return []


def _readout_variants(whole: specs.Architecture) -> list[str]:
    main = whole.readouts[0]
    steps = main[0].heads[0] if main and isinstance(main[0], specs.AverageSpec) else main
    kinds = [type(step) for step in steps]
    pools = [number for number, kind in enumerate(kinds) if issubclass(kind, specs.AnyPoolSpec)]
    dense = [step for step in steps if isinstance(step, specs.DenseSpec)]
    poolings = [step for step in steps if isinstance(step, specs.PoolSpec)]
    return _chosen(
        {
            **{f"pooling: {_pooling(step)}": step.parts != (specs.Pooling("token", (0,)),) for step in poolings},
            "attention pooling": specs.AttentionPoolSpec in kinds,
            "pooling by a learned score": specs.ScorePoolSpec in kinds,
            "norm after pooling": pools and specs.NormSpec in kinds[pools[0] :],
            "MLP head": len(dense) > 1,
            "two averaged heads": steps is not main,
            "bare projection": dense and not dense[-1].bias,
            "log-probabilities": specs.ActivationSpec("log_softmax") in steps,
            "returns tokens": not pools,
            "returns pooled features": pools and not dense,
            f"{len(whole.readouts)} outputs": len(whole.readouts) > 1,
        }
    )
