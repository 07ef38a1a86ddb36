"""The closed formulas for parameters and FLOPs, and the model's own count of the first."""

from collections import Counter

from vitspec.measuring.case import ModelCase
from vitspec.recovery.sources import Source
from vitspec.reference import architecture as specs
from vitspec.reference.assembly import width_after

# A table may be larger or smaller than the tokens that read it: it can be resampled, shared or indexed by offset.
TABLES = ("token_embed.positions", "logit_bias")


def flops_formula(whole: specs.Architecture) -> int:
    """For one image: two FLOPs for each multiplication in a matrix product."""
    pixels = whole.channels * whole.patch_size[0] * whole.patch_size[1]
    tokens, width = whole.tokens, whole.width
    blocks = sum(_attention(b.attn, tokens, tokens, width) + tokens * _mlp(b.mlp, width) for b in whole.blocks)
    readouts = sum(_chain(steps, tokens, width) for steps in whole.readouts)
    return 2 * (whole.patches * pixels * width + blocks + readouts)


def parameter_counts(model: ModelCase) -> tuple[int, int, str]:
    """The elements of the parameters in use, what the architecture calls for, and a tensor where the two differ."""
    contents, roles = model.contents, model.recovery.weights
    tables = {name for role, source in roles.items() if role.endswith(TABLES) for name in source.names}
    counted = contents.trainable - tables
    used = {value.name for node in model.scope.nodes for value in node.inputs if value.name in counted}
    called_for: Counter[str] = Counter()
    for source in distinct_roles(model).values():
        for piece in source.pieces:
            for name in piece.names & counted:
                size = contents.tensors[name].numel()
                plain = isinstance(piece.origin, str)
                called_for[name] += size if not plain else piece.count
    sizes = {name: contents.tensors[name].numel() for name in used if name}
    odd = next((name for name in sorted(sizes) if sizes[name] != called_for[name]), "")
    in_tables = sum(contents.tensors[name].numel() for name in tables & contents.trainable)
    return sum(sizes.values()) + in_tables, called_for.total() + in_tables, odd


def distinct_roles(model: ModelCase) -> dict[str, Source]:
    """The weight map without repeats: outputs share the final norm, and blocks may share a relative bias."""
    roles: dict[str, Source] = {}
    for role, source in model.recovery.weights.items():
        family = "readouts" if role.startswith("readouts") else "logit_bias" if role.endswith("logit_bias") else None
        others = (other for name, other in roles.items() if family and family in name)
        if not any(source.is_like(other) for other in others):
            roles[role] = source
    return roles


def _attention(spec: specs.AttentionSpec, queries: int, keys: int, width: int) -> int:
    inner, values = spec.heads * spec.head_size, spec.heads * spec.value_size
    projections = width * (queries * inner + keys * (inner + values) + queries * values * spec.projection)
    return projections + queries * keys * (inner + values)


def _mlp(spec: specs.MlpSpec, width: int) -> int:
    return width * spec.hidden * (2 + spec.gated)


def _chain(steps: tuple[specs.StepSpec, ...], rows: int, width: int) -> int:
    total = 0
    for step in steps:
        match step:
            case specs.DenseSpec():
                total += rows * width * step.outputs
            case specs.AttentionPoolSpec():
                total, rows = total + _attention(step.attn, 1, rows, width), 1
            case specs.ScorePoolSpec():
                total, rows = total + 2 * rows * width, 1
            case specs.ResidualMlpSpec():
                total += rows * _mlp(step.mlp, width)
            case specs.AverageSpec():
                total, rows = total + sum(_chain(head, rows, width) for head in step.heads), 1
            case specs.PoolSpec():
                rows = 1
        width = width_after(step, width)
    return total
