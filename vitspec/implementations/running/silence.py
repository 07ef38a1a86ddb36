"""Moved to vitspec.running.silence."""

from vitspec.running.silence import silenced

__all__ = ["silenced"]
