"""Moved to vitspec.running.guard."""

from vitspec.running.guard import OutOfTime, guarded, time_limit

__all__ = ["OutOfTime", "guarded", "time_limit"]
