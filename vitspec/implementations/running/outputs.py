"""Moved to vitspec.tracing.outputs."""

from vitspec.tracing.outputs import tensors

__all__ = ["tensors"]
