"""Bad sources are refused by name and leave nothing behind. Untidy ones give the same weights as a clean one."""

import codecs
import json
import shutil
from collections import namedtuple
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import hubquant
from hubquant.checkpoints.safetensors_container import read_header
from support.outputs import edit_json, edit_shard, read_json, weight_files
from support.tiny import INDEX, edit_config, read_tensors, rewrite

UP = "model.layers.1.mlp.up_proj.weight"
SHARD = "model-00002-of-00002.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def refuses(cli):
    def check(source, *words):
        cli("convert", source, "-o", "deep/out").refused(*words)
        assert not Path("deep").exists()

    return check


def overlap(header, _):
    first, second = sorted((name for name in header if name.endswith("norm.weight")), key=str)[:2]
    header[second]["data_offsets"] = header[first]["data_offsets"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "truncated"),
        (lambda file: file.write_bytes(file.read_bytes()[:40]), "truncated"),
        (lambda file: file.write_bytes(b""), "truncated"),
        (Path.unlink, "missing"),
        (lambda file: (file.unlink(), file.symlink_to("gone")), "missing"),
        (lambda file: file.write_text(POINTER), "git lfs pull"),
        (lambda file: file.write_bytes((1 << 60).to_bytes(8, "little") + b"{}"), "header"),
        (lambda file: file.write_bytes((2).to_bytes(8, "little") + b"[]"), "broken header"),
        (lambda file: edit_shard(file, overlap), "overlap"),
    ],
)
def test_a_damaged_shard_is_named(tiny, refuses, damage, cause):
    source = tiny(shards=2)
    damage(source / SHARD)
    refuses(source, SHARD, cause)


@pytest.mark.slow
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("name", [UP, "model.norm.weight"])
def test_a_weight_that_is_not_finite_is_named(tiny, refuses, name, value):
    source = tiny()
    rewrite(source, lambda tensors: tensors[name].view(-1)[-3:-2].fill_(value))
    refuses(source, name, "NaN or infinity")


def test_the_expert_that_is_not_finite_is_named(tiny, refuses):
    source, name = tiny("mixtral"), "model.layers.0.block_sparse_moe.experts.2.w3.weight"
    rewrite(source, lambda tensors: tensors[name][5, 5].fill_(float("nan")))
    refuses(source, name)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("llama", UP),
        ("qwen2", "model.layers.0.self_attn.k_proj.bias"),
        ("qwen3_moe", "model.layers.1.mlp.experts.0.up_proj.weight"),
        ("qwen3_5_moe", "model.language_model.layers.0.mlp.experts.gate_up_proj"),
        ("qwen3_5_moe", "model.visual.blocks.0.attn.qkv.weight"),
        ("qwen3_5_moe", "mtp.layers.0.mlp.experts.3.down_proj.weight"),
    ],
)
def test_a_misshapen_or_missing_tensor_is_named(tiny, refuses, kind, name):
    source = tiny(kind)
    rewrite(source, lambda tensors: tensors.update({name: tensors[name][1:]}))
    refuses(source, name, "shape")
    rewrite(source, lambda tensors: tensors.pop(name))
    refuses(source, name, "missing")


def test_an_unknown_tensor_is_refused_until_it_is_dropped(tiny, refuses):
    source = tiny()
    rewrite(source, lambda tensors: tensors.update({"v_head.weight": torch.ones(1, 128)}))
    refuses(source, "--drop 'v_head.weight'")
    assert hubquant.convert(source, drop=["v_head.*"]).plan.dropped == {"left out by --drop": ["v_head.weight"]}


def test_a_copy_of_a_tied_head_is_dropped_only_if_it_is_a_copy(tiny, refuses):
    source = tiny(tied=True)
    rewrite(source, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"]}))
    assert list(hubquant.convert(source).plan.dropped.values()) == [["lm_head.weight"]]
    rewrite(source, lambda tensors: tensors["lm_head.weight"][-1].add_(1))
    refuses(source, "lm_head.weight", "tie_word_embeddings")


def test_a_half_converted_source_is_refused_and_not_guessed_at(tiny, refuses):
    source, name = tiny("qwen3_5"), "model.language_model.layers.0.linear_attn.conv1d.weight"
    rewrite(source, lambda tensors: tensors.update({name: tensors[name].transpose(1, 2)}))
    refuses(source, name, "shape")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda config: config.update(model_type="gpt9"), ["gpt9", "install a plugin"]),
        (lambda config: config.pop("model_type"), ["no model_type"]),
        (lambda config: config.pop("hidden_size"), ["config.json", "hidden_size"]),
        (lambda config: config.update(num_hidden_layers="two"), ["config.json", "num_hidden_layers"]),
        (lambda config: config.update(hidden_act="gelu"), ["hidden_act", "mlx-lm"]),
        (lambda config: config.update(num_hidden_layers=1), ["model.layers.1.", "no place"]),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tiny, refuses, edit, words):
    source = tiny()
    edit_config(source, edit)
    refuses(source, *words)


def test_what_mlx_lm_cannot_do_is_refused_or_said(tiny, refuses):
    refuses(tiny("qwen3", attention_bias=True), "attention_bias", "mlx-lm")
    assert any("sliding_window" in note for note in hubquant.plan(tiny("mistral", sliding_window=8)).notes)


@pytest.mark.parametrize(
    ("file", "cause"),
    [("pytorch_model.bin", "pickled"), ("m.Q4.gguf", "GGUF"), ("adapter_model.safetensors", "adapter")],
)
def test_a_source_without_safetensors_weights_says_what_it_has(tiny, refuses, file, cause):
    source = tiny()
    (source / "model.safetensors").rename(source / file)
    refuses(source, file, cause)


def test_a_quantized_source_is_refused(tiny, refuses):
    refuses(hubquant.convert(tiny()).output, "already quantized", "MLX")
    for method in ("gptq", "awq"):
        source = tiny()
        rewrite(source, lambda tensors: tensors.update({UP.replace("weight", "qweight"): tensors.pop(UP).int()}))
        edit_config(source, lambda config, method=method: config.update(quantization_config={"quant_method": method}))
        refuses(source, "already quantized", method)


@pytest.mark.parametrize("format", ["mlx", "gguf"])
def test_only_a_copy_by_hubquant_gets_advice_on_mending(tiny, cli, format):
    copy = hubquant.convert(tiny(), format=format, preset="8bit").output
    cli("plan", copy).refused("repeat the command that made it", "--chat-template")
    (Path(copy) / "hubquant.json").unlink()
    assert cli("plan", copy).err.rstrip().endswith("made from.")


@pytest.mark.parametrize("target", ["../other/model.safetensors", "/etc/model.safetensors"])
def test_an_index_may_not_point_outside_its_folder(tiny, refuses, target):
    source = tiny(shards=2)
    tiny(name="other")
    edit_json(source / INDEX, lambda index: index["weight_map"].update({UP: target}))
    refuses(source, "outside", target)


def test_a_cut_tokenizer_is_refused(tiny, refuses):
    source = tiny()
    (source / "tokenizer.json").write_text((source / "tokenizer.json").read_text()[:200])
    refuses(source, "tokenizer.json", "not valid JSON")


def test_a_folder_that_does_not_exist_is_not_looked_for_on_the_hub(hub, refuses):
    refuses("./models/absent", "does not exist")
    assert hub.log == []


def test_too_little_disk_is_known_before_any_work(tiny, refuses, monkeypatch):
    source = tiny()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100_000))
    refuses(source, "100.00 kB free", "needs")


def with_bom_and_crlf(source):
    for file in ("config.json", INDEX, "generation_config.json"):
        (source / file).write_bytes(codecs.BOM_UTF8 + (source / file).read_bytes().replace(b"\n", b"\r\n"))
    return source


def with_apple_doubles(source):
    for file in list(source.iterdir()):
        (source / f"._{file.name}").write_bytes(b"\x00\x05\x16\x07")
    return source


def as_symlinks(source):
    links = source.with_name("links")
    links.mkdir()
    for file in source.iterdir():
        (links / file.name).symlink_to(Path("..") / source.name / file.name)
    return links


def without_index(source):
    (source / INDEX).unlink()
    return source


@pytest.mark.parametrize(
    "untidy",
    [
        with_bom_and_crlf,
        with_apple_doubles,
        as_symlinks,
        without_index,
        lambda s: s.rename(s.with_name("mön modèle [1]")),
    ],
)
def test_an_untidy_source_gives_the_same_output(tiny, untidy):
    source = tiny(shards=2)
    clean = hubquant.convert(source, output="clean").output
    output = hubquant.convert(untidy(source), output="é b").output
    assert weight_files(output) == weight_files(clean)
    assert {file.name for file in output.iterdir()} == {file.name for file in clean.iterdir()}
    assert not any(file.is_symlink() for file in output.iterdir())
    assert all(
        read_json(output / name) == read_json(clean / name) for name in ("config.json", "generation_config.json")
    )


def name_weights(source, file):
    edit_config(source, lambda config: config.update(transformers_weights=file))


@pytest.mark.parametrize("named", [None, INDEX, "tuned.safetensors"])
def test_of_several_sets_of_weights_the_one_that_transformers_loads_is_converted(tiny, cli, named):
    source = tiny(shards=2)
    for seed, file in enumerate(("model.safetensors", "tuned.safetensors"), 1):
        shutil.copy(tiny(name="other", seed=seed) / "model.safetensors", source / file)
    if named:
        name_weights(source, named)
    outcome = cli("convert", source, "-o", "out", "--set", "*=float")
    assert f"stale, because {named or 'model.safetensors'} is the model" in outcome.err
    loaded = transformers.AutoModelForCausalLM.from_pretrained(source).state_dict()
    assert torch.equal(read_tensors("out")[UP], loaded[UP])
    assert "transformers_weights" not in read_json("out/config.json")


def test_an_index_may_add_files_to_the_single_one(tiny):
    source = tiny(shards=2)
    clean = hubquant.convert(source, output="clean").output
    (source / SHARD).rename(source / "model.safetensors")
    (source / INDEX).write_text((source / INDEX).read_text().replace(SHARD, "model.safetensors"))
    assert weight_files(hubquant.convert(source).output) == weight_files(clean)


@pytest.mark.parametrize("named", ["gone.safetensors", "../other/model.safetensors", "config.json", ["a"]])
def test_weights_that_the_config_names_must_be_in_the_source(tiny, refuses, named):
    tiny(name="other")
    name_weights(source := tiny(), named)
    refuses(source, "transformers_weights", "remove the key")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_zero_and_constant_groups_come_out_finite(tiny, dtype):
    source = tiny(dtype=dtype)
    rewrite(source, lambda tensors: (tensors[UP].zero_(), tensors[UP][1:].fill_(0.25), tensors[UP][-1].fill_(-3e-6)))
    tensors = read_tensors(hubquant.convert(source).output)
    assert all(tensor.isfinite().all() for tensor in tensors.values() if tensor.is_floating_point())


def test_side_files_travel_and_private_ones_do_not(tiny):
    source = tiny()
    wanted = [
        "LICENSE",
        "NOTICE.txt",
        "tokenizer.model",
        "additional_chat_templates/tool.jinja",
        "processor_config.json",
    ]
    unwanted = [".env", "train.log", "optimizer.pt", "modeling.py", "onnx/tokenizer.json", "checkpoint-9/chat.jinja"]
    for file in wanted + unwanted:
        (source / file).parent.mkdir(exist_ok=True)
        (source / file).write_text(json.dumps({"name": file}))
    output = hubquant.convert(source).output
    assert [read_json(output / file)["name"] for file in wanted] == wanted
    assert [file for file in unwanted if (output / file).exists()] == []


json_values = st.recursive(
    st.none() | st.integers(-9, 99) | st.floats() | st.sampled_from(["F32", "U8", "x"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets", "__metadata__"]), inner)
    ),
)
entries = st.fixed_dictionaries({"dtype": json_values, "shape": json_values, "data_offsets": json_values})


@pytest.mark.slow
@given(json_values | st.dictionaries(st.text(max_size=2), entries))
def test_any_header_gives_tensors_inside_the_file_or_our_own_error(header):
    text = json.dumps(header).encode()
    data = len(text).to_bytes(8, "little") + text + bytes(64)
    try:
        tensors = read_header("shard", len(data), lambda offset, length: data[offset : offset + length])
    except hubquant.InputError as error:
        assert "shard" in str(error)
    else:
        assert all(8 + len(text) <= tensor.offset <= len(data) - tensor.nbytes for tensor in tensors)
