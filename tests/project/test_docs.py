"""The manual's commands and Python run, on tiny models with the names that it uses. The tutorial has its own test."""

import re
import shlex
from pathlib import Path

import pytest
import typer

import hubquant
from hubquant.cli.app import app
from support.paths import ROOT
from support.tiny_deepseek import write_deepseek

PAGES = [
    ROOT / "README.md",
    *sorted(page for page in (ROOT / "docs").rglob("*.md") if page.parent.name != "example-card"),
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def publish(hub, tiny, tmp_path):
    def add(repo):
        if repo.startswith("deepseek-ai/"):
            folder = write_deepseek(tmp_path / "models" / repo, repo.partition("DeepSeek-")[2])
        else:
            folder = tiny(name=f"models/{repo}", max_position_embeddings=32)
            (folder / "README.md").write_text("---\nlicense: mit\n---\n")
        hub.add_repo(repo, hubquant.convert(folder, preset="3bit").output if repo.endswith("3bit") else folder)

    return add


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p.name != "plugin-api.md" and (blocks(p, "sh") or blocks(p, "python"))],
    ids=lambda p: p.name,
)
@pytest.mark.slow
def test_what_a_page_tells_one_to_run_works(page, hub, publish, cli):
    code = "".join(block for language in ("sh", "python", "toml") for block in blocks(page, language))
    for repo in set(re.findall(r"(?<=[ \"])[A-Za-z][\w-]*/[\w.-]+", code)):
        publish(repo)
    for config in blocks(page, "toml"):
        Path("mirror.toml").write_text(config)
        hub.authors = ["Qwen"]
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "hubquant":
            outcome = cli(*words)
            assert outcome.status == 0, f"{line}\n{outcome.err}"
        elif program == "make":  # This very run is `make test`.
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        else:
            assert [program, *words] == ["pip", "install", "."], "tests/project/test_packaging.py runs only that"
    for script in blocks(page, "python"):
        exec(script, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_every_flag_is_in_the_manual():
    def flags(command):
        yield from (name for parameter in command.params for name in parameter.opts[-1:] if name.startswith("-"))
        for each in getattr(command, "commands", {}).values():
            yield from flags(each)

    manual = "".join(page.read_text() for page in PAGES)
    assert {flag for flag in flags(typer.main.get_command(app)) if flag not in manual} == set()
