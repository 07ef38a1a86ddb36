"""Join a class token to the stream before its first block takes any step on it.

In class attention that is written `attn(norm(token), context=cat([norm(token), patches]))`, the first block's norm and
query take a parameter alone. They depend on no image, so the trace has them as constants, and its scores look like a
linear layer. Once the token is taken out of `cat([token, patches])`, that block is like those after it.
"""

import torch

from vitspec.recovery.spellings.editing import Gather, make_node, settle, varying_inputs
from vitspec.tracing.graph import Kind, Node, Scope, Trace, Value, no_product, substitute

_TO_THE_SUM = 2  # levels at least from the stream to the sum: the keys, and the weighted values


def join_class_token(trace: Trace, scope: Scope) -> None:
    """Rewrite the trace, if a learned token is computed on, joins the patches, and has a skip connection."""
    for node in scope.nodes:
        if node.name != "add" or not node.output.varying:
            continue
        for token in node.inputs:
            if token.learned and not token.varying and not token.random and token.numel() == node.output.numel():
                join = _join_of(token, scope)
                if join and node.output.level >= join.output.level + _TO_THE_SUM:
                    _take_from_stream(trace, token, join, scope.users[token])
                    return


def _join_of(token: Value, scope: Scope) -> Node | None:
    """Find the move that joins a token to the stream, if some step is taken on the token alone."""
    alone = list(scope.downstream([token], lambda node: not node.output.varying))
    if all(node.kind is Kind.MOVE or node.output.varying for node in alone):
        return None
    for node in scope.downstream([token], lambda node: not node.output.varying and no_product(node)):
        if node.kind is Kind.MOVE and node.output.varying:
            return node
    return None


def _take_from_stream(trace: Trace, token: Value, join: Node, users: list[Node]) -> None:
    index = torch.arange(token.numel()).view(token.shape)
    taken = make_node(join, Gather(index), "take", Kind.MOVE, token, varying_inputs(join)[0])
    for node in users:
        node.args = substitute(node.args, lambda value: taken.output if value is token else value)
        node.inputs = [taken.output if value is token else value for value in node.inputs]
    settle(trace, [taken])
