"""The names of outputs: `--label`, presets that belong to one format, and the tags that llama.cpp fetches files by."""

import re
from pathlib import Path

import pytest

import hubquant
from hubquant_cards.llama_cpp_tags import fetch_suffix
from support.gguf_judges import first_file, keys_in, run, types_in
from support.outputs import read_json
from support.plugins import install_module

WIDE = {"hidden_size": 256, "intermediate_size": 256}
PLUGIN = """
from hubquant.plugin import Preset, Role, hookimpl

@hookimpl
def hubquant_presets():
    return [Preset("sharp", base="q4_k_m", widths={Role.ATTENTION: 8})]
"""


def test_a_mix_with_a_label_leaves_the_real_preset_alone(tiny, cli):
    source = tiny(**WIDE)
    real = first_file(hubquant.convert(source, preset="Q4_K_M"))
    before = real.read_bytes()
    own = first_file(hubquant.convert(source, preset="Q4_K_M", set=["*.attn_q=Q8_0"], label="UD-Q4_K_XL"))
    assert (own, real.read_bytes()) == (Path("tiny-GGUF/tiny-UD-Q4_K_XL.gguf"), before)
    changed = {name: kind for name, kind in types_in(own).items() if kind != types_in(real)[name]}
    assert changed == {"blk.0.attn_q.weight": "Q8_0", "blk.1.attn_q.weight": "Q8_0"}
    assert keys_in(own)["general.file_type"] == keys_in(real)["general.file_type"]
    assert cli("verify", "tiny-GGUF").status == 0
    assert "--label" in cli("convert", source, "--preset", "Q4_K_M", "--set", "*.attn_q=Q8_0").err


def test_a_label_names_a_folder_too_and_its_recipe_keeps_the_name(tiny):
    source = tiny()
    assert hubquant.convert(source, set=["*.q_proj=8"], label="my-mix").output == Path("tiny-my-mix-mlx")
    assert read_json("tiny-my-mix-mlx/hubquant.json")["settings"]["label"] == "my-mix"
    assert hubquant.plan(source, recipe="tiny-my-mix-mlx").name == "tiny-my-mix-mlx"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--preset", "Q4_K_M", "--label", "q8_0"], ["name of a preset"]),
        (["--preset", "Q4_K_M", "--label", "Q4-imatrix"], ["llama.cpp"]),
        (["--preset", "Q4_K_M", "--label", "Q4-mtp"], ["llama.cpp"]),
        (["--label", "../up"], ["letters, digits"]),
        (["--label", ""], ["letters, digits"]),
        (["--preset", "4bit,8bit", "--label", "mine"], ["lists several"]),
    ],
)
def test_a_label_that_cannot_work_is_refused_before_the_source_is_opened(cli, flags, words):
    cli("convert", "./absent", *flags).refused("--label", *words)


def test_a_mirror_names_its_copy_by_the_label(hub, tiny, cli):
    (source := tiny()).joinpath("LICENSE").write_text("Free.")
    hub.add_repo("org/model", source)
    entry = '[[model]]\nsource = "org/model"\npresets = ["Q4_0"]\n'
    Path("mirror.toml").write_text(f'namespace = "team"\n{entry}{entry}label = "mine"\nset = ["*.attn_q=8"]')
    assert cli("mirror", "mirror.toml").status == 0
    files = {file for file in hub.files("team/model-GGUF") if file.endswith(".gguf")}
    assert files == {"model-Q4_0.gguf", "model-mine.gguf"}


def test_a_plugins_preset_builds_on_a_gguf_label(tiny, tmp_path, monkeypatch):
    install_module(tmp_path / "site", monkeypatch, "sharp_preset", PLUGIN)
    source = tiny(**WIDE)
    base, own = (first_file(hubquant.convert(source, preset=preset)) for preset in ("Q4_K_M", "sharp"))
    assert own.name == "tiny-sharp.gguf"
    in_attention = {name: "Q8_0" for name, kind in types_in(base).items() if ".attn_" in name and kind != "F32"}
    assert types_in(own) == types_in(base) | in_attention


@pytest.mark.parametrize(
    ("formats", "presets", "rungs"),
    [
        ("gguf,mlx", "Q8_0,Q4_K_M,4bit", "Q8_0 gguf, Q4_K_M gguf, 4bit mlx"),
        ("gguf,mlx", "8bit,4bit", "8bit gguf, 4bit gguf, 8bit mlx, 4bit mlx"),
        ("gguf", "Q8_0,4bit", "Q8_0 gguf, 4bit gguf"),
        ("gguf,mlx", "Q8_0,mxfp4,4bit", "Q8_0 gguf, 4bit gguf, mxfp4 mlx, 4bit mlx"),
        ("gguf,gptq", "Q8_0,4bit,5bit", "Q8_0 gguf, 5bit gguf, 4bit gptq"),
        (None, "Q4_K_L,4bit,fp8,mxfp4", "Q4_K_L gguf, 4bit mlx, fp8 compressed-tensors, mxfp4 mlx"),
    ],
)
def test_each_preset_of_a_list_goes_to_the_formats_that_it_is_meant_for(tiny, formats, presets, rungs):
    ladder = hubquant.plan(tiny(), format=formats, preset=presets)
    assert ", ".join(f"{plan.label} {plan.format}" for plan in ladder.plans) == rungs


@pytest.mark.parametrize(
    ("file", "label", "others", "suffix"),
    [
        ("m-Q4_K_M.gguf", "Q4_K_M", ["m-Q4_K_L.gguf", "m-IQ4_XS.gguf", "m-Q4_K_M.txt"], ":Q4_K_M"),
        ("m-Q2_K.gguf", "Q2_K", ["m-Q2_K_L.gguf"], ":Q2_K"),
        ("m-F16.gguf", "F16", ["mmproj-m-F16.gguf", "mtp-m-F16.gguf", "imatrix.gguf"], ":F16"),
        ("m-Q8_0-00001-of-00002.gguf", "Q8_0", ["m-Q8_0-00002-of-00002.gguf"], ":Q8_0"),
        ("m-5bpw.gguf", "5bpw", ["m-3.5bpw.gguf"], ":m-5bpw"),
        ("m-F16.gguf", "F16", ["m-BF16.gguf"], ":m-F16"),
        ("m-4bit-4bit.gguf", "4bit", ["m-4bit-3bit.gguf"], ":m-4bit-4bit"),
        ("m-Q4_0.gguf", "Q4_0", ["m-q4_0-v2.gguf"], " -hff m-Q4_0.gguf"),
        ("m-mtp-Q4_0.gguf", "Q4_0", [], " -hff m-mtp-Q4_0.gguf"),
    ],
)
def test_a_tag_that_would_find_another_file_is_not_used(file, label, others, suffix):
    assert fetch_suffix(file, label, [file, *others]) == suffix


def test_llama_cpp_fetches_each_file_as_the_card_and_the_terminal_say(hub, tiny, cli, tmp_path, monkeypatch):
    source, labels = tiny(), ["3.5bpw", "5bpw", "BF16", "F16", "Q4_0", "Q4_0-v2"]
    hubquant.convert(source, format="gguf", preset=labels[:-1])
    hubquant.convert(source, preset="Q4_0", set=["*.attn_q=8"], label="Q4_0-v2", push=True, repo="team/m")
    card = hub.files("team/m")["README.md"].decode()
    assert "--label Q4_0-v2" in card
    hubquant.push("tiny-GGUF", repo="team/m")
    card = hub.files("team/m")["README.md"].decode()
    exceptions = dict(re.findall(r"For (\S+), give llama.cpp `-hf (.*?)`", card.replace("\\_", "_")))
    assert exceptions.keys() == {"5bpw", "F16", "Q4_0"}
    flags = "--format", "gguf", "--preset", "6bpw", "--push", "--repo", "team/m", "--max-disk", "1GB"
    labels.append("6bpw")
    exceptions["6bpw"] = re.findall(r"llama-cli -hf (.* -hff .*)", cli("convert", source, *flags).out)[0]
    monkeypatch.setenv("MODEL_ENDPOINT", f"{hub.url}/")
    for label in labels:
        monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "cache" / label))
        run("llama-debug", "-t", 1, "-p", "a", "-hf", *exceptions.get(label, f"team/m:{label}").split())
        assert [file.name for file in (tmp_path / "cache" / label).rglob("*.gguf")] == [f"tiny-{label}.gguf"]
