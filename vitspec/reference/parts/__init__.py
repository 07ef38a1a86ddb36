"""The parts of a ViT. Each file has a frozen spec, its shape-checked module, its FLOPs and its words."""

# ruff: noqa: F401
from vitspec.reference.parts.activation import ActivationSpec
from vitspec.reference.parts.attention import AttentionSpec
from vitspec.reference.parts.attention_steps import HeadNormSpec
from vitspec.reference.parts.base import PartSpec, Stream, mapped, walk
from vitspec.reference.parts.class_attention import ClassBlockSpec, ClassBlocksSpec
from vitspec.reference.parts.core import CoreSpec
from vitspec.reference.parts.embedding import PatchEmbedSpec, PatchSpec, StemSpec, TokenSpec
from vitspec.reference.parts.graph import GraphSpec, JoinSpec, Tap
from vitspec.reference.parts.head import AverageSpec, ChainSpec, DenseSpec, ResidualMlpSpec, Steps
from vitspec.reference.parts.maps import (
    ConvSpec,
    GroupNormSpec,
    MapPoolSpec,
    MapSpec,
    MergeSpec,
    PadSpec,
    PatchPoolSpec,
    ResampleSpec,
    SpreadSpec,
    UnfoldSpec,
)
from vitspec.reference.parts.masking import PixelLossSpec, RestoreSpec
from vitspec.reference.parts.mlp import MlpSpec
from vitspec.reference.parts.norm import NormSpec
from vitspec.reference.parts.pooling import AnyPoolSpec, AttentionPoolSpec, Pooling, PoolSpec, ScorePoolSpec
from vitspec.reference.parts.residual import BlockSpec, BranchSpec, ParallelSpec, Placement, ResidualSpec, ShortcutSpec
from vitspec.reference.parts.steps import (
    AffineSpec,
    BatchNormSpec,
    ChannelsSpec,
    FactorSpec,
    PrefixSpec,
    TableSpec,
    TakeSpec,
)
