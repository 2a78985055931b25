"""Run the Python blocks of each documentation page in order, as one program.

A block that cannot run by itself, such as a sketch, is fenced as ```py instead of ```python.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def extract_program(text):
    """Extract the Python blocks of `text`, preserving line numbers for tracebacks."""
    lines = [""] * (text.count("\n") + 1)
    for block in BLOCK.finditer(text):
        for line_index, line in enumerate(
            block[2].splitlines(), text.count("\n", 0, block.start(2))
        ):
            lines[line_index] = line.removeprefix(block[1])
    return "\n".join(lines)


def parametrize_matching_pages(pattern):
    pages = [page for page in PAGES if re.search(pattern, page.read_text("utf-8"))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@parametrize_matching_pages(BLOCK)
def test_code_blocks_run(page, tmp_path):
    script, code = tmp_path / f"{page.name}.py", extract_program(page.read_text("utf-8"))
    script.write_text(code, "utf-8")
    imports_jax = re.search(r"^(import|from) jax\b", code, re.MULTILINE) and "install()" not in code
    command = [sys.executable, *(["-m", "pullback", "run"] if imports_jax else []), script]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr


@parametrize_matching_pages(r"\]\(")
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
