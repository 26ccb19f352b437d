import re
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def code_blocks():
    """A page's fenced blocks of some languages, as (lines before the code, code)."""

    def find(page, languages="python"):
        text = page.read_text(encoding="utf-8")
        fenced = re.finditer(rf"^```(?:{languages})\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
        return [(text.count("\n", 0, block.start(1)), block[1]) for block in fenced]

    return find


@pytest.fixture(scope="session")
def python():
    """Run a fresh interpreter, which must succeed, and return what it printed."""

    def run(*arguments, **options):
        done = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, timeout=600, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
