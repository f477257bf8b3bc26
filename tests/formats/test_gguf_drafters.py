"""The drafter's file, which all presets of a GGUF folder share."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import hubquant
from support.agreeing_drafters import DEEPSEEK_KINDS, QWEN_KINDS, write_reciter
from support.gguf_judges import decoded, first_file, keys_in, llama_server, tensors_in, types_in
from support.tiny import rewrite

SOURCE, FOLDER = Path("model"), Path("model-GGUF")
DRAFTER = FOLDER / "mtp-drafter.gguf"


def convert(**options):
    return hubquant.convert(SOURCE, format="gguf", **options)


def accepted_share(*arguments):
    with llama_server(*arguments) as post:
        answer = post("completion", prompt="abc", n_predict=20, temperature=0)
    assert answer["content"] == "defghijklmnopqrstuvw"
    return answer["timings"]["draft_n_accepted"] / answer["timings"]["draft_n"]


def card_flags():
    """The flags of the card's command for the drafter, without the program."""
    return shlex.split(re.search(r"^llama-server (.*--spec-type.*)", (FOLDER / "README.md").read_text(), re.M)[1])


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_llama_server_accepts_the_drafts_of_a_drafter_that_agrees(kind):
    write_reciter(SOURCE, kind)
    model = first_file(convert())
    assert "b9180 or later" in (FOLDER / "README.md").read_text()
    assert accepted_share("-m", model, "-md", DRAFTER, *card_flags()[2:]) == 1


def test_llama_server_rejects_the_drafts_if_the_norms_are_not_shifted(monkeypatch):
    write_reciter(SOURCE, "qwen3_5")
    unshifted = lambda self, entry: (0.0 if entry.name.startswith("mtp.pre") else entry.mlx_shift, ())  # noqa: E731
    monkeypatch.setattr("hubquant_qwen.qwen_gguf.Qwen3NextGguf.transform", unshifted)
    assert accepted_share("-m", first_file(convert()), "-md", DRAFTER, *card_flags()[2:]) < 0.3


def test_the_cards_command_fetches_the_drafter(hub, monkeypatch):
    write_reciter(SOURCE, "qwen3_5")
    convert(push=True, drop=["vision"])
    monkeypatch.setenv("MODEL_ENDPOINT", f"{hub.url}/")
    monkeypatch.setenv("LLAMA_CACHE", "llama-cache")
    flags = shlex.split(
        re.search(r"llama-server (.*--spec-type.*)", hub.files("me/model-GGUF")["README.md"].decode())[1]
    )
    assert accepted_share(*flags) == 1


@pytest.mark.parametrize("kind", QWEN_KINDS + DEEPSEEK_KINDS)
def test_the_drafters_layer_is_stored_as_the_models_own(kind):
    """The model's file is proved against transformers elsewhere. b9222 runs only Qwen3.5's drafter."""
    write_reciter(SOURCE, kind)
    file = first_file(convert(set=["*=float"]))
    model, drafter, family = tensors_in(file), tensors_in(DRAFTER), keys_in(file)["general.architecture"]
    count = keys_in(file)[f"{family}.block_count"]
    assert not any("nextn" in name for name in (*model, *keys_in(file)))  # Ollama 0.24 would not load the file.
    assert [keys_in(DRAFTER)[f"{family}.{key}"] for key in ("block_count", "nextn_predict_layers")] == [count + 1, 1]

    twins = {name.replace(f"blk.{count - 1}.", f"blk.{count}."): tensor for name, tensor in model.items()}
    twins = {name: twins[name] for name in twins if name.startswith((f"blk.{count}.", "token_embd", "output"))}
    own = {f"blk.{count}.nextn.{name}.weight" for name in ("enorm", "hnorm", "eh_proj", "shared_head_norm")}
    assert drafter.keys() == twins.keys() | own
    for name, twin in twins.items():
        assert np.linalg.norm(decoded(drafter[name]) - decoded(twin)) <= 0.15 * np.linalg.norm(decoded(twin)), name
    norms = [decoded(drafter[name]) for name in own if "norm" in name]
    assert np.all(np.abs(norms) == 1 / 32)
    assert hubquant.verify(FOLDER, source=SOURCE).notes == []


def test_every_preset_shares_one_drafter_which_needs_no_importances():
    write_reciter(SOURCE, "qwen3_5_moe", hidden_size=256)
    convert(preset="F16", output="floats")
    convert(preset="IQ2_XS", method="imatrix", samples=2, seq_len=32, eval=True)
    assert DRAFTER.read_bytes() == Path("floats", DRAFTER.name).read_bytes()
    assert {"Q4_K", "Q8_0", "F32"} <= {*types_in(DRAFTER).values()} <= {"Q4_K", "IQ4_NL", "Q8_0", "F32"}
    assert hubquant.verify(FOLDER, source=SOURCE).notes == []


def test_drop_mtp_leaves_it_out_and_changes_no_byte_of_the_model(cli):
    write_reciter(SOURCE, "qwen3_5")
    assert first_file(convert(drop=["mtp"])).read_bytes() == first_file(convert(output="whole")).read_bytes()
    assert not DRAFTER.exists()
    assert "--spec-type" not in (FOLDER / "README.md").read_text()
    cli("plan", SOURCE, "--format", "gguf", "--drop", "text").refused("nothing to convert")


def test_mending_the_template_leaves_the_drafter_alone():
    write_reciter(SOURCE, "qwen3_5")
    convert()
    written = DRAFTER.stat()
    Path("mended.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    assert convert(chat_template="mended.jinja").reused
    assert DRAFTER.stat().st_ino == written.st_ino
    assert hubquant.verify(FOLDER, source=SOURCE).notes == []


def test_a_drafter_of_two_layers_is_left_out_with_a_note():
    def add_layer(tensors):
        tensors |= {name.replace(".0.", ".1.", 1): t for name, t in tensors.items() if name.startswith("mtp.layers.")}

    rewrite(write_reciter(SOURCE, "qwen3_5"), add_layer)
    assert any("drafters of one layer" in note for note in convert().plan.notes)
    assert not DRAFTER.exists()
