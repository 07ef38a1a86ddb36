"""`--vit-like`: one architecture, whatever the names."""

import pytest
import timm
from gate_samples import OTHER_EPS, check_of, results_in, write_model

import vitspec
from tests.models.variants import Variant
from vitspec.config.settings import Settings
from vitspec.judging.matching import Pattern, judged
from vitspec.judging.outlining import outline_at
from vitspec.judging.run import SuiteRun
from vitspec.workers.hosting import InProcess

TINY = dict(image_size=8, patch_size=4, num_classes=5, embed_dim=12, depth=2, num_heads=3)
TIMM = dict(img_size=8, patch_size=4, num_classes=5, embed_dim=12, depth=2, num_heads=3)
REFERENCE = Pattern(vitspec.ViT, Settings())
SMALL = Pattern(lambda: vitspec.ViT(**TINY), Settings())


def against(pattern, model, **settings):
    run = InProcess(SuiteRun(model, Settings(examples=1, **settings)))
    result = judged(run, ["structure.locked"], pattern)
    return next(check for check in result.checks if check.id == "structure.locked")


def seen(check):
    return " ".join(finding.seen for finding in check.findings)


def by_mlp_width(image_size=8, patch_size=4, num_classes=5, dim=12, depth=2, heads=3, mlp_dim=48):
    return vitspec.ViT(image_size, patch_size, 3, num_classes, dim, depth, heads, mlp_dim / dim)


def wider_mlp(image_size=8, patch_size=4, num_classes=5, dim=12, depth=2, heads=3, mlp_dim=60):
    return by_mlp_width(image_size, patch_size, num_classes, dim, depth, heads, mlp_dim)


def by_ratio(image_size=8, patch_size=4, num_classes=5, embed_dim=12, depth=2, num_heads=3):
    return vitspec.ViT(image_size, patch_size, 3, num_classes, embed_dim, depth, num_heads)


def without_defaults(image_size, patch_size, num_classes, dim, depth, heads, mlp_dim):
    return by_mlp_width(image_size, patch_size, num_classes, dim, depth, heads, mlp_dim)


def three_deep(image_size=8, patch_size=4, num_classes=5, embed_dim=12, num_heads=3):
    return by_ratio(image_size, patch_size, num_classes, embed_dim, 3, num_heads)


def mlp_of(hidden):
    def build(image_size=8, patch_size=4, num_classes=5, dim=12, depth=2, heads=3):
        return by_mlp_width(image_size, patch_size, num_classes, dim, depth, heads, hidden)

    return build


def by_grid(image_size=8, n_patches=2, num_classes=5, embed_dim=12, depth=2, num_heads=3):
    return by_ratio(image_size, image_size // n_patches, num_classes, embed_dim, depth, num_heads)


def one_short(image_size=8, patch_size=4, num_classes=5, embed_dim=12, depth=2, num_heads=3):
    return by_ratio(image_size, patch_size, num_classes, embed_dim, depth - 1, num_heads)


BY_RATIO = Pattern(by_ratio, Settings())


@pytest.mark.parametrize(
    ("pattern", "model"),
    [
        (REFERENCE, timm.models.VisionTransformer),
        (SMALL, lambda: timm.models.VisionTransformer(**TIMM, fc_norm=True, no_embed_class=True)),
        (SMALL, lambda: vitspec.ViT(**TINY | {"image_size": 12}, dynamic_size=True)),
        (SMALL, by_ratio),
        (SMALL, without_defaults),
        (Pattern(without_defaults, Settings()), lambda: vitspec.ViT(**TINY)),
        (BY_RATIO, mlp_of(48)),
        (BY_RATIO, by_grid),
        (BY_RATIO, by_mlp_width),
        (Pattern(by_mlp_width, Settings()), by_ratio),
        (Pattern(by_ratio, Settings({"no_such_argument": 1})), by_ratio),
    ],
    ids=[
        "two-classes",
        "norm-after-the-class-token",
        "any-image",
        "class-at-its-defaults",
        "class-follows",
        "pattern-follows",
        "hard-coded-mlp",
        "derived-patch",
        "mlp-width",
        "mlp-width-in-the-pattern",
        "arguments-meant-for-others",
    ],
)
def test_the_same_architecture_passes(pattern, model):
    check = against(pattern, model)
    assert (check.status, check.message[:27]) == ("passed", "The architecture is that of")


@pytest.mark.parametrize(
    ("pattern", "model", "expected"),
    [
        (SMALL, lambda: vitspec.ViT(**TINY, norm_eps=1e-5), "blocks.*.attn_residual.norm.eps is 1e-05 here, and 1e-06"),
        (SMALL, lambda: vitspec.ViT(**TINY, pool="mean"), "The readout is (norm, mean of patches, linear) here"),
        (SMALL, lambda: vitspec.ViT(**TINY | {"num_heads": 2}), "blocks.*.attn.heads is 2 here, and 3"),
        (SMALL, lambda: vitspec.ViT(**TINY | {"image_size": 12}), "image_size is 12x12 here, and 8x8"),
        (SMALL, lambda: timm.models.VisionTransformer(**TIMM, init_values=0.1), "layer_scale is True here, and False"),
        (SMALL, vitspec.Block, "What is checked is one layer, of attention and MLP here, and a whole model"),
        (BY_RATIO, three_deep, "depth is 3 here, and 2"),
        (BY_RATIO, one_short, "depth is 1 here, and 2"),
        (BY_RATIO, mlp_of(96), "blocks.*.mlp.hidden is 96 here, and 48"),  # which is right at the first small size
        (BY_RATIO, wider_mlp, "blocks.*.mlp.hidden is 60 here, and 48"),
        (
            Pattern(Variant, Settings({"positions": "sincos_1d"})),
            lambda: Variant(positions="sincos_2d"),
            "tables.token_embed.positions is",
        ),
    ],
    ids=[
        "eps",
        "pooling",
        "heads",
        "image",
        "part",
        "layer",
        "fixed-depth",
        "short",
        "lucky-mlp",
        "default-mlp",
        "fixed-table",
    ],
)
def test_another_architecture_fails(pattern, model, expected):
    check = against(pattern, model)
    assert check.status == "failed" and expected in seen(check), check
    assert all(finding.location for finding in check.findings)


def test_the_lines_of_layers_are_sought_only_in_a_model_that_differs():
    theirs = BY_RATIO.call(outline_at, frozenset(), None)
    same, deeper = (
        outline_at(SuiteRun(model, Settings()), (), theirs.sizes, theirs) for model in (by_grid, three_deep)
    )
    assert not same.origins and "blocks.2.mlp.fc1" in deeper.origins


def test_other_default_sizes_only_warn():
    check = against(REFERENCE, by_ratio)
    assert check.status == "warned" and "depth 2, not 12" in seen(check) and "width 12, not 768" in seen(check)
    assert against(REFERENCE, by_ratio, strict=True).status == "failed"


@pytest.mark.parametrize(
    ("pattern", "model", "expected"),
    [
        (Pattern("no_such_model", Settings(in_process=True)), by_ratio, "Cannot compare it with no_such_model. "),
        (Pattern(vitspec.PatchEmbed, Settings()), by_ratio, "PatchEmbed, which was not recovered. Not recognised"),
        (SMALL, vitspec.PatchEmbed, "Not recognised"),
    ],
)
def test_what_cannot_be_read_is_unverified(pattern, model, expected):
    check = against(pattern, model)
    assert check.status == "unverified" and expected in check.message, check


def test_sizes_that_cannot_be_set_alike_are_unverified():
    def wide_only(image_size, patch_size, num_classes, dim, depth, heads):
        assert dim >= 64
        return by_ratio(image_size, patch_size, num_classes, dim, depth, heads)

    check = against(SMALL, wide_only)
    assert check.status == "unverified" and "It could not be built with the" in check.message, check


def test_assert_conforms_takes_a_built_model_to_be_like():
    model = vitspec.ViT(**TINY | {"depth": 1}, qkv_bias=False)
    with pytest.raises(AssertionError, match=r"FAIL structure\.locked(?s:.*)query_bias is False here, and True in ViT"):
        vitspec.assert_conforms(model, like=vitspec.ViT(**TINY | {"depth": 1}), examples=1)


def test_the_setting_shows_both_lines_and_leaves_the_lock_in_force(repo, run, monkeypatch):
    write_model(repo / "solution.py")
    write_model(repo / "work/renamed.py", ("w_in", "embedding"), ("SelfAttn", "Mixer"))
    write_model(repo / "work/other.py", OTHER_EPS)
    (repo / "pyproject.toml").write_text('[tool.vitspec]\nlike = "solution.py"\nstrict = true\n')
    (repo / "vitspec.lock").write_text('format = 1\n[architecture."elsewhere"]\ndepth = 1\n')
    monkeypatch.chdir(repo / "work")
    done = run("vitspec", "check", "renamed.py", "other.py", "-k", "locked", "--json", "out.json")
    renamed, other = (check_of(result, "structure.locked") for result in results_in(repo / "work/out.json").values())
    assert done.returncode == 1 and renamed["status"] == "unverified" and "Not locked" in renamed["message"]
    assert other["status"] == "failed" and other["location"].startswith("other.py:")
    finding = other["findings"][0]
    assert "eps=1e-5" in finding["source"] and "is 1e-05 here, and 1e-06 in ../solution.py" in finding["seen"]
    assert finding["seen"].splitlines()[-1].endswith(finding["source"].replace("1e-5", "1e-6"))
