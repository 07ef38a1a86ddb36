"""`to_reference`: a model as the shape-checked reference, with its weights."""

import torch
from torch import Tensor, nn

from vitspec.catalogue import CLAUSES
from vitspec.checkpoints.loading import usual_dtype
from vitspec.errors import VitspecError
from vitspec.locations import line_of
from vitspec.porting.host import only_a_layer
from vitspec.porting.messages import Request
from vitspec.porting.reproducing import check_reproducible
from vitspec.porting.runs import images_for, run_side
from vitspec.porting.sides import Side, open_model, recovered
from vitspec.reference.assembly import AssembledViT
from vitspec.reference.parts import GraphSpec
from vitspec.tolerances import TOLERANCE
from vitspec.workers.progress import report


def verified_reference(request: Request, dtype: torch.dtype | None = None) -> tuple[AssembledViT, list[str]]:
    """Build the reference with the model's weights. Also return what its user should be warned of."""
    with open_model(request, "the model", report) as opened:
        unchecked = check_reproducible(opened, report) if opened.origin else []
        side = recovered(opened, report)
        _check_verified(side)
    reference = side.reference()
    dtype = dtype or usual_dtype(side.weights.values())
    for role, tensor in reference.state_dict(keep_vars=True).items():
        # Always a copy, since a role may be a view of the model's own tensor.
        tensor.data = tensor.data.to(side.device, dtype, copy=True, memory_format=torch.contiguous_format)
        if isinstance(tensor, nn.Parameter):
            tensor.requires_grad_(not side.roles[role].names.isdisjoint(side.trainable))
    reference.map_places = _map_places(side)
    return reference, [*side.notes, *unchecked]


def _map_places(side: Side) -> Tensor | None:
    """Find the index by which a dense head's or a backbone's map is returned as the model lays it out.

    A plain ViT has none, since its tokens stay tokens.
    """
    has_head = any(isinstance(step, GraphSpec) for step in side.parts.readouts[0])
    has_neck = any(part.is_neck for part in side.parts)
    has_windows = any(attention.windows for attention in side.parts.attentions)
    main = [binding.index for binding in side.outputs.values() if binding.stage == "outputs.0"]
    is_map = bool(main) and (has_head or main[0].ndim > 2) and len(main[0]) == 1  # the batch comes first
    return main[0][0].to(side.device) if is_map and (has_head or has_neck or has_windows) else None


def _check_verified(side: Side) -> None:
    name, waivers = side.request.name, side.request.settings.waivers
    if side.is_layer:
        raise only_a_layer(side.request)
    for path in side.parts.cores:
        line = line_of(side.sites.get(path))
        raise VitspecError(f"The reference has no layer for `{path}` of {name}, whose design is not known.{line}")
    for finding in side.findings:
        if CLAUSES[finding.clause].must and finding.clause not in waivers:
            raise VitspecError(
                f"{name} deviates under {finding.clause}. {finding.seen} Correct it, or take the deviation into the "
                f'reference with waive={{"{finding.clause}": "the reason"}}.{line_of(finding.location)}'
            )
    error = run_side(side, images_for(side), every_stage=False).reference_error
    if error > TOLERANCE:
        raise VitspecError(
            f"{name} differs from the reference that was recovered from it by {error:.1e}. It may mix images, draw "
            "random numbers in eval mode, or take another path under no_grad. `assert_conforms` finds the line."
        )
