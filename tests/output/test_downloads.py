"""What a downloader gets: a header that says what the file is, and a way to check one file or a whole repo."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import hubquant
from support.gguf_judges import first_file, keys_in, tensors_in
from support.outputs import edit_json

REPO, Q4 = "me/model-GGUF", "model-Q4_0.gguf"


def general_keys(conversion):
    keys = keys_in(first_file(conversion))
    return {key.removeprefix("general."): value for key, value in keys.items() if key.startswith("general.")}


@pytest.fixture
def source(tiny):
    folder = tiny(name="runs/checkpoint-500")
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: ours\nlicense_link: https://x.org/l\n---\n")
    (folder / "LICENSE").write_text("Ours.")
    return folder


@pytest.fixture
def published(hub, source):
    hub.add_repo("org/model", source)
    hubquant.convert("org/model", format="gguf", preset="Q4_0,Q8_0", push=True, output="out")
    return hub


def test_the_header_has_the_licence_the_base_model_and_the_size(hub, source):
    hub.add_repo("org/model", source)
    conversion = hubquant.convert("org/model", format="gguf")
    parameters = sum(tensor.n_elements for tensor in tensors_in(first_file(conversion)).values())
    expected = {
        **{"license": "other", "license.name": "ours", "license.link": "https://x.org/l", "quantized_by": "hubquant"},
        **{"base_model.count": 1, "base_model.0.name": "model", "base_model.0.organization": "org"},
        **{"base_model.0.repo_url": "https://huggingface.co/org/model", "size_label": f"{parameters / 1000:.0f}K"},
    }
    assert general_keys(conversion).items() > expected.items()


def test_the_header_follows_the_publishers_choices_and_names_no_folder(source):
    assert "base_model.count" not in general_keys(hubquant.convert(source, format="gguf", output="plain"))
    conversion = hubquant.convert(source.resolve(), format="gguf", name="Teller", license="mit", base_model="org/base")
    keys = general_keys(conversion)
    assert (keys["license"], keys["base_model.0.name"], "license.name" in keys) == ("mit", "base", False)
    assert [word for word in (b"checkpoint-500", b"runs/") if word in first_file(conversion).read_bytes()] == []


@pytest.mark.parametrize(("base", "name"), [("org/public", "public"), ("null", None)])
def test_a_source_that_the_publishers_template_keeps_off_the_card_is_not_in_the_header(hub, source, base, name):
    hub.add_repo("org/secret", source)
    Path("card.md").write_text(f"---\nbase_model: {base}\nlicense: mit\n---\nMine.")
    conversion = hubquant.convert("org/secret", format="gguf", name="Teller", card_template="card.md")
    assert (general_keys(conversion).get("base_model.0.name"), general_keys(conversion)["license"]) == (name, "mit")
    assert b"secret" not in first_file(conversion).read_bytes()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"temperature": 0.5, "top_k": "20", "top_p": 1, "min_p": 0.25, "repetition_penalty": 1.5},
            {"temp": 0.5, "top_k": 20, "top_p": 1, "min_p": 0.25, "penalty_repeat": 1.5},
        ),
        ({"do_sample": False, "temperature": 0.5, "repetition_penalty": 1.5}, {"penalty_repeat": 1.5}),
        ({"top_k": -1, "top_p": 7, "temperature": None, "min_p": 1e300}, {"top_k": 0}),
    ],
)
def test_the_header_has_the_authors_sampling_settings(source, settings, expected):
    (source / "generation_config.json").write_text(json.dumps(settings))
    keys = general_keys(hubquant.convert(source, format="gguf"))
    assert {key.removeprefix("sampling."): keys[key] for key in keys if key.startswith("sampling.")} == expected


def test_the_prompt_format_stays_in_its_code_block(source):
    template = "{% for m in messages %}\n```\n<img src=x>{{ m.content }}{% endfor %}"
    edit_json(source / "tokenizer_config.json", lambda settings: settings.update(chat_template=template))
    html = MarkdownIt().render((hubquant.convert(source, format="gguf").output / "README.md").read_text())
    assert "```\n&lt;img src=x&gt;{system_prompt}```\n&lt;img src=x&gt;{prompt}" in html
    assert "<img" not in html


def test_the_cards_command_downloads_one_file_that_verifies(published, cli):
    card = published.files(REPO)["README.md"].decode()
    subprocess.run(shlex.split(next(line for line in card.splitlines() if line.startswith("hf download"))), check=True)
    assert sorted(file.name for file in Path("model-GGUF").glob("[!.]*")) == ["hubquant.json", Q4]
    file = Path("model-GGUF", Q4)
    assert hubquant.verify(file, source="org/model").compared
    file.write_bytes(file.read_bytes()[:-40] + b"!" * 40)
    cli("verify", file).refused("is not what was written", status=1)


@pytest.mark.parametrize("location", [f"{REPO}:q4_0", f"{REPO}/{Q4}", f"https://huggingface.co/{REPO}/blob/main/{Q4}"])
def test_verifying_one_preset_of_a_repo_downloads_no_other(published, location):
    assert hubquant.verify(location).weight_bytes == len(published.files(REPO)[Q4])
    assert [path for path in published.sent if "Q8_0" in path] == []


def test_verifying_a_repo_finds_what_is_damaged_or_missing_there(published, cli):
    files = published.files(REPO)
    assert hubquant.verify(REPO).weight_bytes == sum(len(data) for name, data in files.items() if ".gguf" in name)
    published.add_repo(REPO, files | {Q4: files[Q4][:-40] + b"!" * 40})
    cli("verify", REPO).refused(f"in {Q4} is not what was written", status=1)
    assert cli("verify", f"{REPO}:Q8_0").status == 0
    published.add_repo(REPO, {name: data for name, data in files.items() if name not in ("LICENSE", Q4)})
    cli("verify", REPO).refused("LICENSE is missing", status=1)
    cli("verify", f"{REPO}:Q4_0").refused(Q4, status=1)


def test_an_mlx_repo_verifies_and_a_wrong_name_is_explained(published, cli):
    (made,) = hubquant.convert("org/model", push=True, output="mlx").published
    assert hubquant.verify(made.repo).tensors == hubquant.verify("mlx").tensors
    cli("verify", "org/model").refused("hubquant did not make it")
    cli("verify", f"{REPO}:Q5_0").refused("Q4_0", "Q8_0")
    cli("verify", "me/absent").refused("me/absent")
    cli("verify", "out/absent").refused("is not a folder")
