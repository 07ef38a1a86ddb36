"""`--vit-html-dir`: an index, and a page for each model."""

import re

import pytest
from gate_samples import SCALE_BY_WIDTH, failing, passing, unloadable, write_model

from vitspec.errors import VitspecError
from vitspec.suite.report_files import PageFolder, page_name

NAMES = ["a/vit.py", "a/ViT.py", "a-vit.py", "../<b>&index.py:Net", "index", "模型", "deep/" * 80 + "vit.py"]


def links(folder):
    return list(dict.fromkeys(re.findall(r'href="([^"]+)"', (folder / "index.html").read_text(encoding="utf-8"))))


def test_any_name_gets_a_page_of_its_own_inside_the_folder(tmp_path):
    PageFolder(tmp_path / "pages").write([unloadable(name) for name in NAMES], ())
    pages = links(tmp_path / "pages")
    assert pages == [page_name(name) for name in NAMES] and len({page.lower() for page in pages}) == len(NAMES)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {
        tmp_path / "pages" / page for page in (*pages, "index.html")
    }
    assert not any("<b>&" in path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.html"))


def test_a_page_is_the_same_whatever_else_was_checked(tmp_path):
    PageFolder(tmp_path / "alone").write([failing("mine.vit")], ())
    PageFolder(tmp_path / "together").write([unloadable("theirs.vit"), failing("mine.vit")], ())
    alone, together = ((tmp_path / name / page_name("mine.vit")).read_text("utf-8") for name in ("alone", "together"))
    assert alone == together and "Attention where it diverges" in alone and "theirs" not in alone


def test_only_the_pages_of_an_earlier_run_are_removed(tmp_path):
    folder = PageFolder(tmp_path)
    folder.write([unloadable("gone.vit")], ())
    (tmp_path / "kept-report.html").write_bytes(folder.index.read_bytes())
    (tmp_path / "notes-0123abcd.html").write_text("mine")
    folder.check(), folder.clear()
    assert {path.name for path in tmp_path.iterdir()} == {"kept-report.html", "notes-0123abcd.html"}


@pytest.mark.parametrize("name", ["index.html", page_name("mypkg.vit")])
def test_a_file_of_the_users_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(VitspecError, match="Will not write over"):
        PageFolder(tmp_path).check(), PageFolder(tmp_path).write([passing()], ())
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--html-dir", "pyproject.toml/pages"], "pyproject.toml is a file. Name a folder."),
        (["--html-dir", "pages", "--html", "pages/index.html"], "Two reports"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused_before_the_run(repo, run, options, expected):
    done = run("vitspec", "check", "vit.py", *options)
    assert done.returncode == 4 and expected in done.stdout, done.stdout


def test_a_run_writes_the_folder_and_ends_with_a_row_for_each_model(repo, run):
    write_model(repo / "a/vit.py"), write_model(repo / "b/vit.py", SCALE_BY_WIDTH)
    (repo / "pyproject.toml").write_text('[tool.vitspec]\nhtml-dir = "pages"\nexamples = 1\n')
    PageFolder(repo / "pages").write([unloadable("gone.py")], ())
    names = ["a/vit.py", "b/vit.py", "c/vit.py"]
    done = run("vitspec", "check", *names, "-k", "scaling.attention")
    assert done.returncode == 1 and links(repo / "pages") == list(map(page_name, names))
    assert not (repo / "pages" / page_name("gone.py")).exists()
    for name in names:
        page = (repo / "pages" / page_name(name)).read_text(encoding="utf-8")
        assert f"<title>vitspec: {name}" in page and (
            name == "c/vit.py" or [other for other in names if other in page] == [name]
        )
    *_, a, b, c, wrote, _ = done.stdout.splitlines()
    assert [row.split()[:2] for row in (a, b, c)] == [[names[0], "unverified"], [names[1], "fail"], [names[2], "error"]]
    assert wrote.endswith("index.html and a page for each model")
