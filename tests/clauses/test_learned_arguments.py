"""What an argument does is seen by changing it, and a name that misleads is not the model's fault."""

import pytest

from tests.implementations.strangers import Core
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.loading import load

SIGNATURE = "image_size=16, patch_size=4, dim=32, depth=2, heads=4, num_classes=10):\n        super().__init__()"
HELD = ["shape.output", "scaling.parameters", "structure.options"]


def learned(target):
    plan = load(target, Settings()).plan
    return {path[-1]: role.name for path, role in plan.roles.items()}


def test_names_that_say_nothing():
    def build(a, b, c, e, f, g, i, j):
        return Core((a, a), b, c, e, f, g, i, j)

    expected = "IMAGE PATCH CHANNELS WIDTH DEPTH HEADS HIDDEN CLASSES"
    assert learned(build) == dict(zip("abcefgij", expected.split(), strict=True))


def test_two_sides_of_an_image():
    def build(tall, wide, patch_size, dim, heads):
        return Core((tall, wide), patch_size, 3, dim, 2, heads, 20, 5)

    assert learned(build).items() >= {"tall": "IMAGE_HEIGHT", "wide": "IMAGE_WIDTH"}.items()


def test_no_number_is_made_up_for_what_is_no_size():
    def build(flavour):
        return Core((8, 8), 4, 3, 16, 2 if flavour == "plain" else 1, 2, 20, 5)

    with pytest.raises(VitspecError, match="requires flavour, which cannot be guessed"):
        load(build, Settings())


def constructor(parameters, line):
    return SIGNATURE, f"*, image_size=16, patch_size=4, {parameters}):\n        super().__init__()\n        {line}"


@pytest.mark.parametrize(
    ("edit", "arguments"),
    [
        (constructor("hidden_layer=32, heads=4", "dim, depth, num_classes = hidden_layer, 2, 5"), {}),
        (constructor("n_stages, depth=2, dim=32, heads=4", "depth, num_classes = depth + n_stages, 5"), {}),
        (constructor("embed_dim=16, wide=32, heads=4", "dim, depth, num_classes = wide, 2, embed_dim"), {}),
        (
            constructor(
                "preset=None, dim=32, depth=2, heads=4, num_classes=5",
                "dim, depth, heads = {None: (dim, depth, heads), 'small': (30, 3, 5)}[preset]",
            ),
            {"preset": "small"},
        ),
    ],
)
def test_a_name_that_misleads(edit, arguments, examine, edited):
    result = examine(edited(*edit), arguments, examples=3, clauses=HELD)
    assert result.error is None and result.cause is None
    assert {check.id for check in result.checks if check.status == "passed"} >= set(HELD[:2])


@pytest.mark.parametrize(
    "edit", [("range(depth)", "range(depth + 1)"), ("self.mixer = Mixer(dim, heads)", "self.mixer = Mixer(dim, 1)")]
)
def test_an_argument_that_does_its_job_badly_still_fails(edit, examine, edited):
    assert examine(edited(*edit), clauses=["scaling.parameters"]).cause == "scaling.parameters"
