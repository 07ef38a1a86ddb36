"""The example of docs/recovery.md prints what the page shows."""

import doctest
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/recovery.md"


def test_the_example_prints_what_the_page_shows(tmp_path, monkeypatch):
    text = PAGE.read_text(encoding="utf-8")
    (model,) = re.findall(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    (tmp_path / "attention.py").write_text(model, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    # For doctest, a blank line ends an output. So each fence becomes one, and those inside a tensor are marked.
    text = re.sub(r"(?<=\],\n)\n(?= +\[)", "<BLANKLINE>\n", text)
    text = re.sub(r"^```.*$", "", text, flags=re.MULTILINE)
    example = doctest.DocTestParser().get_doctest(text, {}, PAGE.name, str(PAGE), 0)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not failed, "".join(report)
    assert attempted == text.count(">>> ") > 0
