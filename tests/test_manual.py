"""The manual stays short, and in step with the product. test_end_to_end.py runs the README's commands."""

import re
import shlex
from pathlib import Path

import pytest

from edge_fsdil.prompts.methods import Settings
from edge_fsdil.site.config import Config

ROOT = Path(__file__).parents[1]
REFERENCE, CHANGELOG = ROOT / "docs/cli.md", ROOT / "CHANGELOG.md"
MANUAL = sorted({*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "export/README.md"} - {REFERENCE, CHANGELOG})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_manual_has_at_most_12_000_words():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 12_000


@pytest.mark.parametrize("page", [*MANUAL, CHANGELOG], ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_every_named_module_exists(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    for path in re.findall(r"\b\w+(?:/\w+)+\.py\b", text):
        assert (ROOT / path).exists() or (ROOT / "edge_fsdil" / path).exists() or path.startswith("DIR/"), path


def test_the_code_names_only_pages_that_exist():
    sources = [*ROOT.glob("edge_fsdil/**/*.py"), *ROOT.glob("tools/*.*"), *ROOT.glob("docker/*.*"), ROOT / "Dockerfile"]
    named = {page for source in sources for page in re.findall(r"docs/[\w-]+\.md", source.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_every_command_that_is_shown_has_its_flags():
    sections = dict(section.split("\n", 1) for section in REFERENCE.read_text().split("\n## ")[1:])
    shown = [line for page in MANUAL for line in re.findall(r"(?m)(?:^|`|\$ )edge-fsdil (\w[^`\n]*)", page.read_text())]
    for line in shown:
        words = shlex.split(line, comments=True)
        section = sections.get(" ".join(words[:2])) or sections[words[0]]
        assert {word for word in words if word.startswith("--")} <= set(re.findall(r"--[\w-]+", section)), line
    assert len(shown) > 20


def test_every_setting_is_explained():
    explained = set(re.findall(r"`(\w+)`", (ROOT / "docs/settings.md").read_text()))
    assert {*Config.__struct_fields__, *Settings.__struct_fields__} - explained == set()
