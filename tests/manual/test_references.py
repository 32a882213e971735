"""What the manual names exists, and so does what names the manual."""

import importlib.util
import re
from pathlib import Path

import pytest

from slimecp.config.parser import SPELLINGS
from tests.manual.pages import PAGES, ROOT, prose

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# The flag reference is generated, and the changelog names what is gone.
each_written_page = pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in ("flags.md", "CHANGELOG.md")], ids=lambda page: page.name
)

FOLDERS = ("benchmarks", "docker", "harness", "rollout", "scripts", "slimecp", "tests")
OTHER_COMMAND = re.compile(r"^(?:docker|ray|apt-get|npm|uv|bwrap) .*", re.MULTILINE)


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))) if "://" not in link]


def anchors(page):
    """As GitHub derives them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def text_of(*folders, suffixes=(".py",)):
    files = (file for folder in folders for file in folder.rglob("*") if file.suffix in suffixes and file.is_file())
    return "\n".join(file.read_text() for file in files)


@pytest.fixture(scope="module")
def known_flags():
    """SGLang's and its router's are read from their source, since importing it takes seconds."""
    commands = text_of(ROOT / "slimecp/cli", ROOT / "slimecp/cluster", ROOT / "benchmarks", ROOT / "harness")
    known = {*SPELLINGS, *re.findall(r'"(--[\w-]+)"', commands)}
    sglang, router = (Path(importlib.util.find_spec(name).origin).parent for name in ("sglang", "sglang_router"))
    server = (sglang / "srt/server_args.py").read_text() + text_of(sglang / "srt/arg_groups")
    for prefixes, source in ((("--", "--sglang-"), server), (("--router-",), (router / "router_args.py").read_text())):
        fields = re.findall(r"^    (\w+): ", source, re.MULTILINE)
        known |= {prefix + field.replace("_", "-") for prefix in prefixes for field in fields}
    return known


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert {ROOT / link.partition("#")[0] for link in links(readme)} >= set(others)


@each_written_page
def test_flags_exist(page, known_flags):
    text = OTHER_COMMAND.sub("", page.read_text().replace("\\\n", " "))
    named = set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))
    assert {flag for flag in named if not flag.endswith("-")} - known_flags == set()  # not prefixes, as in `--sglang-*`


@each_written_page
def test_files_and_benchmarks_exist(page):
    text = page.read_text()
    paths = re.findall(rf"(?<![\w/])(?:{'|'.join(FOLDERS)})/[\w./-]*\.(?:py|sh|yaml)\b", text)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"\bbenchmarks\.([a-z]\w+)", text)]
    paths += [f"scripts/{name}" for name in re.findall(r"`(run-[\w.-]+\.sh)", text)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_pages_that_the_source_names_exist():
    source = text_of(*(ROOT / folder for folder in FOLDERS), suffixes=(".py", ".sh", ".c", ".yaml"))
    named = set(re.findall(r"\bdocs/[\w-]+\.md", source))
    assert named and [path for path in named if not (ROOT / path).exists()] == []
