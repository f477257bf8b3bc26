"""One repo for all of a model's GGUF files, by pushes and by the mirror, on a Hub on loopback."""

import json
import os
import shutil
from pathlib import Path

import pytest

import hubquant
from support.gguf_judges import first_file
from support.hub_cards import card_errors, card_metadata
from support.tiny import write_tiny

REPO = "me/model-GGUF"
Q4, Q8 = "model-Q4_K_M.gguf", "model-Q8_0.gguf"
BOTH = '["Q4_K_M", "Q8_0"]'


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("source"), "llama")
    return {file.name: file.read_bytes() for file in folder.iterdir()} | {"README.md": b"---\nlicense: mit\n---\n"}


@pytest.fixture(autouse=True)
def _source(hub, release):
    hub.add_repo("org/model", release)


def push(**choices):
    return hubquant.convert("org/model", format="gguf", push=True, **choices)


def mirror(presets=BOTH, more=""):
    """Runs as a fresh machine would, and returns each preset's status."""
    shutil.rmtree(os.environ["HF_HUB_CACHE"], ignore_errors=True)
    entry = f'[[model]]\nsource = "org/model"\nformat = "gguf"\npresets = {presets}\n{more}'
    Path("mirror.toml").write_text(f'namespace = "me"\n{entry}')
    return {result.variant: result.status for result in hubquant.mirror("mirror.toml").results}


def models(hub):
    return {name: data for name, data in hub.files(REPO).items() if name.endswith(".gguf")}


def card(hub):
    return hub.files(REPO)["README.md"].decode()


def verified(hub):
    """Verifies a download of the repo, and returns the number of its tensors."""
    for name, data in hub.files(REPO).items():
        Path("download", name).parent.mkdir(exist_ok=True, parents=True)
        Path("download", name).write_bytes(data)
    return hubquant.verify("download").tensors


def test_a_push_from_another_machine_adds_its_file_and_keeps_the_others(hub):
    one = push(preset="Q8_0", output="here").verification.tensors
    hub.add_repo(REPO, hub.files(REPO) | {"extra/by-hand.gguf": b"theirs"})
    before = models(hub)
    added = first_file(push(output="elsewhere"))
    assert models(hub) == before | {Q4: added.read_bytes()}
    assert [name for name in (Q4, Q8, "extra/by-hand.gguf") if f"({name})" not in card(hub)] == []
    assert f"llama-cli -hf {REPO}:Q4_K_M\n" in card(hub)
    assert f"ollama run hf.co/{REPO}:Q4_K_M\n" in card(hub)
    assert f'FROM "./{Q4}"' in hub.files(REPO)["Modelfile"].decode()
    assert card_errors(card(hub)) == []
    assert card_metadata(card(hub))["base_model"] == "org/model"
    assert not hub.repos[REPO].tags
    assert verified(hub) == 2 * one


def test_a_preset_replaces_its_own_files_and_tags_a_calibrated_one(hub):
    push(preset="Q8_0", output="first")
    push(method="imatrix", samples=2, seq_len=32, shard_size="150kB", output="second")
    assert f"ollama run hf.co/{REPO}:Q8_0\n" in card(hub)  # Ollama cannot pull split files.
    before = models(hub)
    push(output="third", force=True)
    assert models(hub).keys() == {Q4, Q8}
    (tag,) = hub.repos[REPO].tags
    assert hub.files(REPO, tag).items() > before.items()


def test_push_takes_a_folder_or_one_of_its_files(hub):
    for preset in ("Q4_0", "Q4_K_M", "Q8_0"):
        hubquant.convert("org/model", format="gguf", preset=preset)
    hubquant.push(f"model-GGUF/{Q4}")
    assert models(hub).keys() == {Q4}
    assert Q8 not in card(hub)
    hubquant.push("model-GGUF")
    assert models(hub).keys() == {Q4, Q8, "model-Q4_0.gguf"}
    assert verified(hub)


def test_pushing_a_folder_again_makes_no_commit_and_names_what_it_leaves_out(hub, cli):
    for preset in ("Q4_K_M", "Q8_0", "Q4_0"):
        hubquant.convert("org/model", format="gguf", preset=preset)
    hubquant.push("model-GGUF")
    commits = len(hub.repos[REPO].commits)
    Path("model-GGUF/mmproj-F16.gguf").write_bytes(b"theirs")
    assert "mmproj-F16.gguf" in cli("push", "model-GGUF").err
    assert len(hub.repos[REPO].commits) == commits


def test_a_push_over_another_tools_file_warns_and_tags_it(hub, cli):
    push(preset="Q8_0")
    hub.add_repo(REPO, hub.files(REPO) | {Q4: b"theirs"})
    assert "hubquant did not make" in cli("convert", "org/model", "--format", "gguf", "--push").err
    (tag,) = hub.repos[REPO].tags
    assert hub.files(REPO, tag)[Q4] == b"theirs" != models(hub)[Q4]


def test_an_edited_card_that_lacks_a_preset_of_the_repo_gets_a_warning(hub, cli):
    push(preset="Q8_0", output="elsewhere")
    edited = hubquant.convert("org/model", format="gguf").output / "README.md"
    edited.write_text(edited.read_text() + "Mine.\n")
    assert f"does not name {Q8}" in cli("push", edited.parent).err
    assert card(hub).endswith("Mine.\n")


def test_the_card_does_not_suggest_a_file_of_the_sources_earlier_weights(hub, release, tiny, cli):
    push(output="first")
    hub.add_repo("org/model", release | {file.name: file.read_bytes() for file in tiny(seed=1).glob("*.safetensors")})
    assert "as outdated" in cli("convert", "org/model", "--format", "gguf", "--preset", "Q8_0", "--push").err
    assert "another version of the source than Q8" in card(hub)
    assert f"llama-cli -hf {REPO}:Q8_0\n" in card(hub)


def test_another_models_repo_is_refused(hub, release, cli):
    push()
    hub.add_repo("org/other", release)
    before = hub.files(REPO)
    cli("convert", "org/other", "--format", "gguf", "--push", "--repo", REPO).refused("--force")
    assert hub.files(REPO) == before


def test_split_files_go_from_hub_to_hub_in_less_disk_than_they_take(hub):
    choices = {"preset": "bf16", "shard_size": "150kB"}
    result = push(**choices, max_disk="400kB")
    assert not result.kept
    assert not list(Path(os.environ["HF_HUB_CACHE"]).rglob("*.safetensors"))
    assert result.plan.weight_bytes > 1_000_000
    expected = hubquant.convert("org/model", format="gguf", output="expected", **choices).output
    assert models(hub) == {file.name: file.read_bytes() for file in expected.glob("*.gguf")}
    assert list(hub.repos[REPO].branches) == ["main"]


@pytest.mark.slow
def test_a_mirror_fills_one_repo_and_then_only_adds_what_is_new(hub):
    assert mirror() == {"Q4_K_M": "converted", "Q8_0": "converted"}
    commits = len(hub.repos[REPO].commits)
    assert set(mirror().values()) == {"up-to-date"}
    assert len(hub.repos[REPO].commits) == commits
    hub.add_repo(REPO, {name: data for name, data in hub.files(REPO).items() if name != Q8})
    assert list(mirror('["Q4_K_M", "Q8_0", "3bit"]').values()) == ["up-to-date", "converted", "converted"]
    assert models(hub).keys() == {Q4, Q8, "model-3bit.gguf"}
    assert verified(hub)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("tokenizer_config.json", {"chat_template": "{{ messages[0]['content'] }}"}),
        ("config.json", {"rope_theta": 777.0}),
        ("generation_config.json", {"eos_token_id": [258, 256]}),
    ],
)
def test_a_mirror_writes_the_files_again_when_the_headers_inputs_change(hub, release, file, change):
    mirror()
    before = models(hub)
    hub.add_repo("org/model", release | {file: json.dumps(json.loads(release[file]) | change).encode()})
    assert set(mirror().values()) == {"converted" if "rope_theta" in change else "refreshed"}
    assert [name for name in before if models(hub)[name] == before[name]] == []
    assert set(mirror().values()) == {"up-to-date"}


def test_a_new_licence_only_refreshes(hub, release):
    mirror()
    before = models(hub)
    hub.add_repo("org/model", release | {"LICENSE": b"New terms."})
    assert set(mirror().values()) == {"refreshed"}
    assert (models(hub), hub.files(REPO)["LICENSE"]) == (before, b"New terms.")
    assert set(mirror().values()) == {"up-to-date"}
    assert verified(hub)


def test_a_mirror_leaves_a_file_that_was_pushed_by_hand(hub):
    mirror('["Q8_0"]')
    own = first_file(push(method="imatrix", samples=2, seq_len=32)).read_bytes()
    assert mirror() == {"Q4_K_M": "failed", "Q8_0": "up-to-date"}
    assert models(hub)[Q4] == own


def test_a_mirror_leaves_another_tools_file(hub):
    mirror('["Q8_0"]')
    hub.add_repo(REPO, hub.files(REPO) | {Q4: b"theirs"})
    assert mirror() == {"Q4_K_M": "failed", "Q8_0": "up-to-date"}
    assert models(hub)[Q4] == b"theirs"


def test_a_push_of_a_mix_over_its_preset_says_how_to_keep_both(hub, tiny, cli):
    command = ("convert", tiny(), "--preset", "Q4_0", "--push")
    cli(*command, "-o", "plain")
    assert "To keep both, name the new mix with --label" in cli(*command, "-o", "mix", "--set", "*.attn_q=8").err
    assert len(hub.repos["me/tiny-GGUF"].tags) == 1
