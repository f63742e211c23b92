"""Runs the Python blocks of the manual, in order, with one namespace per page, and checks its references."""

import re
from pathlib import Path

import pytest

import jitgemm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
OPTIONAL_MODULES = "torch", "jax"


def get_page_name(page):
    return page.name


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text("utf-8"))], ids=get_page_name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace, missing = page.read_text("utf-8"), {"__name__": "__main__"}, set()
    for block in CODE_BLOCK_PATTERN.finditer(text):
        line_padding = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback points into the page
        try:
            exec(compile(line_padding + block[1], str(page), "exec"), namespace)
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL_MODULES:
                raise
            missing.add(error.name)
    if missing:
        pytest.skip(f"all examples ran except those that need {' or '.join(sorted(missing))}")


def test_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in jitgemm.__all__ if f"`{name}`" not in text] == []


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=get_page_name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_readme_links_to_every_page():
    text = read_prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in text] == []


def test_architecture_page_names_existing_files():
    paths = re.findall(r"`(\w+/[\w/.]*)`", read_prose(ROOT / "docs" / "architecture.md"))
    assert paths
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "jitgemm" / path).exists())] == []
