"""Each group of primitives is held to JAX's values and gradients, by the proof that models get."""

import pytest
from foreign_helpers import needs

pytestmark = [pytest.mark.apart, needs("jax")]

# `x` is [2, 4, 6, 3]. One compilation serves a whole group.
GROUPS = {
    "pointwise": """
        jnp.exp2(x), jnp.expm1(x), jnp.log1p(x * x), jnp.tan(x / 9), jnp.arctan2(x, 1 + x * x), jnp.sinh(x), abs(x) ** 1.5,
        x**3, x % 0.7, jnp.round(3 * x), lax.round(3 * x), jnp.sign(x), jnp.floor(x), lax.clamp(-0.5, x, 0.5),
        lax.erf_inv(jnp.tanh(x) / 2), jax.nn.softplus(x), jax.nn.relu(x), jax.nn.elu(x), jax.nn.gelu(x, False),
        jnp.where((x > 0) & ~(x > 1) | (x < -1), x, 2.0), (3 * x).astype(int) // 2, jnp.isfinite(x),
        (lax.complex(x, -x) * jnp.exp(1j * x)).imag, lax.select_n((x > 0).astype(jnp.int32) + (x > 1), x, -x, 2 * x)
    """,
    "moves": """
        x[::-1, 1::2], jnp.roll(x, 2, 2), jnp.tile(x, (2, 1, 1, 2)), jnp.repeat(x, 2, 1), jnp.stack([x, -x], 2),
        *jnp.split(x, [1, 4], 2), *jnp.unstack(x, axis=1), lax.reshape(x, (12, 12), (3, 1, 0, 2)), jnp.tril(x),
        lax.pad(x, 0.5, [(0, 0, 0), (1, -1, 1), (-2, 3, 0), (0, 0, 2)]), jnp.pad(x, 1, "reflect"), x * jnp.eye(6, 3)
    """,
    "indices": """
        x[:, jnp.array([[3, 0], [1, 1]])], x[jnp.array([1, 0]), :, jnp.array([5, 2])],
        jnp.take_along_axis(x, jnp.argsort(x, 2), 2), x.at[:, jnp.array([1, 9])].get(mode="fill", fill_value=2.0),
        x.at[:, jnp.array([1, 9])].get(mode="clip"), x.at[:, 1].set(x[:, 0]), x.at[jnp.array([0, 0, 7]), 2].add(x[1, :3]),
        lax.dynamic_slice(x, (0, 3, 1, 0), (2, 2, 2, 3)), lax.dynamic_update_slice(x, x[:1, :2], (5, 1, 0, 0)),
        jax.vmap(lambda sample, at: sample[at])(x, jnp.array([2, 3])), *lax.top_k(x, 2), jnp.sort(x, 1), x.argmax(2), x.argmin(0)
    """,
    "reductions and products": """
        x.sum((0, 2)), x.max(1), x.min((1, 3)), x.prod((0, 3)), x.var(-1), (x > 0).all(0), (x > 0).any(3), x.cumsum(1),
        lax.cumprod(x, 2, reverse=True), jnp.einsum("bhwc,bkwd->wbhkcd", x, x), jnp.einsum("bhwc,bhwc", x, x),
        jnp.outer(x[0, 0, 0], x[1, 1, 1]), jax.image.resize(x, (2, 7, 3, 3), "bicubic"),
        lax.reduce_window(x, 0.0, lax.add, (1, 2, 3, 1), (1, 2, 1, 1), "SAME"),
        lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME")
    """,
    "convolutions": """
        convolved(x, (2, 1), "SAME"), convolved(x, (1, 1), [(1, 1), (2, 2)], rhs_dilation=(1, 2)),
        convolved(x, (1, 1), [(1, 2), (0, 1)], lhs_dilation=(2, 3)), convolved(x, (2, 1), [(1, 1)] * 2, lhs_dilation=(2, 2)),
        convolved(x, (1, 1), "VALID", feature_group_count=3), lax.conv_general_dilated_patches(x, (2, 3), (2, 3), "VALID")
    """,
    "control": """
        *lax.scan(lambda total, row: (total * row + 1, total), x[0, 0], x[1], reverse=True),
        lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), lax.switch(1, [jnp.sin, jnp.exp], x), jax.checkpoint(jnp.tanh)(x),
        lax.fori_loop(0, 3, lambda n, total: total * n + x, x), x * lax.while_loop(lambda n: n < 9, lambda n: 2 * n, 1),
        x @ jnp.linalg.inv(jnp.eye(3) + 0.25), x * jax.random.normal(jax.random.key(1), (3,)),
        jnp.where(jax.random.bernoulli(key, 0.7, x.shape), x, 0)
    """,
}


@pytest.mark.parametrize("group", GROUPS)
def test_primitives_agree_with_jax(group):
    import jax

    from vitspec.frameworks.jax.jaxprs import JaxValue, translate
    from vitspec.frameworks.jax.proving import prove

    def convolved(x, *arguments, **options):
        kernel = x[:, :3, : 3 // options.get("feature_group_count", 1)]
        return jax.lax.conv_general_dilated(
            x, kernel, *arguments, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options
        )

    names = {"jax": jax, "jnp": jax.numpy, "lax": jax.lax, "convolved": convolved}
    with jax.enable_x64(True):
        function = eval(f"lambda x, key: ({GROUPS[group]})", names)
        closed = jax.make_jaxpr(function)(jax.numpy.zeros((2, 4, 6, 3)), jax.random.key(0))
        assert translate(closed, [JaxValue(), JaxValue(is_fresh_key=True)], wide=True).program.instructions
        prove(closed, {})
