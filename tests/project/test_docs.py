import re
import subprocess
import sys
from pathlib import Path

import headway
from docs import write_settings

ROOT = Path(__file__).parents[2]


def test_the_settings_page_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == write_settings.page(), "run `make docs`"


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    links = [page.parent / target for page in pages for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_everything_exported_exists_and_help_loads_no_torch():
    assert all(getattr(headway, name) for name in headway.__all__)
    command = [sys.executable, "-X", "importtime", "-m", "headway", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert "--optimizer.lr" in done.stdout
    assert " torch" not in done.stderr
