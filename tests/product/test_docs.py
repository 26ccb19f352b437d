import re
from pathlib import Path

import pytest

import neuro_hw as nh

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
WITH_CODE = [page for page in (README, *MANUAL) if "```python" in page.read_text(encoding="utf-8")]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, code_blocks, python, tmp_path):
    blocks = code_blocks(page)
    assert len(blocks) == page.read_text(encoding="utf-8").count("```python"), "one is indented"
    lines = []
    for start, code in blocks:
        # Padded, so that a traceback gives the page's own line numbers.
        lines += [""] * (start - len(lines)) + code.splitlines()
    python("-c", "\n".join(lines), cwd=tmp_path)


def test_the_readme_links_to_every_page_and_to_nothing_missing():
    links = re.findall(r"\]\((?!https:)([^)#]+)", README.read_text(encoding="utf-8"))
    linked = {ROOT / link for link in links}
    assert not [path for path in linked if not path.exists()]
    assert set(MANUAL) - linked == {ROOT / "docs/index.md"}


def test_the_api_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    shown = set(re.findall(r"^::: .*\.(\w+)$", reference, re.MULTILINE))
    assert {name for name in nh.__all__ if not name.endswith("Error")} <= shown
