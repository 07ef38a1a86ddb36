import pytest

from vitspec.numerics import noise
from vitspec.tracing.recorder import record


@pytest.fixture
def traced():
    """Trace a function of `x`, which is noise of shape [2, 3, 4] unless it is given."""

    def trace(function, x=None, named=None, trainable=(), **options):
        options = {"mean_dropout": True, "split": True, "most_gb": 1.0, "nodes": [], **options}
        x = noise((2, 3, 4)) if x is None else x
        return record(function, x, named or {}, trainable, {}, **options)

    return trace
