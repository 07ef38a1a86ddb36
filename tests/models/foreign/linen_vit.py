"""Flax linen, with its blocks in a scan, and no argument for the image."""

import flax.linen as nn
import jax
import jax.numpy as jnp


def activate(x):
    return jax.nn.gelu(x, approximate=False)


class Layer(nn.Module):
    heads: int
    mlp_dim: int
    dropout: float

    @nn.compact
    def __call__(self, tokens, deterministic):
        width = tokens.shape[-1]
        normed = nn.LayerNorm(name="norm")(tokens)
        q, k, v = (nn.DenseGeneral((self.heads, width // self.heads), name=name)(normed) for name in "qkv")
        scores = jnp.einsum("bihd,bjhd->bhij", q, k) / jnp.sqrt(q.shape[-1])
        mixed = jnp.einsum("bhij,bjhd->bihd", jax.nn.softmax(scores), v)
        tokens += nn.DenseGeneral(width, (-2, -1))(mixed)
        hidden = activate(nn.Dense(self.mlp_dim)(nn.LayerNorm()(tokens)))
        return tokens + nn.Dropout(self.dropout)(nn.Dense(width)(hidden), deterministic), None


class Model(nn.Module):
    patch_size: int = 4
    width: int = 16
    depth: int = 2
    heads: int = 2
    mlp_dim: int = 24
    num_classes: int = 5
    dropout: float = 0.1

    @nn.compact
    def __call__(self, images, *, train):
        side = (self.patch_size,) * 2
        tokens = nn.Conv(self.width, side, side, "VALID", name="embed")(images).reshape(len(images), -1, self.width)
        token = self.param("token", nn.initializers.normal(), (self.width,))
        tokens = jnp.concatenate([jnp.broadcast_to(token, (len(images), 1, self.width)), tokens], 1)
        tokens += self.param("positions", nn.initializers.normal(), tokens.shape[1:])
        layers = nn.scan(
            nn.remat(Layer, static_argnums=(2,)),
            variable_axes={"params": 0},
            split_rngs={"params": True, "dropout": True},
            in_axes=nn.broadcast,
            length=self.depth,
        )
        tokens, _ = layers(self.heads, self.mlp_dim, self.dropout, name="layers")(tokens, not train)
        return nn.Dense(self.num_classes, name="head")(nn.LayerNorm()(tokens[:, 0]))
