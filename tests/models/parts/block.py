"""The MLP, and the block that joins both branches to the stream."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from .attention import Attention
from .common import Norm

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}


class MLP(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.o = o
        hidden = 2 * o.embed_dim
        self.up = nn.Linear(o.embed_dim, 2 * hidden if o.gate == "packed" else hidden)
        self.gate = nn.Linear(o.embed_dim, hidden) if o.gate == "split" else None
        self.norm = Norm(o, hidden) if o.mlp_norm else None
        self.down = nn.Linear(hidden, o.embed_dim)

    def activate(self, x):
        fault, function = self.o.fault, ACTIVATIONS[self.o.activation]
        if fault == "activation_missing":
            return x  # fault: activation_missing
        if fault == "activation_twice":
            return function(function(x))  # fault: activation_twice
        if fault == "quick_gelu_digits_swapped":
            return x * torch.sigmoid(1.072 * x)  # fault: quick_gelu_digits_swapped
        if fault == "tanh_gelu_squares":
            return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**2))) / 2  # fault: tanh_gelu_squares
        return function(x)

    def gated(self, x):
        fault = self.o.fault
        gate, value = self.up(x).chunk(2, -1) if self.gate is None else (self.gate(x), self.up(x))
        if fault == "gate_on_wrong_half":
            return self.activate(value) * gate  # fault: gate_on_wrong_half
        if fault == "gate_missing":
            return self.activate(gate)  # fault: gate_missing
        if fault == "gate_not_activated":
            return gate * value  # fault: gate_not_activated
        if fault == "gate_added":
            return self.activate(gate) + value  # fault: gate_added
        return self.activate(gate) * value

    def forward(self, x):
        fault = self.o.fault
        x = self.activate(self.up(x)) if self.o.gate == "none" else self.gated(x)
        if fault == "mlp_norm_over_tokens":
            x = self.norm(x, axis=1)  # fault: mlp_norm_over_tokens
        elif self.norm is not None:
            x = self.norm(x)
        if fault == "activation_after_mlp":
            return self.activate(self.down(x))  # fault: activation_after_mlp
        return self.down(x)


class Block(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.o = o
        self.norm1, self.attention = Norm(o, o.embed_dim), Attention(o)
        self.norm2, self.mlp = Norm(o, o.embed_dim), MLP(o)
        if o.fault == "norm_shared":
            self.norm2 = self.norm1  # fault: norm_shared
        self.gamma1, self.gamma2 = (
            nn.Parameter(torch.full((o.embed_dim,), 0.5)) if o.layer_scale else None for _ in range(2)
        )

    def dropout(self, x):
        fault, rate = self.o.fault, self.o.dropout
        if fault == "dropout_in_eval":
            return F.dropout(x, rate)  # fault: dropout_in_eval
        if fault == "dropout_unscaled" and self.training:
            return x * (torch.rand_like(x) >= rate)  # fault: dropout_unscaled
        if fault == "dropout_shared_by_batch":
            return x * F.dropout(torch.ones_like(x[:1]), rate, self.training)  # fault: dropout_shared_by_batch
        return F.dropout(x, rate, self.training)

    def drop_path(self, x):
        fault, keep = self.o.fault, 1 - self.o.drop_path
        if keep == 1 or not self.training:
            return x
        if fault == "drop_path_unscaled":
            return x * x.new_empty(len(x), 1, 1).bernoulli_(keep)  # fault: drop_path_unscaled
        if fault == "drop_path_shared_by_batch":
            return x * (x.new_empty(1, 1, 1).bernoulli_(keep) / keep)  # fault: drop_path_shared_by_batch
        return x * (x.new_empty(len(x), 1, 1).bernoulli_(keep) / keep)

    def add(self, x, branch, gamma):
        fault = self.o.fault
        branch = self.drop_path(self.dropout(branch))
        if fault == "layer_scale_on_stream":
            return gamma * x + branch  # fault: layer_scale_on_stream
        if fault == "layer_scale_on_sum":
            return gamma * (x + branch)  # fault: layer_scale_on_sum
        if fault == "stream_added_twice":
            return x + (x + branch)  # fault: stream_added_twice
        if fault == "stream_detached":
            return x.detach() + branch  # fault: stream_detached
        return x + (branch if gamma is None else gamma * branch)

    def attention_half(self, x, grid):
        fault = self.o.fault
        if fault == "norm_over_tokens":
            normed = self.norm1(x, axis=1)  # fault: norm_over_tokens
        elif fault == "norm_over_whole_image":
            normed = self.norm1(x, axis=(1, 2))  # fault: norm_over_whole_image
        elif fault == "norm_over_batch":
            normed = self.norm1(x, axis=(0, 1))  # fault: norm_over_batch
        else:
            normed = self.norm1(x)
        if fault == "residual_from_normed":
            return normed + self.attention(normed, grid)  # fault: residual_from_normed
        if fault == "attention_over_batch":
            return x + self.attention(normed.transpose(0, 1), grid).transpose(0, 1)  # fault: attention_over_batch
        return self.add(x, self.attention(normed, grid), self.gamma1)

    def mlp_half(self, x):
        fault = self.o.fault
        if fault == "norm_missing":
            return x + self.mlp(x)  # fault: norm_missing
        if fault == "residual_missing":
            return self.mlp(self.norm2(x))  # fault: residual_missing
        if fault == "branch_halved":
            return x + 0.5 * self.mlp(self.norm2(x))  # fault: branch_halved
        return self.add(x, self.mlp(self.norm2(x)), self.gamma2)

    def forward(self, x, grid):
        if not (self.o.post_norm or self.o.fault == "post_norm"):
            return self.mlp_half(self.attention_half(x, grid))
        x = self.norm1(self.add(x, self.attention(x, grid), self.gamma1))  # fault: post_norm
        if self.o.fault == "post_norm_residual_missing":
            return self.norm2(self.mlp(x))  # fault: post_norm_residual_missing
        return self.norm2(self.add(x, self.mlp(x), self.gamma2))
