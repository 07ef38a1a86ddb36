"""Arguments are read rightly whatever they are called, and only what is settled is declared."""

import json

import pytest
import torch

from tests.implementations import strangers
from tests.models import catalogue, outside
from tests.models.variants import Variant
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.arguments import trials
from vitspec.implementations.arguments.vocabulary import NAMES, normalised, row_for
from vitspec.implementations.loading import load
from vitspec.tracing.outputs import tensors

BODY = {"width", "depth", "heads"}
BACKBONE = BODY | {"patch"}
EVERYTHING = BACKBONE | {"classes"}


def builds(target, examples=4, **arguments):
    implementation = load(target, Settings(arguments=arguments, examples=examples))
    all_built = [implementation.build(case) for case in implementation.cases()]
    for built in all_built:
        assert tensors(built.model(torch.randn(2, *built.input_shape)))
    return implementation, all_built


@pytest.mark.parametrize(
    ("name", "declared"),
    {
        "patch_counts_a_side": EVERYTHING,
        "patches_counted_in_all": EVERYTHING,
        "count_without_image": EVERYTHING,
        "redundant_sizes": BACKBONE,
        "hidden_size_is_the_mlp": EVERYTHING,
        "hidden_size_and_hidden_dim": BACKBONE,
        "channels_last": BACKBONE,
        "camel_case": EVERYTHING,
        "needs_many_patches": BACKBONE,
        "one_image_size": BACKBONE,
        "hard_coded_patch": BODY,
        "hard_coded_image": BODY,
        "hard_coded_heads": {"patch", "depth"},
        "hard_coded_width": {"patch", "depth", "heads"},
        "idle_guesses": BACKBONE,
        "Inherits": EVERYTHING,
        "Swallows": {"patch"},
        "Windowed": BODY,
        "preset": {"patch", "depth", "classes"},
        "reads_kwargs": {"width", "heads"},
        "bare_args": BACKBONE,
        "nested_keys": BACKBONE,
        "unpacks": EVERYTHING,
        "namespace_default": BACKBONE,
        "class_attributes": BACKBONE,
    }.items(),
)
def test_what_is_declared_is_what_was_built(name, declared):
    implementation, all_built = builds(getattr(strangers, name))
    assert implementation.resizable and implementation.enough
    assert len({(built.call, built.input_shape) for built in all_built}) == 4
    for built in all_built:
        assert {key: each.value for key, each in built.declared.items()} == {k: built.model.truth[k] for k in declared}


def test_a_hard_coded_patch_is_observed_so_that_the_image_still_varies():
    shapes = {built.input_shape for built in builds(strangers.hard_coded_patch)[1]}
    assert len(shapes) > 1 and all(shape[0] == 1 and shape[1] % 7 == 0 for shape in shapes)


def test_a_named_argument_that_is_ignored_stays_declared():
    for built in builds(strangers.ignores_heads)[1]:
        assert built.declared["heads"].argument == "num_attention_heads"
        assert built.declared["heads"].value != built.model.truth["heads"]


def test_dropped_guesses_are_noted():
    assert [note.split()[0] for note in builds(strangers.idle_guesses)[0].notes] == ["channels", "num_classes"]
    assert "embed_dim, depth, num_heads" in builds(strangers.Swallows)[0].notes[0]


@pytest.mark.parametrize("name", catalogue.IDIOMS)
def test_the_outermost_class_of_each_idiom_is_found(name):
    implementation, all_built = builds(f"tests.models.idioms.{name}")
    assert implementation.resizable == (name != "module_globals")
    assert all_built[0].declared.keys() == (EVERYTHING if implementation.resizable else set())
    assert implementation.location.file.endswith(f"{name}.py")


@pytest.mark.parametrize("name", catalogue.OUTSIDE)
def test_models_outside_the_specification_run(name):
    assert builds(getattr(outside, name))[0].enough


@pytest.mark.parametrize("name", ["oblong_patches", "one_head", "dropout", "many_at_once"])
def test_fixed_arguments_are_passed_in_every_case(name):
    for built in builds(Variant, **catalogue.VARIANTS[name])[1]:
        assert all(f"{key}={value!r}" in built.call for key, value in catalogue.VARIANTS[name].items())


def test_images_are_oblong_only_if_the_constructor_takes_pairs():
    def forms(target):
        return {(h > w) - (h < w) for _, h, w in (built.input_shape for built in builds(target, 12)[1])}

    assert forms(Variant) == {-1, 0, 1}
    assert forms("tests.models.idioms.torch_encoder") == {0}


def test_dropout_is_switched_on_in_some_cases_but_patch_dropout_never():
    calls = [built.call for built in builds(Variant, 12)[1]]
    assert sum("dropout=0.1, attention_dropout=0.1, drop_path=0.1" in call for call in calls) == 4
    assert not any("patch_dropout" in call for call in calls)


def test_a_crash_at_an_accepted_size_is_left_for_the_clauses():
    class Crashes(strangers.Named):
        def forward(self, images):
            if images.shape[-1] != 32:
                raise IndexError("at all but its default size")
            return super().forward(images)

    implementation = load(Crashes, Settings(examples=3))
    assert [implementation.build(case).declared.keys() for case in implementation.cases()] == [BACKBONE] * 3


def test_too_many_refusals_are_reported():
    def fussy(img_size, patch_size, embed_dim, depth, num_heads):
        assert (img_size, patch_size, embed_dim, depth) == (12, 4, 40, 2)
        return strangers.Named(img_size, patch_size, embed_dim, depth, num_heads)

    implementation, all_built = builds(fussy)
    assert len(all_built) == 1 and not implementation.enough


def test_builds_are_repeatable_and_shrink_to_the_smallest():
    implementation = load(Variant, Settings(seed=2))
    case = implementation.cases()[-1]
    first, second = (implementation.build(case).model for _ in range(2))
    assert first is not second and all(map(torch.equal, first.parameters(), second.parameters()))
    while simpler := next(implementation.smaller(case), None):
        case = simpler
    assert implementation.build(case).call == (
        "Variant(image_size=4, patch_size=2, in_channels=3, num_classes=7, embed_dim=16, depth=2, num_heads=2)"
    )


def test_the_canonical_case_and_the_defaults_depend_on_no_seed():
    first, other = (load(strangers.Named, Settings(seed=seed)) for seed in (0, 1))
    assert first.canonical() == other.canonical()
    assert first.build(first.canonical()).declared["depth"].value == 3
    assert first.defaults() == other.defaults() and first.defaults()["embed_dim"] == 64


def test_the_own_size_takes_only_fixed_arguments():
    built = load(strangers.Named, Settings(arguments={"depth": 1})).own()
    assert (built.call, built.input_shape) == ("Named(depth=1)", (3, 32, 32))
    assert load(strangers.preset, Settings()).own().input_shape == (3, 32, 32)
    with pytest.raises(VitspecError, match="--vit-arg image_size=N --vit-arg num_patches=N"):
        load(strangers.patches_counted_in_all, Settings()).own()


@pytest.mark.parametrize("suffix", ["json", "toml"])
def test_a_config_file_fixes_the_size(tmp_path, suffix):
    entries = {"img_size": 10, "patch_size": 5, "n_channels": 2, "embed_dim": 12, "n_layers": 1, "n_heads": 3}
    entries["qkv_bias"] = True
    lines = "\n".join(f"{key} = {json.dumps(value)}" for key, value in entries.items())
    (file := tmp_path / f"config.{suffix}").write_text(json.dumps(entries) if suffix == "json" else lines)
    implementation, all_built = builds(strangers.bare_args, args=str(file))
    assert not implementation.resizable
    assert (all_built[0].input_shape, all_built[0].model.truth["width"]) == ((2, 10, 10), 12)


def test_a_fixed_argument_reaches_into_nested_configs():
    for built in builds("tests.models.idioms.nested_config", num_attention_heads=5, layer_norm_eps=1e-3)[1]:
        assert built.model.config.encoder.layer_norm_eps == 1e-3
        assert built.model.config.encoder.attention.num_attention_heads == built.declared["heads"].value == 5


def test_lazy_layers_are_filled():
    class Lazy(strangers.Named):
        def __init__(self, **sizes):
            super().__init__(**sizes)
            self.embed = torch.nn.LazyLinear(self.truth["width"])

    implementation = load(Lazy, Settings(examples=2))
    for case in implementation.cases():
        built = implementation.build(case)
        assert built.model.embed.weight.shape[1] == built.input_shape[0] * built.declared["patch"].value[0] ** 2
        assert built.model.training


def test_parameters_that_a_first_pass_makes_by_hand_exist():
    class Late(strangers.Named):
        def forward(self, images):
            if not hasattr(self, "gain"):
                self.gain = torch.nn.Parameter(torch.ones(1))
            return self.gain * super().forward(images)

    implementation = load(Late, Settings(examples=2))
    assert all("gain" in implementation.build(case).model.state_dict() for case in implementation.cases())


def test_no_row_of_the_table_of_names_is_hidden_by_an_earlier_one():
    assert [row.example for row in NAMES if row_for(normalised(row.example)) is not row] == []


def test_the_search_stops_when_its_builds_are_spent(monkeypatch):
    calls = []

    def refuses(image_size=32, patch_size=4, dim=64, depth=2, heads=4):
        calls.append(dim)
        raise ValueError("no size will do")

    with pytest.raises(VitspecError, match="accepted no size"):
        load(refuses, Settings())
    assert len(calls) > 5

    calls.clear()
    monkeypatch.setattr(trials, "MOST_BUILDS", 5)
    with pytest.raises(VitspecError, match="refuses was built 5 times.*--vit-arg"):
        load(refuses, Settings())
    assert len(calls) == 5
