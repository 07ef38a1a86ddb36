"""Add `[tool.vitspec]` to pyproject.toml, and write the workflow. Nothing that is there is changed."""

import codecs
import json
import re
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path

import tomlkit

from vitspec.files import write_whole

WORKFLOW = Path(".github/workflows/vitspec.yml")

_TEMPLATE = Path(__file__).with_name(WORKFLOW.name)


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


def write_workflow(path: Path) -> bool:
    """Returns whether it names the source that this vitspec was installed from, as it can if that was a git URL."""
    text, source = _TEMPLATE.read_text(encoding="utf-8"), _git_source()
    if source:
        text = re.sub(r"  # Change this.*\n(  VITSPEC_SOURCE: ).*", lambda found: found[1] + source, text)
    write_whole(path, re.sub(r"\A# Save as.*\n", "", text))
    return source is not None


def _git_source() -> str | None:
    origin = json.loads(distribution("vitspec").read_text("direct_url.json") or "{}")
    is_remote = "vcs_info" in origin and not origin["url"].startswith("file:")
    return f"git+{origin['url']}@{origin['vcs_info']['commit_id']}" if is_remote else None
