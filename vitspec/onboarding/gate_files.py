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
    """List the models in a pyproject.toml, which keeps its comments, layout, line ends and any byte order mark."""
    content = path.read_bytes() if path.is_file() else b""
    document = tomlkit.parse(path.read_text(encoding="utf-8-sig") if content else "")
    listed = tomlkit.array()
    listed.extend(impls)
    if "vitspec" in document.get("tool", {}) or isinstance(document.get("tool"), tomlkit.items.InlineTable):
        document["tool"].setdefault("vitspec", tomlkit.inline_table())["implementations"] = listed
        text = document.as_string()
    else:  # at the end, since tomlkit would put it between another tool's table and the comment on the next
        table = tomlkit.dumps({"tool": {"vitspec": {"implementations": listed.multiline(len(impls) > 1)}}})
        text = document.as_string()
        while text and not text.endswith("\n\n"):
            text += "\n"
        text += table
    mark = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
    line_end = re.search(rb"\r\n?|\n", content)
    write_whole(path, mark + text.encode().replace(b"\n", line_end[0] if line_end else b"\n"))


def workflow_path(root: Path) -> Path:
    """Place the workflow at the top of the repository, where GitHub looks. Each package of a monorepo gets its own."""
    top = _top(root)
    words = re.findall(r"\w+", root.relative_to(top).as_posix())
    return top / ".github" / "workflows" / f"{'-'.join(['vitspec', *words])}.yml"


def write_workflow(root: Path) -> bool:
    """Write the workflow. Return whether it names the source of this vitspec, as it can if that was a git URL."""
    text, source = _TEMPLATE.read_text(encoding="utf-8"), _git_source()
    if source:
        text = re.sub(r"  # Change this.*\n(  VITSPEC_SOURCE: ).*", lambda found: found[1] + source, text)
    top = _top(root)
    if root != top:
        text = _within(text, root.relative_to(top).as_posix())
    write_whole(workflow_path(root), re.sub(r"\A# Save as.*\n", "", text))
    return source is not None


def _top(root: Path) -> Path:
    """Find the top of the git repository around a project, or else take the project's own root."""
    for folder in (root, *root.parents):
        if (folder / ".git").exists():  # in a worktree or a submodule, it is a file
            return folder
    return root


def _within(workflow: str, folder: str) -> str:
    """Make a workflow run in a subfolder of the repository."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    defaults = f"    defaults:\n      run:\n        working-directory: {quoted(folder)}\n"
    workflow = workflow.replace("    steps:\n", f"{defaults}    steps:\n")
    workflow = workflow.replace("\nname: vitspec\n", f"\nname: {quoted(f'vitspec ({folder})')}\n")
    # `working-directory` holds for the `run` steps alone, so the paths of the upload need the folder too.
    return re.sub(r"(?m)^( +)(vitspec\.(html|json))$", lambda found: f"{found[1]}{folder}/{found[2]}", workflow)


def _git_source() -> str | None:
    origin = json.loads(distribution("vitspec").read_text("direct_url.json") or "{}")
    if "vcs_info" not in origin or origin["url"].startswith("file:"):
        return None
    return f"git+{origin['url']}@{origin['vcs_info']['commit_id']}"
