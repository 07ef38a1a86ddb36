"""vitspec.lock, and writing files whole."""

import os
import re
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vitspec.config.lock import changes, entry_for, read_lock, update_lock
from vitspec.config.plan import RunPlan
from vitspec.config.project import load_project
from vitspec.errors import VitspecError
from vitspec.files import write_whole
from vitspec.folding import fold_blocks, unfold_blocks
from vitspec.implementations.finding.names import expand

FACTS = {"norm_eps": 1e-6, "blocks.2.mlp.activation": "relu"} | {f"blocks.{index}.attn.heads": 3 for index in range(12)}


@pytest.fixture
def path(repo):
    return repo / "vitspec.lock"


def test_the_file_is_small_and_reads_back(path):
    update_lock(path, {"modèle.vit": FACTS})
    assert path.read_text(encoding="utf-8").splitlines()[2:] == [
        "format = 1",
        "",
        '[architecture."modèle.vit"]',
        '"blocks.0-11.attn.heads" = 3',
        '"blocks.2.mlp.activation" = "relu"',
        "norm_eps = 1e-06",
    ]
    assert read_lock(path) == {"modèle.vit": FACTS}
    path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert read_lock(path) == {"modèle.vit": FACTS}


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(st.from_regex(r"(blocks\.[0-5]\.)?[ab]", fullmatch=True), st.sampled_from([1, 1.0, True, "1"])))
def test_folding_loses_nothing(facts):
    assert repr(sorted(unfold_blocks(fold_blocks(facts)).items())) == repr(sorted(facts.items()))


def test_an_update_replaces_its_own_entry_only(path):
    update_lock(path, {"pkg.vit:ViT": FACTS, "pkg.other": FACTS})
    update_lock(path, {"src/pkg/vit.py:ViT": {"norm_eps": 1e-5}})
    assert read_lock(path) == {"pkg.other": FACTS, "src/pkg/vit.py:ViT": {"norm_eps": 1e-5}}


def test_changes_show_before_and_after():
    after = {key: 4 if value == 3 else value for key, value in FACTS.items() if key != "norm_eps"}
    assert changes(FACTS, after) == ["norm_eps: 1e-06 -> absent", "blocks.0-11.attn.heads: 3 -> 4"]


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("pkg/vit.py", "pkg.vit"),
        ("src/pkg/vit/__init__.py", "pkg.vit"),
        ("pkg.vit:ViT", "pkg.vit"),
        ("pkg.one", "pkg.one:ViT"),
        ("pkg.two.small", "pkg.two:small"),
        ("pkg.two:large", None),
        ("pkg.two", None),
        ("timm:vit_tiny_patch16_224", None),
    ],
)
def test_an_entry_is_found_under_other_spellings(name, entry):
    assert entry_for(name, dict.fromkeys(["pkg.vit", "pkg.one:ViT", "pkg.two:small", "pkg.two:base"], FACTS)) == entry


def test_a_model_without_its_own_entry_is_told_so(repo):
    own, borrower, stranger = RunPlan(
        load_project(), ["pkg/vit.py", "pkg.vit:ViT", "new"], {}, {"pkg.vit": FACTS}
    ).jobs(expand)
    assert (own.settings.locked, own.lock_note) == (FACTS, None)
    assert borrower.settings.locked == FACTS and "Compared with pkg.vit" in borrower.lock_note
    assert stranger.settings.locked is None and "has no entry for new. Run" in stranger.lock_note
    (renamed,) = RunPlan(load_project(), ["new"], {}, {"pkg.vit": FACTS}).jobs(expand)
    assert "has no entry for new, only for pkg.vit" in renamed.lock_note


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2", "has format 2, and this vitspec reads format 1. Upgrade"),
        ("", "does not begin with the line `format = 1`"),
        ("format = 1", "has no [architecture"),
        ("format = 1\n[architecture.a]\n", "the entry for a holds no facts"),
        ("format = 1\n[architecture.a]\nnorm_eps = [1]", "norm_eps of a must be"),
        ('format = 1\n[architecture.a]\n"drawn.least_depth" = "six"', "must be a whole number"),
        ('format = 1\n[architecture.a]\n"drawn.least_side" = 6.5', "least_side of a must be a whole number"),
        ("format = 1\n[architecture.a]\n<<<<<<< HEAD\n", "line 3"),
    ],
)
def test_a_broken_file_is_refused_and_left_alone(path, text, message):
    path.write_text(text)
    with pytest.raises(VitspecError, match=re.escape(message)):
        update_lock(path, {"b": FACTS})
    assert path.read_text() == text


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    write_whole(tmp_path / "new/file", "old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_whole(tmp_path / "new/file", b"new")
    assert [(file.name, file.read_text()) for file in (tmp_path / "new").iterdir()] == [("file", "old")]


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(VitspecError, match="Cannot write"):
        write_whole(tmp_path, "text")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_whole(pipe, "text")
        assert reader.read() == "text"
    assert stat.S_ISFIFO(pipe.stat().st_mode)
