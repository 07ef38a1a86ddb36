"""Where a node comes from: the lines that the exporter recorded, or else the node's own name."""

import ast
import re
from contextlib import suppress

from onnx import NodeProto

from vitspec.locations import Place, Recorded

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in (\S+)(?:\n {2,}(?!\s*File ")\s*(.*))?')
_PLUMBING = re.compile(r"^<|-packages[/\\](torch|einops|jaxtyping|beartype)[/\\]")


class Places:
    """The files that an ONNX model names are another machine's, so they are never opened."""

    def __init__(self, file: str) -> None:
        self.file = file
        self._functions: dict[tuple[str, str, str], Recorded] = {}

    def of(self, node: NodeProto, number: int) -> Place:
        """`number` counts from 1, and stands in for a line."""
        told = {entry.key: entry.value for entry in node.metadata_props}
        module, lines = _module(node, told), list[tuple[Recorded, int]]()
        for file, line, name, source in _FRAME.findall(told.get("pkg.torch.onnx.stack_trace", "")):
            if not _PLUMBING.search(file):
                # Every class has a `forward`, and the line that calls it tells them apart.
                key = file, name, str(lines[-1][1]) if lines else ""
                code = self._functions.setdefault(key, Recorded(file, name))
                code.sources[int(line)] = source.strip()
                lines.append((code, int(line)))
        if not lines:
            spelled = f"{node.output[0] if node.output else '_'} = {node.op_type}({', '.join(node.input)})"
            lines = [(Recorded(self.file, f"node {node.name or number}", {number: spelled}), number)]
        return Place(tuple(lines), module)


def _module(node: NodeProto, told: dict[str, str]) -> str:
    with suppress(ValueError, SyntaxError, TypeError, LookupError):  # from another exporter, or absent
        return str(ast.literal_eval(told["pkg.torch.onnx.name_scopes"])[-2])
    scopes = node.name.strip("/").split("/")[:-1]
    # A list is told twice, as in /blocks/blocks.0/attn/MatMul.
    kept = (one for one, after in zip(scopes, [*scopes[1:], ""], strict=False) if not after.startswith(f"{one}."))
    return ".".join(kept)
