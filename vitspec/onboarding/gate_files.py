"""Add `[tool.vitspec]` to pyproject.toml, and write the workflow. Nothing that is there is changed."""

import codecs
import json
import re
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path

import tomlkit

from vitspec.files import write_whole

_TEMPLATE = Path(__file__).with_name("vitspec.yml")


def add_implementations(path: Path, impls: Sequence[str]) -> None:
    """The file keeps its comments, its layout, its line ends and any byte order mark."""
    content = path.read_bytes() if path.is_file() else b""
    document = tomlkit.parse(path.read_text(encoding="utf-8-sig") if content else "")
    listed = tomlkit.array()
    listed.extend(impls)
    if "vitspec" in document.get("tool", {}) or isinstance(document.get("tool"), tomlkit.items.InlineTable):
        document["tool"].setdefault("vitspec", tomlkit.inline_table())["implementations"] = listed
        text = document.as_string()
    else:  # at the end, since tomlkit would put it between another tool's table and the comment on the next
        table = tomlkit.dumps({"tool": {"vitspec": {"implementations": listed.multiline(len(impls) > 1)}}})
        before = document.as_string()
        text = before + "\n" * (2 - len(before) + len(before.rstrip("\n"))) * bool(before) + table
    mark = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
    line_end = re.search(rb"\r\n?|\n", content)
    write_whole(path, mark + text.encode().replace(b"\n", line_end[0] if line_end else b"\n"))


def workflow_path(root: Path) -> Path:
    """GitHub reads workflows only at the top of the repository. There, each package of a monorepo gets its own."""
    top = _top(root)
    words = re.findall(r"\w+", root.relative_to(top).as_posix())
    return top / ".github" / "workflows" / f"{'-'.join(['vitspec', *words])}.yml"


def write_workflow(root: Path) -> bool:
    """Returns whether it names the source that this vitspec was installed from, as it can if that was a git URL."""
    text, source = _TEMPLATE.read_text(encoding="utf-8"), _git_source()
    if source:
        text = re.sub(r"  # Change this.*\n(  VITSPEC_SOURCE: ).*", lambda found: found[1] + source, text)
    if root != (top := _top(root)):
        text = _within(text, root.relative_to(top).as_posix())
    write_whole(workflow_path(root), re.sub(r"\A# Save as.*\n", "", text))
    return source is not None


def _top(root: Path) -> Path:
    """In a worktree or a submodule, `.git` is a file."""
    return next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)


def _within(workflow: str, folder: str) -> str:
    """`working-directory` holds for the `run` steps alone, so the paths of the upload need the folder too."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    defaults = f"    defaults:\n      run:\n        working-directory: {quoted(folder)}\n"
    workflow = workflow.replace("    steps:\n", f"{defaults}    steps:\n")
    workflow = workflow.replace("\nname: vitspec\n", f"\nname: {quoted(f'vitspec ({folder})')}\n")
    return re.sub(r"(?m)^( +)(vitspec\.(html|json))$", lambda found: f"{found[1]}{folder}/{found[2]}", workflow)


def _git_source() -> str | None:
    origin = json.loads(distribution("vitspec").read_text("direct_url.json") or "{}")
    is_remote = "vcs_info" in origin and not origin["url"].startswith("file:")
    return f"git+{origin['url']}@{origin['vcs_info']['commit_id']}" if is_remote else None
