"""Keras 3: a functional model with a layer of its own, and a subclass around the same."""

import keras
from keras import layers


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=shape[1:], initializer="random_normal")

    def call(self, tokens):
        return tokens + self.table


def build_model(image_size=8, patch_size=4, dim=16, depth=1, heads=2, num_classes=5):
    images = keras.Input((image_size, image_size, 3))
    tokens = Positions()(layers.Reshape((-1, dim))(layers.Conv2D(dim, patch_size, patch_size)(images)))
    for _ in range(depth):
        normed = layers.LayerNormalization()(tokens)
        tokens = tokens + layers.MultiHeadAttention(heads, dim // heads)(normed, normed)
        hidden = layers.Dense(2 * dim, "gelu")(layers.LayerNormalization()(tokens))
        tokens = tokens + layers.Dropout(0.1)(layers.Dense(dim)(hidden))
    pooled = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(tokens))
    return keras.Model(images, layers.Dense(num_classes, name="head")(pooled))


class Subclassed(keras.Model):
    def __init__(self, patch_size=4, dim=16, heads=2, **options):
        super().__init__(**options)
        self.embed, self.positions = layers.Conv2D(dim, patch_size, patch_size), Positions()
        self.norms = [layers.LayerNormalization() for _ in range(3)]
        self.attend = layers.MultiHeadAttention(heads, dim // heads)
        self.mlp = keras.Sequential([layers.Dense(2 * dim, "relu"), layers.Dense(dim), layers.Dropout(0.1)])

    def call(self, images):
        grid = self.embed(images)
        tokens = self.positions(keras.ops.reshape(grid, (len(grid), -1, grid.shape[-1])))
        normed = self.norms[0](tokens)
        tokens = tokens + self.attend(normed, normed)
        tokens = tokens + self.mlp(self.norms[1](tokens))
        return keras.ops.mean(self.norms[2](tokens), 1)
