import importlib
import math
from dataclasses import replace
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vitspec.implementations.sizes import MINIMAL, simpler, squared, stream
from vitspec.strategies import images, sizes

quick = settings(max_examples=50, derandomize=True, database=None, deadline=None)


def draw_sizes(seed, count):
    return sorted(islice(stream(seed), count), key=lambda size: size.cost)


def check_rules(size):
    patches = size.grid[0] * size.grid[1]
    assert len({size.batch, patches, patches + 1, size.width, size.heads, size.head_size}) == 6
    assert min(size.heads, size.batch, size.patch, size.depth, *size.grid) >= 2
    assert size.head_size % 4 == 0 and 8 <= size.head_size < 64
    assert size.width <= 64 and patches <= 30 and size.depth <= 4


@quick
@given(sizes())
def test_drawn_shrunk_and_squared_sizes_keep_their_axes_apart(size):
    for each in (size, squared(size), *simpler(size)):
        check_rules(each)
    assert len(set(squared(size).grid)) == 1
    assert all(each.cost <= size.cost for each in simpler(size))


@pytest.mark.parametrize("seed", range(6))
def test_twelve_sizes_have_every_trait(seed):
    pool = draw_sizes(seed, 12)
    assert replace(pool[0], seed=0) == MINIMAL
    assert len({replace(size, seed=0) for size in pool}) == len({size.seed for size in pool}) == 12
    assert [size.cost for size in pool] == sorted(size.cost for size in pool)
    assert {(rows > columns) - (rows < columns) for rows, columns in (size.grid for size in pool)} == {-1, 0, 1}
    assert any(math.isqrt(size.head_size) ** 2 != size.head_size for size in pool)
    assert any(size.depth >= 3 for size in pool)
    assert len({size.channels for size in pool}) >= 3
    assert sum(size.dropout for size in pool) == 4


def test_sizes_depend_on_the_seed_and_not_on_imported_modules(tmp_path, monkeypatch):
    before = draw_sizes(3, 24)
    (tmp_path / "many_constants.py").write_text(f"NUMBERS = {list(range(101, 256))}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("many_constants")
    assert draw_sizes(3, 24) == before != draw_sizes(4, 24)


def test_a_seed_gives_the_same_sizes_on_every_version():
    """A `Replay` line must meet its case under any version of Python and of Hypothesis."""
    drawn = [(size.grid, size.patch, size.width, size.seed) for size in islice(stream(3), 1, 4)]
    assert drawn == [((3, 5), 5, 36, 1031170), ((3, 2), 3, 64, 976899), ((4, 4), 2, 60, 865284)]


@settings(quick, max_examples=10)
@given(st.data())
def test_images_follow_a_size_or_a_shape(data):
    size = data.draw(sizes(form="tall", channels=3))
    batch = data.draw(images(size, dtype=torch.float64))
    assert batch.shape == (size.batch, 3, *size.image) and batch.dtype == torch.float64
    assert batch.shape[2] > batch.shape[3] and batch.std() > 0
    assert data.draw(images((1, 4, 6), batch=5)).shape == (5, 1, 4, 6)
