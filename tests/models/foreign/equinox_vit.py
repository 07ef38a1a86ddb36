"""Equinox: one image at a time, and a table of sines that is kept from training."""

import equinox as eqx
import jax
import jax.numpy as jnp


class Layer(eqx.Module):
    before: eqx.nn.LayerNorm
    attend: eqx.nn.MultiheadAttention
    between: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP
    drop: eqx.nn.Dropout

    def __init__(self, dim, heads, key):
        first, second = jax.random.split(key)
        self.before, self.between, self.drop = eqx.nn.LayerNorm(dim), eqx.nn.LayerNorm(dim), eqx.nn.Dropout(0.2)
        self.attend = eqx.nn.MultiheadAttention(heads, dim, key=first)
        self.mlp = eqx.nn.MLP(dim, dim, 2 * dim, 1, jax.nn.silu, key=second)

    def __call__(self, tokens, key):
        normed = jax.vmap(self.before)(tokens)
        tokens += self.attend(normed, normed, normed)
        return tokens + self.drop(jax.vmap(self.mlp)(jax.vmap(self.between)(tokens)), key=key)


class Model(eqx.Module):
    embed: eqx.nn.Conv2d
    table: jax.Array
    layers: list[Layer]
    norm: eqx.nn.LayerNorm

    def __init__(self, key, image_size=8, patch_size=4, dim=16, depth=1, heads=2):
        first, *others = jax.random.split(key, depth + 1)
        self.embed = eqx.nn.Conv2d(3, dim, patch_size, patch_size, key=first)
        angles = jnp.arange((image_size // patch_size) ** 2)[:, None] / 100 ** jnp.linspace(0, 1, dim // 2)
        self.table = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1)
        self.layers, self.norm = [Layer(dim, heads, one) for one in others], eqx.nn.LayerNorm(dim)

    def __call__(self, image, *, key):
        tokens = self.embed(image).reshape(self.table.shape[1], -1).T + jax.lax.stop_gradient(self.table)
        for layer, own in zip(self.layers, jax.random.split(key, len(self.layers)), strict=True):
            tokens = layer(tokens, own)
        return self.norm(tokens.mean(0))
