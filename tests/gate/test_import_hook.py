"""Users of jaxtyping put its import hook over whole packages, so vitspec's annotations must be true at run time."""

import subprocess
import sys
from pathlib import Path

import pytest

UNDER_THE_HOOK = """
import os
import pkgutil
from importlib import import_module
from importlib.util import find_spec

from jaxtyping import install_import_hook

os.environ["KERAS_BACKEND"] = "torch"
with install_import_hook(["vitspec"], "beartype.beartype"):
    import vitspec

    absent = tuple(f"vitspec.frameworks.{name}" for name in ("onnx", "jax", "keras") if not find_spec(name))
    for module in pkgutil.walk_packages(vitspec.__path__, "vitspec."):
        if not module.name.startswith(("vitspec.__main__", *absent)):
            import_module(module.name)

    from tests.models.families import recent, shifted
    from tests.models.variants import Variant

    vitspec.assert_conforms("vitspec:ViT", examples=1, in_process=True)
    for family in (shifted, recent):
        vitspec.assert_conforms(family.__file__, examples=1, in_process=True)
    assert "scaling.attention" in str(vitspec.describe(Variant(fault="scale_by_width")))
    model = Variant()
    vitspec.assert_equivalent(model, vitspec.to_reference(model), own_weights=True)
"""


@pytest.mark.full
def test_a_check_and_a_port_run_under_the_import_hook():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", UNDER_THE_HOOK], cwd=root, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
