"""`convert --new-head` and `--resample-positions`."""

from functools import partial

import pytest
import timm
import torch
from port_helpers import bits, error, images, side, trained
from timm.layers import resample_abs_pos_embed
from timm.models.deit import VisionTransformerDistilled

from tests.models.catalogue import VARIANTS
from tests.models.variants import Variant
from vitspec.errors import VitspecError
from vitspec.port_results import Refusal
from vitspec.porting.conversion import port, verify
from vitspec.porting.fine_tuning import FineTuning

SIZES = dict(img_size=16, patch_size=4, num_classes=5, embed_dim=24, depth=1, num_heads=3, mlp_ratio=2)
HEAD, GRID, BOTH = FineTuning(new_head=True), FineTuning(resample_positions=True), FineTuning(True, True)


def vit(kind=timm.models.VisionTransformer, **options):
    return kind(**SIZES | options)


def carried(source, target, changes, shape=(3, 16, 16)):
    result = port(side(source), side(target, "B", shape), changes)
    assert verify(result, result.state)[0] < 1e-6
    return result


def changed(state, before):
    return {key for key in state if key not in before or bits({key: state[key]}) != bits({key: before[key]})}


@pytest.mark.full
@pytest.mark.parametrize(
    ("build", "classes", "heads"),
    [
        (vit, (5, 9), ["head"]),
        (vit, (5, 5), ["head"]),
        (vit, (0, 9), ["head"]),
        (vit, (5, 0), []),
        (partial(vit, VisionTransformerDistilled), (5, 9), ["head", "head_dist"]),
    ],
)
def test_a_new_head_is_the_constructors_and_all_else_is_carried(build, classes, heads):
    source, target = trained(build(num_classes=classes[0])), build(num_classes=classes[1])
    result = carried(source, target, HEAD)
    new = {f"{head}.{kind}" for head in heads for kind in ("weight", "bias")}
    assert changed(result.state, source.state_dict()) == new
    assert new.isdisjoint(changed(result.state, target.state_dict()))
    told = " ".join(result.notes)
    assert ("B has a new head" in told, "A's head is left behind" in told) == (bool(classes[1]), bool(classes[0]))


def test_a_zero_head_does_not_keep_the_rest_from_being_verified():
    target = vit(num_classes=9)
    torch.nn.init.zeros_(target.head.weight)
    result = carried(trained(vit()), target, HEAD)
    assert not result.state["head.weight"].any()
    with pytest.raises(VitspecError, match="outputs that are off by"):
        verify(result, result.state | {"norm.weight": result.state["norm.weight"].flip(0)})


@pytest.mark.parametrize(("size", "options"), [((24, 32), {}), ((8, 12), {"reg_tokens": 2, "no_embed_class": True})])
def test_positions_are_resampled_as_timm_does(size, options):
    source = trained(vit(**options))
    result = carried(source, vit(img_size=size, num_classes=9, **options), BOTH, (3, *size))
    grid, prefix = (size[0] // 4, size[1] // 4), 0 if options else 1
    assert error(result.state["pos_embed"], resample_abs_pos_embed(source.pos_embed, grid, (4, 4), prefix)) < 1e-6
    assert changed(result.state, source.state_dict()) == {"pos_embed", "head.weight", "head.bias"}
    _, _, note = result.notes  # the others are of the head
    assert note.startswith(f"pos_embed is resampled from 4x4 to {grid[0]}x{grid[1]} patches")


@pytest.mark.full
@pytest.mark.parametrize("options", [{"positions": "sincos_1d"}, VARIANTS["rotary_interleaved"]])
def test_positions_that_are_computed_stay_as_b_computes_them(options):
    source, target = trained(Variant(**options)), Variant(image_size=24, **options)
    result = carried(source, target, GRID, (3, 24, 24))
    assert "B keeps the fixed positions" in " ".join(result.notes)
    own = trained(Variant(image_size=24, **options))
    own.load_state_dict(dict(source.named_parameters()), strict=False)
    target.load_state_dict(result.state)
    assert error(target.double().eval()(images((3, 24, 24))), own.double()(images((3, 24, 24)))) < 1e-9


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "changes", "flags"),
    [
        ({"num_classes": 9}, FineTuning(), {"--new-head"}),
        ({"num_classes": 9, "img_size": 24}, FineTuning(), {"--new-head", "--resample-positions"}),
        ({"num_classes": 9, "img_size": 24}, HEAD, {"--resample-positions"}),
        ({"num_heads": 2}, BOTH, set()),
        ({"global_pool": "avg", "fc_norm": False}, BOTH, set()),
    ],
)
def test_a_refusal_names_the_flags_that_would_help(options, changes, flags):
    size = options.get("img_size", 16)
    with pytest.raises(Refusal) as refusal:
        port(side(vit()), side(vit(**options), "B", (3, size, size)), changes)
    assert {word.rstrip(".") for word in str(refusal.value).split() if word.startswith("--")} == flags


@pytest.mark.full
def test_a_relative_table_of_another_size_is_refused_and_one_for_the_same_windows_is_copied():
    options = VARIANTS["relative_bias"]
    a, b = side(Variant(**options)), side(Variant(image_size=24, **options), "B", (3, 24, 24))
    with pytest.raises(Refusal, match="Relative positions and learned angles are not resampled"):
        port(a, b, GRID)
    with pytest.raises(Refusal, match=r"image size: 16x16 in A, 24x24 in B.$"):
        port(a, b)

    swin = partial(timm.models.SwinTransformer, patch_size=2, window_size=2, embed_dim=8, depths=[2], num_heads=[2])
    source = trained(swin(16))
    assert bits(carried(source, swin(24), GRID, (3, 24, 24)).state) == bits(source.state_dict())
