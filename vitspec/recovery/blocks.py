"""Walk the stream through the blocks, one branch at a time, and go on after a fault wherever the stream is clear."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vitspec.recovery import attention
from vitspec.recovery.linear import PARTIAL, POOLED, Linear, Misaligned, linear_after, linear_as_it_lies, operand_values
from vitspec.recovery.mlp import read_mlp
from vitspec.recovery.norms import NormFit, fit_norm, is_identity, leading_norm, not_a_norm
from vitspec.recovery.reading import Outside, Reading, Unrecognised, Violation
from vitspec.recovery.residual import Join, check_alignment, find_join, fit_residual, judge_blend
from vitspec.recovery.views import Segment, TensorView, scrambled_at
from vitspec.reference.architecture import AttentionSpec, BlockSpec, MlpSpec, NormSpec, ResidualSpec
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, between, common_caller, no_product, reads

PRE_NORM = "A ViT is pre-norm: x = x + branch(norm(x))."


@dataclass(frozen=True, eq=False)
class Branch:
    first: Linear
    gives: TensorView
    last: str | None  # the role of its last linear layer
    location: Location | None


class BlockWalk:
    def __init__(self, reading: Reading, stream: TensorView, layout: attention.Layout) -> None:
        self.reading, self.stream, self.layout = reading, stream, layout
        self.level = 2
        self.blocks: list[BlockSpec | None] = []
        self.input_norm: NormSpec | None = None

    def run(self) -> None:
        while self._attention_at(self.level):
            part = f"blocks.{len(self.blocks)}"
            self.reading.stage = 2 + len(self.blocks)
            attn, branch = self._attention(f"{part}.attn")
            around_attention = self._rejoin(f"{part}.attn_residual", branch, "attention")
            self.reading.stages[f"{part}.attended"] = self.stream
            self.reading.stage += 0.5
            mlp, around_mlp = None, None
            if self._mlp_follows(branch.location):
                mlp, branch = self._mlp(f"{part}.mlp")
                around_mlp = self._rejoin(f"{part}.mlp_residual", branch, "MLP")
            self.reading.stages[f"{part}.output"] = self.stream
            if attn and around_attention and mlp and around_mlp:
                # A branch's last bias may have been found after the sum.
                attn = replace(attn, projection_bias=f"{part}.attn.proj.bias" in self.reading.sources)
                mlp = replace(mlp, second_bias=f"{part}.mlp.fc2.bias" in self.reading.sources)
                self.blocks.append(BlockSpec(attn, around_attention, mlp, around_mlp))
            else:
                self.blocks.append(None)
        later = (level for level in self.reading.levels if level > self.level and self._attention_at(level))
        if (level := next(later, None)) is not None:
            raise Outside("further linear layers between two blocks", self.reading.levels[level - 1][0].location)

    def _nodes(self, level: int) -> list[Node]:
        return self.reading.levels.get(level, [])

    def _attention_at(self, level: int) -> bool:
        if [all(map(products.is_linear, self._nodes(level + step))) for step in range(3)] != [True, False, False]:
            return False
        others = [node for step in (1, 2) for node in self._nodes(level + step) if products.is_linear(node)]
        if others:
            raise Outside("a branch that runs beside attention, as in parallel blocks", others[0].location)
        return True

    def _first_layer(self, clause: str) -> Linear:
        nodes = self._nodes(self.level)
        operands = operand_values(nodes)
        try:
            first = linear_after(self.stream, nodes, self.reading.scope)
        except Misaligned as misaligned:
            raise self._misread(misaligned, clause) from misaligned
        if len(operands) > 1:
            inputs = [Segment(self.stream, self.stream.at(value)) for value in operands]
            whole = [one.end.read() for one in inputs if one.end.is_complete]
            if any(not (other == whole[0]).all() for other in whole[1:]):
                raise self._different_inputs(inputs, first)
        return first

    def _different_inputs(self, inputs: Sequence[Segment], first: Linear) -> Unrecognised:
        bare = [is_identity(one) for one in inputs]
        if any(bare) and all(plain or fit_norm(self.reading, one) for plain, one in zip(bare, inputs, strict=True)):
            seen = "Some projections of this branch read the normalised stream, and others the raw one."
            return Violation("structure.norm", seen, "Give the same normalised tokens to q, k and v.", first.location)
        return Outside("branches side by side, each with an input of its own", first.location)

    def _misread(self, misaligned: Misaligned, clause: str) -> Unrecognised:
        count = self.stream.shape[0]
        arrived = int((self.stream.at(misaligned.operand).index >= 0).any(1).sum())
        path = between(self.stream.values, [misaligned.operand])
        if misaligned.operand.random or any(
            v.varying and not v.tensor.is_floating_point() for n in path for v in n.inputs
        ):
            return Outside("tokens that are dropped or merged between blocks", misaligned.location)
        if misaligned.how == PARTIAL and clause == "structure.heads":
            seen = "Each head projects only its own slice of the token."
            return Violation(
                clause, seen, "q, k and v are projections of the whole token; split afterwards.", misaligned.location
            )
        if 0 < arrived < count and arrived > self.layout.prefix:
            short = next(node for node in path if node.output.tensor.numel() < self.stream.index.numel())
            seen = f"Only {arrived} of the {count} tokens enter this branch."
            return Violation("shape.stages", seen, "Every block takes and gives [B, T, D].", short.location)
        if arrived == count and misaligned.operand.tensor.numel() == self.stream.index.numel():
            seen = f"A linear layer of this branch reads {misaligned.how}."
            return Violation(
                "shape.stages",
                seen,
                "Keep tokens and features apart.",
                scrambled_at(self.stream, misaligned.operand) or misaligned.location,
            )
        return Outside(f"a layer between blocks that reads {misaligned.how}", misaligned.location)

    def _attention(self, part: str) -> tuple[AttentionSpec | None, Branch]:
        reading = self.reading
        qkv = self._first_layer("structure.heads")
        scores, mixes, after = (self._nodes(self.level + step) for step in (1, 2, 3))
        mixed = [node.output for node in mixes]
        for node in after:
            operand = products.activation(node)
            if reads(operand, [one.output for one in (*qkv.nodes, *scores)]):
                raise Outside(
                    "attention whose result is gated, renormalised or joined by another branch", node.location
                )
        projects = bool(after) and not any(reads(value, self.stream.values) for value in operand_values(after))
        self.level += 3 + projects
        spec, gives = None, None
        with reading.attempt():
            heads, merged = attention.read_attention(reading, part, qkv, scores, mixes, self.layout)
            if projects:
                spec, projection = attention.read_projection(reading, part, heads, merged, after, reading.scope)
                gives = projection.gives
            else:
                spec, gives = replace(heads, projection=False, projection_bias=False), self._unprojected(merged)
        if gives is None and not projects:
            raise Unrecognised("attention that could not be read, with no projection after it", mixed[0].location)
        gives = gives or linear_as_it_lies(after, qkv.order, reading.scope).gives
        return spec, Branch(qkv, gives, f"{part}.proj" if projects else None, scores[0].location)

    def _unprojected(self, merged: TensorView) -> TensorView:
        try:
            if merged.shape != self.stream.shape:
                raise Unrecognised(
                    "heads that do not add up to the width, with no projection after them", merged.location
                )
            path = self.reading.scope.downstream(merged.values, lambda node: node.kind is Kind.MOVE)
            step = next((node for node in path if node.kind is not Kind.MOVE), None)
            if step and step.name in ("mean", "sum"):
                raise Misaligned(POOLED, step, step.output)
            check_alignment(self.stream, merged, find_join(merged, self.reading.scope))
        except Misaligned as misaligned:
            raise attention.merge_fault(merged, misaligned) from misaligned
        return merged

    def _mlp_follows(self, location: Location | None) -> bool:
        first, second = self._nodes(self.level), self._nodes(self.level + 1)
        with self.reading.attempt():
            if self._attention_at(self.level):
                raise Violation(
                    "structure.mlp",
                    "Attention follows attention, with no MLP between.",
                    "A block is attention, then an MLP.",
                    self._caller(first),
                )
            rows = products.activation(first[0]).tensor.numel() if first else 0
            if not second or rows * len(first) < self.stream.index.numel() / 2:
                raise Violation(
                    "structure.mlp", "No MLP follows this attention.", "A block is attention, then an MLP.", location
                )
            return True
        return False

    def _caller(self, nodes: Sequence[Node]) -> Location | None:
        """The line that starts a branch: that of its norm, if it has one."""
        steps = [node for node in between(self.stream.values, operand_values(nodes)) if node.kind is not Kind.MOVE]
        return (steps or nodes)[0].location

    def _mlp(self, part: str) -> tuple[MlpSpec | None, Branch]:
        first, nodes = self._first_layer("structure.mlp"), self._nodes(self.level + 1)
        if any(reads(value, self.stream.values) for value in operand_values(nodes)):
            seen = "The MLP has a single linear layer."
            raise Violation("structure.mlp", seen, "Expected linear, non-linearity, linear.", first.location)
        self.level += 2
        with self.reading.attempt():
            spec, second = read_mlp(self.reading, part, first, nodes, self.reading.scope)
            return spec, Branch(first, second.gives, f"{part}.fc2", second.location)
        second = linear_as_it_lies(nodes, first.order, self.reading.scope)
        return None, Branch(first, second.gives, None, second.location)

    def _rejoin(self, part: str, branch: Branch, what: str) -> ResidualSpec | None:
        reading, stream, normed = self.reading, self.stream, branch.first.reads
        if branch.gives.shape != stream.shape:
            raise Outside(f"an {what} that changes the width of the stream", branch.gives.location)
        join = find_join(branch.gives, reading.scope)
        after = leading_norm(reading, join.stream, reading.scope.cuts(join.stream.values, no_product))
        if not self.blocks and what == "attention":
            stream = self._past_input_norm(normed, join, after)
        self.stream = join.stream
        spec, placement, norm = None, "pre", None
        before = Segment(stream, normed)
        with reading.attempt():
            if not is_identity(before):
                if not (fit := fit_norm(reading, before)):
                    raise not_a_norm(before, f"before the {what}")
                norm = fit.assign(reading, f"{part}.norm")
            elif after:
                placement, norm, self.stream = "post", after.assign(reading, f"{part}.norm"), after.gives
                seen = f"The norm comes after the sum (post-norm), so the {what} reads the raw stream."
                reading.find(
                    "structure.norm",
                    seen,
                    f"{PRE_NORM} nn.TransformerEncoderLayer needs norm_first=True.",
                    after.location,
                )
            else:
                reading.find(
                    "structure.norm", f"No norm comes before the {what}.", PRE_NORM, join.location or branch.location
                )
            spec = ResidualSpec(norm, placement)  # type: ignore[arg-type]
        with reading.attempt():
            blend = fit_residual(reading, stream, normed, branch.gives, join)
            location = join.location or self._replaced_at(before, branch)
            judge_blend(reading, blend, what, location)
            reading.assign(part, location)
            reading.assign(f"{part}.scale", location, weight=blend.layer_scale)
            if blend.late_bias and (not branch.last or f"{branch.last}.bias" in reading.sources or blend.layer_scale):
                raise Unrecognised("a constant that is added to the stream", location)
            if blend.late_bias and branch.last:
                reading.assign(branch.last, None, bias=blend.late_bias * (1 / blend.branch_weight))
            if spec:
                spec = replace(spec, placement="shared") if blend.from_normed else spec
                scaled = blend.layer_scale is not None
                return replace(
                    spec, layer_scale=scaled, skip_weight=blend.skip_weight, branch_weight=blend.branch_weight
                )
        return None

    def _replaced_at(self, before: Segment, branch: Branch) -> Location | None:
        """A missing sum has no operator, so show the line that calls the branch."""
        last = branch.gives.values[0].node
        return common_caller((before.path or branch.first.nodes)[0], last) if last else None

    def _past_input_norm(self, normed: TensorView, join: Join, after: NormFit | None) -> TensorView:
        """Step over a norm that the whole stream goes through, unless it is the first branch's own."""
        reading = self.reading
        fit = leading_norm(reading, self.stream, reading.scope.cuts(self.stream.values, no_product))
        if fit is None:
            return self.stream
        if is_identity(Segment(fit.gives, normed)):
            following = self._nodes(self.level)
            ends = (
                after
                and following
                and is_identity(Segment(after.gives, after.gives.at(products.activation(following[0]))))
            )
            if not (join.node and ends and after and len(reading.scope.users[after.gives.values[0]]) > 1):
                return self.stream
        self.input_norm = fit.assign(reading, "input_norm")
        return fit.gives
