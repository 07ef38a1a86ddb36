from unittest.mock import patch

import numpy as np
import pytest
import torch
from foreign_helpers import check_of, edited, imported, judged, needs, troubles
from safetensors.torch import load_file

import vitspec
from vitspec.checkpoints.sets import Checkpoint
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.porting.comparison import compare
from vitspec.porting.conversion import convert
from vitspec.porting.host import Host
from vitspec.porting.messages import Request

pytestmark = [pytest.mark.apart, needs("jax", "flax", "equinox")]

HERE = Settings(in_process=True)
GELU = "def activate(x):\n    return jax.nn.gelu(x, approximate=False)\n"
VJP = "@jax.custom_vjp\n" + GELU + "activate.defvjp(lambda x: (activate(x), x), lambda x, g: {})\n"
JVP = "@jax.custom_jvp\n" + GELU + "activate.defjvps(lambda slope, y, x: slope * jax.nn.sigmoid(1.702 * x))\n"


@pytest.mark.parametrize("name", ["linen_vit", "nnx_vit", "equinox_vit"])
def test_a_sound_model_passes(tmp_path, name):
    result = judged(edited(tmp_path, name))
    assert not troubles(result)
    assert result.max_error < 1e-12
    assert check_of(result, "training.dropout").status == check_of(result, "equivalence.gradients").status == "passed"


FAULTS = {
    "scale": ("linen_vit", "jnp.sqrt(q.shape[-1])", "jnp.sqrt(width)", "scaling.attention", "scores ="),
    "stop_gradient": (
        "linen_vit",
        "(scores), v)",
        "(scores), jax.lax.stop_gradient(v))",
        "equivalence.gradients",
        "mixed =",
    ),
    "custom_vjp": ("linen_vit", GELU, VJP.format("(g * (x > 0),)"), "equivalence.gradients", "= activate("),
    "custom_jvp": ("linen_vit", GELU, JVP, "equivalence.gradients", "= activate("),
    "dropout in eval": (
        "equinox_vit",
        "key=key)\n\n\n",
        "key=key, inference=False)\n\n\n",
        "training.eval",
        "self.drop(",
    ),
    "no residual": ("nnx_vit", "tokens += self.attend", "tokens = self.attend", "structure.residual", "self.attend("),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_at_the_users_line(tmp_path, fault):
    name, old, new, clause, line = FAULTS[fault]
    check = check_of(judged(edited(tmp_path, name, old, new), clause), clause)
    assert check.status == "failed"
    assert check.location.file.endswith(f"{name}.py") and line in check.location.source


def test_a_right_derivative_of_ones_own_passes(tmp_path):
    rule = VJP.format("jax.vjp(lambda x: jax.nn.gelu(x, approximate=False), x)[1](g)")
    result = judged(edited(tmp_path, "linen_vit", GELU, rule), "equivalence.gradients")
    assert check_of(result, "equivalence.gradients").status == "passed"


def test_one_attention_mask_for_the_batch_only_warns(tmp_path):
    result = judged(edited(tmp_path, "nnx_vit", " broadcast_dropout=False,", ""), "training.dropout")
    assert check_of(result, "training.dropout").status == "warned"


def test_one_mask_on_a_branch_for_the_batch_fails(tmp_path):
    path = edited(tmp_path, "linen_vit", "Dropout(self.dropout)", "Dropout(self.dropout, broadcast_dims=(0,))")
    assert check_of(judged(path, "training.dropout"), "training.dropout").status == "failed"


@pytest.mark.parametrize(
    ("code", "said"),
    [("jnp.fft.fft(x).real", "The JAX primitive `fft`"), ("x if x.sum() > 0 else -x", "jax.jit cannot trace")],
)
def test_what_is_not_translated_is_unverified(tmp_path, code, said):
    result = judged(edited(tmp_path, "linen_vit", "jax.nn.gelu(x, approximate=False)", code))
    check = check_of(result, "shape.output")
    assert result.verdict == "unverified"
    assert said in check.message and code in check.location.source


@pytest.mark.parametrize(
    ("primitive", "wrong", "said"),
    [
        ("rsqrt", lambda x, **_: x.rsqrt() * 1.0001, "output 0"),
        ("exp", lambda x, **_: x.exp().detach(), "the gradient"),
    ],
)
def test_a_wrong_translation_is_an_error(tmp_path, primitive, wrong, said):
    with patch.dict("vitspec.frameworks.jax.primitives.PRIMITIVES", {primitive: wrong}):
        result = judged(edited(tmp_path, "nnx_vit"), "equivalence.forward")
    assert result.verdict == "error"
    assert f"disagrees with JAX: {said}" in result.error


def test_a_built_model_a_factory_and_a_method(tmp_path):
    more = """
    def encode(self, images, flip):
        return self(images[..., ::-1] if flip else images)
built = Model(rngs=nnx.Rngs(3))
def make(dim=16, heads=2, *, rngs):
    return Model(dim=dim, heads=heads, rngs=rngs)
"""
    path = edited(tmp_path, "nnx_vit", append=more)
    built = imported(path).built
    for impl, arguments in ((built, {}), (f"{path}:make", {}), (f"{path}:built.encode", {"flip": False})):
        result = judged(impl, "scaling.attention", call_arguments=arguments)
        assert check_of(result, "scaling.attention").status == "passed"
    assert not built.layers[0].attend.deterministic, "it is left in train mode"
    assert "has no submodule or method 'encod'. Did you mean encode" in judged(f"{path}:built.encod").error


def test_a_model_past_the_memory_limit_is_refused_before_it_has_weights(tmp_path):
    result = judged(edited(tmp_path, "linen_vit"), arguments={"width": 2**16, "heads": 2})
    assert "too big for the memory limit" in result.error


def test_flax_weights_go_to_timm_and_a_slip_in_the_port_is_named(tmp_path):
    import jax
    import timm
    from flax import serialization
    from safetensors.torch import save_file

    path, random = edited(tmp_path, "linen_vit"), np.random.default_rng(0)
    model, images = imported(path).Model(), random.standard_normal((2, 12, 12, 3), np.float32)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), images, train=False))
    variables = jax.tree.map(lambda leaf: 0.3 * random.standard_normal(leaf.shape, np.float32), shapes)
    state = {"step": 3, "params": variables["params"], "opt_state": {"mu": jax.tree.map(abs, variables["params"])}}
    (saved := tmp_path / "state.msgpack").write_bytes(serialization.to_bytes(state))
    sizes = dict(img_size=12, patch_size=4, embed_dim=16, depth=2, num_heads=2, mlp_ratio=1.5, num_classes=5)
    flax, port = (
        Request(path, HERE, Checkpoint(saved)),
        ("timm:vit_tiny_patch16_224", Settings(arguments=sizes, in_process=True)),
    )

    out = tmp_path / "out.safetensors"
    conversion, files = convert(flax, Request(*port), out)
    out.write_bytes(files[out])
    assert "under `opt_state.mu` left" in conversion.notes[0]
    ported, weights = timm.create_model("vit_tiny_patch16_224", **sizes).eval(), load_file(out)
    ported.load_state_dict(weights)
    logits = ported(torch.from_numpy(images).movedim(-1, 1)).detach().numpy()
    assert np.abs(logits - jax.jit(lambda: model.apply(variables, images, train=False))()).max() < 2e-5

    weights["blocks.1.attn.proj.weight"] = weights["blocks.1.attn.proj.weight"].T.contiguous()
    save_file(weights, out := tmp_path / "slip.safetensors")
    comparison = compare(flax, Request(*port, Checkpoint(out)))
    assert not comparison.equivalent and "blocks.1.attn.proj.weight" in str(comparison.mismatches)
    with pytest.raises(VitspecError, match="convert writes checkpoints for PyTorch"):
        convert(Request(*port, Checkpoint(out)), Request(path, HERE), out)


def test_checkpoints_as_each_library_saves_them(tmp_path):
    import equinox
    import jax
    from flax import nnx
    from orbax.checkpoint import PyTreeCheckpointer

    def loaded(path, file):
        return Host(Request(path, HERE, Checkpoint(tmp_path / file)), "A").open(False).weights

    path = edited(tmp_path, "equinox_vit")
    model = imported(path).Model(jax.random.key(7))
    equinox.tree_serialise_leaves(tmp_path / "a.eqx", model)
    assert np.array_equal(loaded(path, "a.eqx")["layers.0.mlp.layers.1.weight"], model.layers[0].mlp.layers[1].weight)

    path = edited(tmp_path, "nnx_vit")
    model = imported(path).Model(rngs=nnx.Rngs(7))
    parameters = nnx.state(model, nnx.Param)
    PyTreeCheckpointer().save(tmp_path / "orbax", parameters)
    np.savez(tmp_path / "a.npz", **{"/".join(map(str, key)): leaf[...] for key, leaf in nnx.to_flat_state(parameters)})
    for file in ("orbax", "a.npz"):
        assert np.array_equal(loaded(path, file)["layers.0.up.kernel"], model.layers[0].up.kernel[...])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:500])
    with pytest.raises(VitspecError, match="cut.npz is truncated"):
        loaded(path, "cut.npz")


def test_checkpoints_as_a_training_run_leaves_them(tmp_path):
    import jax
    import orbax.checkpoint as ocp
    from flax import nnx

    path = edited(tmp_path, "nnx_vit")

    def loaded(file, key=None):
        request = Request(path, HERE, Checkpoint(tmp_path / file, key))
        return Host(request, "A").open(False).weights["layers.0.up.kernel"]

    def filled(number):
        return jax.tree.map(lambda array: array * 0 + number, parameters)

    parameters = nnx.to_pure_dict(nnx.state(imported(path).Model(rngs=nnx.Rngs(7)), nnx.Param))
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in (9, 10):
            state = {"params": filled(step) | {"seed": jax.random.key(0)}, "key": jax.random.key(1), "step": step}
            items = {"state": state, "ema": filled(-step), "opt": {"mu": filled(0)}}
            saves = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
            manager.save(step, args=ocp.args.Composite(config=ocp.args.JsonSave({"depth": 1}), **saves))
    for sharding in (tmp_path / "run").rglob("_sharding"):  # where Orbax records the devices
        text = sharding.read_text()
        assert str(jax.devices()[0]) in text
        sharding.write_text(text.replace(str(jax.devices()[0]), "cuda:3"))
    (tmp_path / "run" / "11.orbax-checkpoint-tmp" / "state").mkdir(parents=True)

    for file, key, number in [("run", None, 10), ("run", "ema", -10), ("run/9", None, 9), ("run/9/state", None, 9)]:
        assert (loaded(file, key) == number).all()
    with pytest.raises(VitspecError, match="holds no finished Orbax checkpoint"):
        loaded("run/9/config")

    flat = {"/".join(map(str, key)): array for key, array in nnx.traversals.flatten_mapping(parameters).items()}
    halves = {name: array.astype("bfloat16") for name, array in flat.items()}
    np.savez(tmp_path / "half.npz", name="a run", **halves)
    assert np.array_equal(loaded("half.npz").float(), halves["layers/0/up/kernel"].astype("float32"))
    np.savez(tmp_path / "bytes.npz", **{name: array.astype("float8_e4m3fn") for name, array in flat.items()})
    with pytest.raises(VitspecError, match="does not say which type"):
        loaded("bytes.npz")


def test_a_linen_module_with_its_variables_becomes_the_reference(tmp_path):
    import jax

    model, images = imported(edited(tmp_path, "linen_vit")).Model(), torch.rand(2, 3, 8, 8)
    given = images.movedim(1, -1).numpy()
    shapes, random = jax.eval_shape(lambda: model.init(jax.random.key(0), given, train=False)), np.random.default_rng(0)
    variables = jax.tree.map(lambda leaf: 0.3 * random.standard_normal(leaf.shape, np.float32), shapes)
    expected = jax.jit(lambda: model.apply(variables, given, train=False))()
    assert np.allclose(vitspec.to_reference((model, variables))(images).detach(), expected, atol=1e-5)
