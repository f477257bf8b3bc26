"""The manual's commands and Python run, and print what the pages show. The plugin tutorial has its own test.

`support/manual.py` says how output is compared. `pytest -s` prints each command's whole output, to update a page from.
"""

import ast
import hashlib
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

import hubquant
from support.adapters import train
from support.hub_routes import USER
from support.hub_store import Blob
from support.manual import ELISION, read_blocks, shows, shows_failure
from support.paths import ROOT
from support.real_headers import real_checkpoint
from support.tiny_deepseek import write_deepseek

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(page for page in DOCS.rglob("*.md") if page.parent.name != "example-card")]
GUIDES = [
    ROOT / "README.md",
    DOCS / "quick-start.md",
    *sorted(page for page in DOCS.glob("guides/*.md") if page.name != "write-a-plugin.md"),
]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "Qwen/Qwen3.5-122B-A10B"
HUB_ID = re.compile(r"(?<=[ \"])[A-Za-z][\w-]*/[\w.-]+")


def runnable_blocks(page):
    """Return the blocks that a page's test runs. A reference page's `console` blocks are only illustrations."""
    languages = ("sh", "python", "toml", "console") if page in GUIDES else ("sh", "python", "toml")
    return [block for block in read_blocks(page) if block.language in languages or block.title]


def code_of(page):
    """Return what the reader types, without the output."""
    blocks = runnable_blocks(page)
    return "\n".join("\n".join(line for line, _ in block.commands) or block.text for block in blocks)


@pytest.fixture
def add_tiny_repo(hub, tiny, tmp_path):
    """Returns a function that puts a tiny model on the Hub, under an id that a page uses as an example."""

    def add(repo):
        if repo.startswith("deepseek-ai/"):
            folder = write_deepseek(tmp_path / "models" / repo, repo.partition("DeepSeek-")[2])
        else:
            folder = tiny(name=f"models/{repo}", max_position_embeddings=32)
            (folder / "README.md").write_text("---\nlicense: mit\n---\n")
        is_quantized = repo.endswith("3bit")
        hub.add_repo(repo, hubquant.convert(folder, preset="3bit", method="rtn").output if is_quantized else folder)

    return add


def add_large_repo(hub, folder):
    """Put the large model's headers on the Hub. Its shards are sparse files, which are too large to copy or to hash."""
    shards = list(real_checkpoint(folder, LARGE_MODEL.partition("/")[2]).glob("*.safetensors"))
    small_files = {file.name: file.read_bytes() for file in folder.glob("*.json")}
    hub.add_repo(LARGE_MODEL, small_files | {"tokenizer.json": b"{}"})
    for shard in shards:
        made_up_hash = hashlib.sha256(shard.name.encode()).hexdigest()
        blob = Blob(shard, shard.stat().st_size, made_up_hash, made_up_hash[:40])
        hub.repos[LARGE_MODEL].at("main").files[shard.name] = blob


def write_readers_files(code, smollm2):
    """Write the folders and texts that a guide supposes its reader to have."""
    if "./checkpoint-500" in code:
        shutil.copytree(smollm2, "checkpoint-500", ignore=shutil.ignore_patterns("README.md"))
        Path("checkpoint-500/optimizer.pt").write_bytes(b"never read")
    if "./SmolLM2-135M-Instruct " in code:
        Path("SmolLM2-135M-Instruct").symlink_to(smollm2)
    if "./ticket-lora" in code:
        train(smollm2, "ticket-lora", named=SMOLLM2)
    if "train.txt" in code:
        Path("train.txt").write_text((DOCS / "reference/methods.md").read_text())
        Path("test.txt").write_text((DOCS / "reference/mirror.md").read_text())


def run_command(line, shown, cli, hub):
    """Run a command line of the manual, and return what it printed."""
    program, *words = shlex.split(line, comments=True)
    if program == "hubquant":
        outcome = cli(*words)
        assert bool(outcome.status) == shows_failure(shown), f"$ {line}\n{outcome.err}{outcome.out}"
        return (outcome.err + outcome.out).replace(hub.url, "https://huggingface.co")
    if program == "make":  # This very run is `make test`.
        assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        return ""
    if program == "pip":  # test_packaging.py installs the package, and this environment has its extras.
        install = re.fullmatch(r"install (?:-q )?\.(?:\[(.+)\])?", " ".join(words))
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert set(install[1].split(",") if install[1] else ()) <= set(extras)
        return ""
    assert program == "mlx_lm.generate"
    return subprocess.run([program, *words], capture_output=True, text=True, check=True).stdout


def follow(page, cli, hub):
    """Do what a page says, from top to bottom, and check the output that it shows."""
    outdated = []
    for block in runnable_blocks(page):
        if block.title:
            Path(block.title).write_text(block.text)
        elif block.language == "toml":  # A mirror's config, or more entries for it.
            with Path("mirror.toml").open("a") as config:
                config.write(block.text)
        elif block.language == "python":
            exec(block.text, {})
        for line, shown in block.commands:
            printed = run_command(line, shown, cli, hub)
            print(f"$ {line}\n{printed}")
            if not shows(shown, printed):
                outdated.append(line)
    assert not outdated, f"{page.name} shows other output than these commands print: {outdated}"


@pytest.mark.slow
@pytest.mark.defaults
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_guides_commands_print_what_it_shows(page, hub, add_tiny_repo, real_model, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HUBQUANT_CACHE", str(tmp_path / "cache"))  # Each guide is followed from an empty cache.
    code, smollm2 = code_of(page), real_model(SMOLLM2)
    hub.add_repo(SMOLLM2, smollm2)
    for repo in set(HUB_ID.findall(code)) - {SMOLLM2}:
        if repo == LARGE_MODEL:
            add_large_repo(hub, tmp_path / "large")
        elif not repo.startswith(f"{USER}/"):  # The page itself publishes the user's repos.
            add_tiny_repo(repo)
    write_readers_files(code, smollm2)
    follow(page, cli, hub)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in sorted(DOCS.glob("reference/*.md")) if page.name != "plugin-api.md" and runnable_blocks(page)],
    ids=lambda page: page.name,
)
def test_a_reference_pages_commands_work(page, hub, add_tiny_repo, cli):
    for repo in set(HUB_ID.findall(code_of(page))):
        add_tiny_repo(repo)
    hub.authors = ["Qwen"]
    follow(page, cli, hub)


SHOWN = """
Wrote small in 5.2 s
Model: 4.025 bits per weight, 75.78 MB
...
  KL divergence    0.1158 ± 0.0056
Published ... (public)
"""
PRINTED = """
Quantizing: 269.03 MB to go
Wrote small in 3 min
Model: 4.025 bits per weight, 75.78 MB
Method: imatrix
  KL divergence  0.1171 ± 0.0061
Published me/small (public)
"""


def test_times_and_the_last_digits_of_a_loss_may_differ():
    assert shows(SHOWN, PRINTED)


@pytest.mark.parametrize(
    "change",
    [
        ("75.78", "75.79"),
        ("4.025", "4.026"),
        ("0.1171", "0.1471"),
        ("0.0061", "0.0161"),
        ("public", "private"),
        ("Model:", "warning: An extra line.\nModel:"),
        ("Wrote small in 3 min\n", ""),
        ("(public)\n", "(public)\nAnother last line\n"),
    ],
)
def test_any_other_difference_in_the_output_is_found(change):
    assert not shows(SHOWN, PRINTED.replace(*change))


def test_troubleshooting_quotes_real_messages():
    """The parts of a quotation between its `...` must all be in the strings of one module."""
    modules = [
        [node.value for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Constant)]
        for file in (ROOT / "hubquant").rglob("*.py")
    ]
    texts = ["\0".join(value for value in constants if isinstance(value, str)) for constants in modules]
    quotations = re.findall(r"^### `(.*)`$", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quotations) > 20
    missing = [
        quotation
        for quotation in quotations
        if not any(all(part.strip() in text for part in quotation.split(ELISION)) for text in texts)
    ]
    assert missing == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], file
