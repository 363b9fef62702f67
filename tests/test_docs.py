"""Each page's Python blocks run in order, as one script, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"(?P<indent>\s*)```(?P<language>\w*)")


def script(markdown):
    """The page with all but its Python blanked, so that a traceback gives the page's own line."""
    lines, block = [], None
    for line in markdown.splitlines():
        fence = FENCE.match(line)
        if fence:
            block = None if block else fence
        is_code = block and not fence and block["language"] in ("python", "py")
        lines.append(line.removeprefix(block["indent"]) if is_code else "")
    return "\n".join(lines)


def run(markdown, folder):
    (folder / "page.py").write_text(script(markdown), encoding="utf-8")
    return subprocess.run(
        [sys.executable, "page.py"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if script(page.read_text(encoding="utf-8")).strip()],
    ids=lambda page: page.name,
)
def test_python_blocks_run(page, tmp_path):
    done = run(page.read_text(encoding="utf-8"), tmp_path)
    assert done.returncode == 0, done.stderr


def test_links_between_pages_lead_somewhere():
    broken = [
        f"{page.name}: {target}"
        for page in PAGES
        for target in re.findall(
            r"\]\(([^():#\s]+)(?:#[^)]*)?\)",
            re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL),
        )
        if not (page.parent / target).exists()
    ]
    assert not broken


def test_a_broken_block_fails_at_its_line_in_the_page(tmp_path):
    page = "```python\nx = 0\n```\n```text\nnot code\n```\n- Then:\n  ```python\n  1 / x\n  ```\n"
    done = run(page, tmp_path)
    assert done.returncode == 1
    assert "line 9" in done.stderr
    assert "ZeroDivisionError" in done.stderr


def test_the_examples_in_docstrings_run(tmp_path):
    done = run("```python\nfrom tests.docstrings import main\nmain()\n```", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
