"""From the last block's tokens to what the model returns."""

import torch
from torch import nn

from .common import Norm, separate


class AttentionPool(nn.Module):
    """One learned query attends to the patches."""

    def __init__(self, o):
        super().__init__()
        self.fault, self.heads = o.fault, o.num_heads
        self.probe = nn.Parameter(torch.randn(1, 1, o.embed_dim))
        self.q, self.k, self.v, self.out = (nn.Linear(o.embed_dim, o.embed_dim) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in (self.q(self.probe), self.k(x), self.v(x))
        )
        scores = q @ k.mT * q.shape[-1] ** -0.5
        if self.fault == "pool_softmax_over_heads":
            return self.out((scores.softmax(1) @ v).flatten(1))  # fault: pool_softmax_over_heads
        return self.out((scores.softmax(-1) @ v).flatten(1))


class Readout(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.o = o
        width = o.embed_dim * (2 if o.pooling == "class_and_mean" else 1)
        self.norm = Norm(o, width if o.final_norm == "after_pooling" and o.returns != "tokens" else o.embed_dim)
        if o.fault == "final_norm_missing":
            self.norm = nn.Identity()  # fault: final_norm_missing
        self.attention_pool = AttentionPool(o) if o.pooling == "attention" else None
        if o.returns in ("logits", "log_probs"):
            classes = o.num_classes
            if o.fault == "one_class_too_many":
                classes += 1  # fault: one_class_too_many
            self.hidden = nn.Linear(width, width) if o.classifier == "mlp" else None
            self.head = nn.Linear(width, classes, bias=o.classifier != "projection")
            self.second_head = nn.Linear(o.embed_dim, classes) if o.distillation else None

    def mean(self, x, patches):
        fault = self.o.fault
        if fault == "registers_in_mean":
            return x[:, 1:].mean(1)  # fault: registers_in_mean
        if fault == "mean_skips_first_patch":
            return patches[:, 1:].mean(1)  # fault: mean_skips_first_patch
        if fault == "sum_for_mean":
            return patches.sum(1)  # fault: sum_for_mean
        if fault == "running_mean":
            pooled = patches[:, 0]
            for token in patches.unbind(1)[1:]:
                pooled = (pooled + token) / 2  # fault: running_mean
            return pooled
        return patches.mean(1)

    def pool(self, x):
        o, (extra, patches) = self.o, separate(self.o, x)
        if o.fault == "reads_first_patch":
            return x[:, 0]  # fault: reads_first_patch
        if o.fault == "reads_register":
            return x[:, 1]  # fault: reads_register
        if o.fault == "reads_first_image":
            return x[0]  # fault: reads_first_image
        if o.fault == "max_of_magnitudes":
            return patches.abs().amax(1)  # fault: max_of_magnitudes
        if o.fault == "class_joined_with_patch":
            return torch.cat([extra[:, 0], patches[:, 0]], -1)  # fault: class_joined_with_patch
        if o.pooling == "class":
            return extra[:, 0]
        if o.pooling == "max":
            return patches.amax(1)
        if o.pooling == "attention":
            return self.attention_pool(patches)
        mean = self.mean(x, patches)
        return mean if o.pooling == "mean" else torch.cat([extra[:, 0], mean], -1)

    def classify(self, pooled, x):
        o = self.o
        if o.fault == "head_activation_missing":
            pooled = self.hidden(pooled)  # fault: head_activation_missing
        elif self.hidden is not None:
            pooled = torch.tanh(self.hidden(pooled))
        logits = self.head(pooled)
        if self.second_head is None:
            return logits
        if o.fault == "second_head_reads_class_token":
            return (logits + self.second_head(pooled)) / 2  # fault: second_head_reads_class_token
        token = separate(o, x)[0][:, 1]
        second = self.second_head(self.norm(token) if o.final_norm == "after_pooling" else token)
        if o.fault == "average_lacks_brackets":
            return logits + second / 2  # fault: average_lacks_brackets
        return (logits + second) / 2

    def finish(self, logits):
        fault = self.o.fault
        if fault == "logits_squeezed":
            return logits.squeeze()  # fault: logits_squeezed
        if fault == "softmax_on_logits":
            return logits.softmax(-1)  # fault: softmax_on_logits
        if fault == "relu_on_logits":
            return logits.relu()  # fault: relu_on_logits
        if fault == "log_softmax_over_batch":
            return logits.log_softmax(0)  # fault: log_softmax_over_batch
        return logits.log_softmax(-1) if self.o.returns == "log_probs" else logits

    def forward(self, x):
        o = self.o
        if o.final_norm == "before_pooling" or o.returns == "tokens":
            x = self.norm(x)
        if o.fault == "tokens_reshaped":
            return x.mT.reshape(x.shape)  # fault: tokens_reshaped
        if o.returns == "tokens":
            return x
        pooled = self.pool(x)
        if o.fault == "pooled_norm_over_batch":
            pooled = self.norm(pooled, axis=(0, 1))  # fault: pooled_norm_over_batch
        elif o.final_norm == "after_pooling":
            pooled = self.norm(pooled)
        if o.fault == "second_output_detached":
            return x, pooled.detach()  # fault: second_output_detached
        if o.returns in ("pooled", "both"):
            return pooled if o.returns == "pooled" else (x, pooled)
        return self.finish(self.classify(pooled, x))
