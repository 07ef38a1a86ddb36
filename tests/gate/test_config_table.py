"""[tool.vitspec] and the command line's options."""

import re
from pathlib import Path

import pytest

from vitspec.compat import tomllib
from vitspec.config.options import from_command_line
from vitspec.config.plan import RunPlan
from vitspec.config.project import load_project
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.finding.names import expand

FULL = """
[tool.vitspec]
implementations = ["mypkg.vit", "src/mypkg/légacy.py:ViT", "timm:vit_*"]
arguments = { qkv_bias = true, depth = 3 }
examples = 5
seed = 2
device = "cuda"
strict = true
input = [3, 8, 12]
time-limit = 30
memory-limit = 1.5

[tool.vitspec.waive]
"scaling.attention" = "entraîné ainsi"
structure.final-norm = "unquoted"

[tool.vitspec.overrides."mypkg.légacy:ViT"]
arguments = { depth = 2 }
waive = { structure.norm = "post-norm" }

[tool.vitspec.overrides."timm:vit_tiny*"]
seed = 9
"""
WAIVERS = {"scaling.attention": "entraîné ainsi", "structure.final-norm": "unquoted"}


def load(text, encoding="utf-8", newline="\n"):
    Path("pyproject.toml").write_text(text, encoding=encoding, newline=newline)
    return load_project()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8", "\r\n"), ("utf-8-sig", "\r\n")])
def test_every_key_reaches_the_settings(repo, encoding, newline):
    settings = load(FULL, encoding, newline).settings("mypkg.vit", {})
    assert settings == Settings({"qkv_bias": True, "depth": 3}, 5, 2, "cuda", True, (3, 8, 12), 30, 1.5, WAIVERS)


def test_overrides_add_to_the_shared_options_under_any_spelling(repo):
    project = load(FULL)
    for spelling in ("mypkg.légacy.ViT", "./src/mypkg/légacy.py:ViT", f"{repo}/src/mypkg/légacy.py:ViT"):
        settings = project.settings(spelling, {})
        assert settings.arguments == {"qkv_bias": True, "depth": 2}
        assert settings.waivers == WAIVERS | {"structure.norm": "post-norm"}
    assert [project.settings(f"timm:vit_{size}_patch16_224", {}).seed for size in ("tiny", "base")] == [9, 2]


def test_the_command_line_comes_first(repo):
    given = from_command_line(["depth=4"], {"seed": 0, "input": "1,4,4", "examples": None})
    settings = load(FULL).settings("timm:vit_tiny_patch16_224", given)
    assert (settings.arguments["depth"], settings.seed, settings.input_shape, settings.examples) == (4, 0, (1, 4, 4), 5)


def test_paths_start_at_the_project_from_a_subfolder_too(repo, monkeypatch):
    load(FULL.replace("seed = 2", 'json = "out/report.json"'))
    (repo / "docs").mkdir()
    monkeypatch.chdir(repo / "docs")
    project = load_project()
    assert project.implementations == ["mypkg.vit", "../src/mypkg/légacy.py:ViT", "timm:vit_*"]
    assert project.name("../src/mypkg/légacy.py:ViT") == "src/mypkg/légacy.py:ViT"
    assert project.report_path("json") == repo / "out/report.json"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('implementation = ["a"]', "unknown key 'implementation'. Did you mean implementations?"),
        ("time_limit = 3", "Did you mean time-limit"),
        ("zzz = 3", "The keys are implementations, "),
        ('implementations = "a"', "implementations must be a list of names"),
        ("examples = true", "examples must be a whole number above 0, not True"),
        ("seed = -1", "seed must be a whole number"),
        ('strict = "false"', "strict must be true or false"),
        ("input = [8]", "input must be two to four sizes"),
        ("time-limit = nan", "time-limit must be a number of seconds"),
        ('waive = ["scaling.attention"]', "waive must be a table"),
        ('waive = { "scaling.atention" = "why" }', "not a clause. Did you mean scaling.attention"),
        ('waive = { "scaling.attention" = " " }', "a waiver needs a reason"),
        ("waive = { scaling.attention = true }", "a waiver needs a reason"),
        ('implementations = ["pkg.vit"]\noverrides."pkg.vitt".seed = 1', "implementations. Did you mean pkg.vit?"),
        ('overrides."pkg.vit".sede = 1', "[tool.vitspec.overrides.\"pkg.vit\"]: unknown key 'sede'. Did you mean seed"),
        ("seed = 1\nstrict = yes\n", "line 3"),
        ('seed = 1\nimplementations = ["a",', "line 3, the end of the file"),
    ],
)
def test_a_mistake_is_named(repo, text, message):
    with pytest.raises(VitspecError, match=re.escape(message)) as raised:
        load(f"[tool.vitspec]\n{text}")
    assert "pyproject.toml" in str(raised.value)


def test_another_encoding_is_refused_with_its_line(repo):
    with pytest.raises(VitspecError, match=r"not UTF-8 \(at line 3\)"):
        load(FULL, encoding="cp1252")


def test_argument_values_are_literals_or_else_text():
    texts = ["a=2", "b=1e-6", "c=(8, 12)", "d=None", "e=false", "f=mean", "g=a=b", "h=", "i='2'"]
    values = [2, 1e-6, (8, 12), None, False, "mean", "a=b", "", "2"]
    assert from_command_line(texts, {})["arguments"] == dict(zip("abcdefghi", values, strict=True))
    with pytest.raises(VitspecError, match="KEY=VALUE"):
        from_command_line(["depth"], {})
    with pytest.raises(VitspecError, match="two to four sizes"):
        from_command_line([], {"input": "3x8x8"})


def test_the_documented_tables_load(repo):
    page = (Path(__file__).parents[2] / "docs/gate.md").read_text(encoding="utf-8")
    tables = [block for block in re.findall(r"```toml\n(.*?)```", page, re.DOTALL) if "[tool.vitspec" in block]
    tables.append("[tool.vitspec]\n" + "\n".join(re.findall(r"^\| `([a-z-]+ = .*?)` \|", page, re.MULTILINE)))
    for text in tables:
        assert load(text).table == tomllib.loads(text)["tool"]["vitspec"] != {}


def test_a_wildcard_stands_for_files_from_a_subfolder_too(repo, monkeypatch):
    for name in ("zoo/b.py", "zoo/a.py", "zoo/more/c.py", "zoo/notes.txt"):
        (repo / name).parent.mkdir(exist_ok=True), (repo / name).touch()
    (repo / "pyproject.toml").write_text('[tool.vitspec]\nimplementations = ["zoo/**/*.py:ViT", "none/*.py"]')
    monkeypatch.chdir(repo / "zoo")
    project = load_project()
    *found, none = RunPlan(project, project.implementations, {}, {}).jobs(expand)
    assert [job.impl for job in found] == ["a.py:ViT", "b.py:ViT", "more/c.py:ViT"]
    assert none.error.startswith("No file matches ../none/*.py")
