"""Flax nnx, from its stock attention, with the channels first."""

import jax
from flax import nnx


class Layer(nnx.Module):
    def __init__(self, dim, heads, dropout, rngs):
        self.before, self.between = nnx.LayerNorm(dim, rngs=rngs), nnx.LayerNorm(dim, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(
            heads, dim, dropout_rate=dropout, broadcast_dropout=False, decode=False, rngs=rngs
        )
        self.up, self.down = nnx.Linear(dim, 2 * dim, rngs=rngs), nnx.Linear(2 * dim, dim, rngs=rngs)

    def __call__(self, tokens):
        tokens += self.attend(self.before(tokens))
        return tokens + self.down(nnx.relu(self.up(self.between(tokens))))


class Model(nnx.Module):
    def __init__(self, image_size=8, patch_size=4, dim=16, depth=1, heads=2, dropout=0.1, *, rngs):
        self.embed = nnx.Conv(3, dim, (patch_size, patch_size), patch_size, padding="VALID", rngs=rngs)
        self.positions = nnx.Param(jax.random.normal(rngs(), ((image_size // patch_size) ** 2, dim)))
        self.layers = nnx.List([Layer(dim, heads, dropout, rngs) for _ in range(depth)])
        self.norm = nnx.LayerNorm(dim, rngs=rngs)

    def __call__(self, images):
        grid = self.embed(images.transpose(0, 2, 3, 1))
        tokens = grid.reshape(len(grid), -1, grid.shape[-1]) + self.positions[...]
        for layer in self.layers:
            tokens = layer(tokens)
        return self.norm(tokens).mean(1)
