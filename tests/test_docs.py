"""The manual's Python blocks and the examples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S))


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example"])


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page)], ids=lambda page: page.name)
def test_the_pages_code_runs(page):
    Path("page.py").write_text(python_of(page), encoding="utf-8")
    assert "ak" in runpy.run_path("page.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_own_assigner_example(capsys):
    # The core is 56 to 88 each way, and holds 3 × 3 centres of stride 8 and 2 × 2 of stride 16. The similar
    # squares are 50.8 on the first, and 64 and 80.6 on the second; no other shape is within √2 on both sides.
    runpy.run_path(str(ROOT / "examples" / "own_assigner.py"))
    assert capsys.readouterr().out == f"{9 + 4 * 2} positive anchors\n"


def test_the_picture_of_positives():
    runpy.run_path(str(ROOT / "examples" / "draw_positives.py"))
    assert Path("positives.png").read_bytes().startswith(b"\x89PNG")


def test_the_own_parts_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_parts.py"), run_name="__main__")
    # The small box lies between the cell centres 132 and 140, but holds 136, a centre of stride 16.
    assert "2 boxes: 2 covered, 0 fallback, 0 unassigned" in capsys.readouterr().out
