"""LoRA adapters, made and judged by peft."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from mlx_lm.utils import load_config
from safetensors.torch import save_file

import hubquant
from hubquant import Progress
from hubquant.checkpoints.adapters.open_adapter import open_with_adapter
from hubquant.plugin_tools import loading
from support.adapters import EXPERTS, TOKENS, edit_adapter_config, train
from support.any_family import derive_in_this_process, write_family
from support.gguf_judges import first_file, keys_in
from support.judges import load_in_transformers, mlx_logits, relative_error
from support.outputs import edit_json, read_json, weight_files
from support.patches import set_block_size
from support.tiny import read_tensors, write_tiny
from support.tiny_configs import EOS
from support.tiny_dense import write_dense

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def edit_adapter(edit):
    tensors = read_tensors("adapter")
    edit(tensors)
    save_file(tensors, "adapter/adapter_model.safetensors")


CASES = {
    "plain": ("llama", {}, {"target_modules": "all-linear"}),
    "rslora": ("llama", {}, {"use_rslora": True}),
    "dora": ("llama", {}, {"use_dora": True}),
    "patterns": ("llama", {}, {"rank_pattern": {"layers.1.self_attn.q_proj": 2}, "alpha_pattern": {"v_.*": 40}}),
    "some layers": ("llama", {}, {"layers_to_transform": [0]}),
    "biases": ("qwen2", {}, {"bias": "lora_only"}),
    "saved modules": ("llama", {"tied": False}, {"modules_to_save": ["lm_head", "post_attention_layernorm"]}),
    "saved tied modules": ("llama", {"tied": True}, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "embedding": ("llama", {"tied": False}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "added tokens": ("llama", {"tied": False}, {"added_tokens": 3, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "added tied tokens": ("llama", {"tied": True}, {"added_tokens": 3}),
    "single tokens": ("llama", {"tied": True}, {"trainable_token_indices": [6, 11]}),
    "experts one by one": ("qwen3_moe", {}, EXPERTS),
    "renamed experts": ("mixtral", {}, EXPERTS),
    "stacked experts": ("granitemoe", {}, EXPERTS),
    "fused": ("phi3", {}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "multimodal": ("qwen3_5", {}, {"target_modules": ["q_proj", "in_proj_qkv", "down_proj"]}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_merge_gives_the_logits_of_pefts_own(tiny, case):
    kind, config, settings = CASES[case]
    base = tiny(kind, dtype="float32", **config)
    expected = loading.run_in_torch(train(base, **settings), TOKENS)
    output = hubquant.convert(base, adapter="adapter", set=["*=float"]).output
    assert relative_error(mlx_logits(output, TOKENS), expected) < 1e-4
    unmerged = loading.run_in_torch(load_in_transformers(base), TOKENS)
    assert relative_error(unmerged, expected[:, : unmerged.shape[1]]) > 0.02


def test_gpt2s_transposed_modules_merge_in_a_derived_family(monkeypatch):
    derive_in_this_process(monkeypatch)
    base = write_family(Path("gpt2"), "gpt2")
    expected = loading.run_in_torch(train(base, target_modules=["c_attn", "c_proj"]).eval(), TOKENS)
    output = hubquant.convert(base, adapter="adapter", set=["*=float"]).output
    assert relative_error(mlx_logits(output, TOKENS), expected) < 1e-4
    with pytest.raises(hubquant.InputError, match="ends at layer 3"):
        hubquant.plan(write_family(Path("deeper"), "gpt2", n_layer=5), adapter="adapter")


@pytest.fixture
def on_hub(tiny, hub):
    """org/base and its adapter you/tuned."""
    base = tiny(name="base")
    train(base, named="org/base")
    for folder, repo in ((base, "org/base"), (Path("adapter"), "you/tuned")):
        (folder / "README.md").write_text("---\nlicense: mit\n---\n")
        hub.add_repo(repo, folder)
    return base


def test_an_adapter_brings_its_base_and_the_card_names_both(on_hub, cli, monkeypatch):
    result = cli("convert", "you/tuned", "--stream", "--json").json
    assert result["output"] == "tuned-4bit-mlx"
    card = ModelCard.load("tuned-4bit-mlx/README.md")
    assert card.data.base_model == ["org/base", "you/tuned"]
    assert "with the adapter [you/tuned]" in card.text

    set_block_size(monkeypatch, 1000)
    local = hubquant.convert(on_hub, adapter="adapter", output="local").output
    assert weight_files(local) == weight_files("tuned-4bit-mlx")
    assert weight_files(local) != weight_files(hubquant.convert(on_hub).output)
    command = next(line for line in card.text.splitlines() if line.startswith("hubquant convert"))
    assert weight_files(cli(*command.split()[1:], "-o", "again", "--json").json["output"]) == weight_files(local)


def test_the_adapters_tokenizer_and_template_win(tiny):
    train(base := tiny())
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained("adapter")
    output = hubquant.convert(base, adapter="adapter").output
    chat = [{"role": "user", "content": "Hello"}]
    assert transformers.AutoTokenizer.from_pretrained(output).apply_chat_template(chat, tokenize=False) == "Hello!"


def test_verify_and_eval_need_the_same_adapter(tiny, cli):
    train(base := tiny())
    train(base, "other", seed=1)
    hubquant.convert(base, adapter="adapter", output="out", preset="8bit", method="gptq", samples=2, seq_len=32)
    assert hubquant.evaluate("out", source=base, adapter="adapter", samples=2, seq_len=32).kl < 0.01
    cli("verify", "out", "--source", base).refused("--adapter")
    cli("verify", "out", "--source", base, "--adapter", "other").refused("another adapter", status=1)
    cli("convert", base, "--adapter", "other", "-o", "out").refused("holds something else")


@pytest.fixture
def beside(tiny):
    """A folder with an adapter beside its base's weights, and the output's weights without and with the adapter."""
    train(base := tiny(name="base"), named="org/base")
    plain = weight_files(hubquant.convert(base, output="plain").output)
    merged = weight_files(hubquant.convert(base, adapter="adapter", output="merged").output)
    shutil.copytree("adapter", base, dirs_exist_ok=True)
    return base.rename("my-tune"), plain, merged


@pytest.mark.parametrize("place", ["folder", "hub"])
def test_an_adapter_beside_whole_weights_stops_until_a_flag_says_what_is_meant(beside, hub, cli, place):
    source, plain, merged = beside
    if place == "hub":
        hub.add_repo("you/my-tune", source)
        source = "you/my-tune"
    for command in (["plan"], ["convert"], ["convert", "--preset", "4bit,8bit"]):
        cli(*command, source).refused("adapter_model.safetensors", "--adapter", "--no-adapter")
    assert weight_files(cli("convert", source, "--adapter", source, "-o", "a", "--json").json["output"]) == merged
    assert weight_files(cli("convert", source, "--no-adapter", "-o", "b", "--json").json["output"]) == plain
    assert "is not applied" in Path("b/README.md").read_text()


def test_a_copy_of_weights_beside_an_adapter_is_checked_without_a_flag(beside):
    source, sizes = beside[0], {"samples": 2, "seq_len": 16}
    output = hubquant.convert(source, no_adapter=True, preset="8bit").output
    assert hubquant.verify(output, source=source).compared
    assert hubquant.evaluate(output, source=source, **sizes).kl < 0.01
    assert hubquant.compare(output, source=source, **sizes).results[0].kl < 0.01
    (output / "hubquant.json").unlink()  # As if another tool had made it.
    assert hubquant.compare(output, source=source, **sizes).results[0].kl < 0.01


def test_no_adapter_contradicts_an_adapter(tiny, cli):
    train(base := tiny())
    cli("plan", base, "--adapter", "adapter", "--no-adapter").refused("Leave out one of the two")
    cli("plan", "adapter", "--no-adapter").refused("without whole weights")


def test_an_adapter_in_a_subfolder_does_not_stop_a_merged_model(tiny):
    train(base := tiny(), base / "adapter")
    assert not any("adapter" in note for note in hubquant.plan(base).notes)


def test_a_mirror_follows_the_adapter(on_hub, hub):
    Path("mirror.toml").write_text('namespace = "me"\n[[model]]\nsource = "you/tuned"\n')

    def status():
        (result,) = hubquant.mirror("mirror.toml").results
        return result.status

    assert [status(), status()] == ["converted", "up-to-date"]
    train(on_hub, seed=1, named="org/base")
    hub.add_repo("you/tuned", Path("adapter"))
    assert status() == "converted"
    expected = weight_files(hubquant.convert(on_hub, adapter="adapter").output)["model.safetensors"]
    assert hub.files("me/tuned-4bit-mlx")["model.safetensors"] == expected


def test_a_mirror_sees_that_an_adapters_base_is_no_longer_gated(on_hub, hub):
    config, base = {"namespace": "me", "model": [{"source": "you/tuned"}]}, hub.repos["org/base"]
    base.gated, base.granted = "manual", False
    assert hubquant.mirror(config).counts == {"skipped": 1}
    base.gated = False
    assert hubquant.mirror(config, dry_run=True).counts == {"would-convert": 1}


def test_an_adapter_from_the_hub_never_leads_to_a_local_folder(tiny, hub, cli):
    train(tiny())
    hub.add_repo("you/tuned", Path("adapter"))
    cli("plan", "you/tuned").refused("names no model on the Hub")


def test_another_base_on_the_hub_is_refused_by_name(on_hub, hub, cli):
    hub.add_repo("org/base-instruct", on_hub)
    cli("plan", "org/base-instruct", "--adapter", "you/tuned").refused("trained on 'org/base'", "'org/base-instruct'")
    edit_adapter_config(base_model_name_or_path="org/base-instruct")
    assert hubquant.plan("org/base-instruct", adapter="adapter").source.adapter


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["Tiny-1B", "base", "checkpoint-500"])
@pytest.mark.parametrize(
    "named",
    [
        "org/Tiny-1B-Instruct",
        "/data/Tiny-1B-Instruct/",
        "D:\\models\\Tiny-1B-Instruct",
        "/root/hub/models--org--Tiny-1B-Instruct/snapshots/0123abc",
    ],
)
def test_a_folder_of_another_name_is_refused_until_it_has_the_bases_name(tiny, cli, folder, named):
    train(base := tiny(name=folder), named=named)
    cli("plan", base, "--adapter", "adapter").refused("was trained on", "rename its folder to 'Tiny-1B-Instruct'")
    Path("Tiny-1B-Instruct").symlink_to(base)
    assert cli("plan", "Tiny-1B-Instruct", "--adapter", "adapter").status == 0


@pytest.mark.parametrize(
    ("folder", "named"),
    [
        ("org_Tiny-1B", "org/Tiny-1B"),
        ("tiny-1b", "unsloth/Tiny-1B-unsloth-bnb-4bit"),
        ("Tiny-1B", "/workspace/base_model"),
        ("Tiny-1B", "models/base"),
        ("Qwen_Qwen2.5-7B-Instruct", "unsloth/qwen2.5-7b-instruct-unsloth-bnb-4bit"),
        ("Qwen2.5-7B-Instruct/main", "Qwen/Qwen2.5-7B-Instruct"),
        ("Qwen2.5-7B-Instruct", "/kaggle/input/qwen2.5/transformers/7b-instruct/1"),
    ],
)
def test_a_folder_whose_name_does_not_contradict_the_adapter_is_merged(tiny, folder, named):
    train(base := tiny(name=folder), named=named)
    assert hubquant.plan(base, adapter="adapter").source.adapter


@pytest.mark.parametrize(
    ("folder", "named"),
    [
        ("Tiny/transformers/1B/1", "/kaggle/input/Tiny/transformers/1B-Instruct/1"),
        *((f"Tiny-1B/{inner}", f"/models/Tiny-1B-Instruct/{inner}") for inner in ("hf", "model", "main")),
        ("Tiny-1B", "unsloth/Tiny-1B-Instruct-unsloth-bnb-4bit"),
        ("sft_Tiny-1B-Instruct", "org/Tiny-1B-Instruct"),
    ],
)
def test_the_nearest_meaningful_name_decides(tiny, cli, folder, named):
    train(base := tiny(name=folder), named=named)
    cli("plan", base, "--adapter", "adapter").refused("rename its folder to 'Tiny-1B-Instruct',")


def test_the_weights_decide_between_two_folders_on_this_machine(tiny, cli):
    train(own := tiny(name="instruct/Tiny-1B"))
    cli("plan", tiny(name="base/Tiny-1B", seed=1), "--adapter", "adapter").refused("has other weights")
    assert hubquant.plan(shutil.copytree(own, "Copy-2B"), adapter="adapter").source.adapter


def test_the_checkpoint_of_another_run_is_refused(tiny, cli):
    train(own := tiny(name="first/checkpoint-500"))
    other = tiny(name="second/checkpoint-500", seed=1)
    Path("link").symlink_to(own)
    assert hubquant.plan("link", adapter="adapter").source.adapter
    cli("plan", other, "--adapter", "adapter").refused(f"set base_model_name_or_path to '{other}'")
    edit_adapter_config(base_model_name_or_path=str(other))
    assert hubquant.plan(other, adapter="adapter").source.adapter


def train_with_end_token(base):
    """Saves an adapter and a tokenizer with a new end token, and returns that token's id."""
    train(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained("adapter")
    return tokenizer.eos_token_id


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"), [("llama", {}), ("qwen3_5", {"linear_key_head_dim": 32, "linear_value_head_dim": 32})]
)
@pytest.mark.parametrize("generation", ["the base's", "the adapter's", "none"])
def test_the_adapters_end_token_stops_every_runtime(tiny, kind, sizes, generation):
    new = train_with_end_token(base := tiny(kind, **sizes))
    if generation == "the adapter's":
        shutil.copy(base / "generation_config.json", "adapter")
    elif generation == "none":
        (base / "generation_config.json").unlink()
    output = hubquant.convert(base, adapter="adapter", output="mlx").output
    assert load_config(output)["eos_token_id"] == [new, EOS]
    assert hubquant.verify(output, source=base, adapter="adapter").compared

    output = hubquant.convert(base, adapter="adapter", format="auto-round", output="torch").output
    config = transformers.AutoConfig.from_pretrained(output)
    if generation == "none":
        assert transformers.GenerationConfig.from_model_config(config).eos_token_id == [new, EOS]
    else:
        assert transformers.GenerationConfig.from_pretrained(output).eos_token_id == [new, EOS]
        assert config.get_text_config().eos_token_id == new

    keys = keys_in(first_file(hubquant.convert(base, adapter="adapter", format="gguf", output="gguf")))
    assert keys["tokenizer.ggml.eos_token_id"] == new


def test_the_generation_config_stays_as_it_is_under_the_bases_end_token(tiny):
    train(base := tiny())
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained("adapter")
    (base / "generation_config.json").write_text('{"eos_token_id": 256}')
    output = hubquant.convert(base, adapter="adapter").output
    assert (output / "generation_config.json").read_text() == '{"eos_token_id": 256}'


def test_an_end_token_without_its_tokenizer_is_refused(tiny, cli):
    new = train_with_end_token(base := tiny())
    tokenizer = transformers.AutoTokenizer.from_pretrained("adapter")
    Path("adapter/tokenizer.json").unlink()
    cli("plan", base, "--adapter", "adapter").refused("<|done|>", "save_pretrained")
    tokenizer.save_pretrained("adapter")
    assert new in load_config(hubquant.convert(base, adapter="adapter").output)["eos_token_id"]


@pytest.mark.parametrize(
    ("other", "words"), [({"hidden_size": 64}, "q_proj"), ({"num_hidden_layers": 3}, "ends at layer 1")]
)
def test_a_base_of_another_shape_is_refused(tiny, cli, other, words):
    train(tiny())
    cli("plan", write_tiny("other", "llama", **other), "--adapter", "adapter").refused("does not fit other", words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"lora_B_layout": "diagonal"}, "diagonal"),
        ({"unsloth_fused_expert_lora": {"lora_A_layout": "rank_major"}}, "lora_A_layout"),
        ({"unsloth_fused_expert_lora": {"parameters": {"down_proj": {"lora_B_layout": "mixed"}}}}, "mixed"),
        ({"auto_mapping": {"unsloth_fused_expert_lora": {"swapped": True}}}, "swapped"),
        ({"expert_scaling": 2}, "expert_scaling"),
        ({"r": 8}, "rank 8"),
        ({"lora_alpha": "high"}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "not a valid regex"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tiny, cli, change, words):
    train(base := tiny())
    edit_adapter_config(**change)
    cli("plan", base, "--adapter", "adapter").refused(words)


QUERY = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (
            lambda tensors: tensors.update({"base_model.model.score.weight": torch.ones(2, 2)}),
            "score.weight matches no",
        ),
        (lambda tensors: tensors.pop(f"{QUERY}.lora_B.weight"), "lacks the lora_B"),
        (lambda tensors: tensors[f"{QUERY}.lora_A.weight"].fill_(torch.nan), "lora_A.weight holds NaN"),
    ],
)
def test_a_tensor_without_a_place_or_a_value_is_refused(tiny, cli, edit, words):
    train(base := tiny())
    edit_adapter(edit)
    cli("convert", base, "--adapter", "adapter").refused(words)


def test_a_pickled_adapter_is_never_loaded(tiny, cli):
    train(base := tiny())
    Path("adapter/adapter_model.safetensors").rename("adapter/adapter_model.bin")
    cli("plan", base, "--adapter", "adapter").refused("pickled")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_has_saved_gives_the_same(tiny, encoding):
    train(base := tiny())
    clean = weight_files(hubquant.convert(base, adapter="adapter", output="clean").output)
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(read_json(config), indent=2), encoding=encoding, newline="\r\n")
    assert weight_files(hubquant.convert(base, adapter="adapter").output) == clean


@pytest.mark.parametrize("saved", [["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_the_embedding_is_found_where_the_config_leaves_its_size_to_a_default(tiny, saved):
    train(base := tiny("gemma3", dtype="float32"), modules_to_save=saved)
    stated = hubquant.plan(base, adapter="adapter")
    edit_json(base / "config.json", lambda config: config["text_config"].pop("vocab_size"))
    assert any("unties" in note for note in stated.notes)
    assert open_with_adapter(base, None, "adapter", Progress()).config["tie_word_embeddings"] is False


def test_a_head_that_cannot_be_untied_is_blamed_on_the_adapter(cli):
    write_dense(base := Path("base"), "gemma2")
    train(base, modules_to_save=["lm_head"])
    cli("plan", base, "--adapter", "adapter").refused("adapter was trained with the head apart", "auto-round")


def test_the_adapters_pooling_task_and_licence_count(tiny):
    train(base := tiny())
    (base / "README.md").write_text("---\nlicense: mit\npipeline_tag: text-generation\n---\n")
    Path("adapter/README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    for folder, pooling in ((base, "lasttoken"), (Path("adapter"), "mean_tokens")):
        (folder / "modules.json").write_text("[]")
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    output = hubquant.convert(base, adapter="adapter").output
    assert read_json(output / "1_Pooling/config.json") == {"pooling_mode_mean_tokens": True}
    card = ModelCard.load(output / "README.md").data
    assert (card.pipeline_tag, card.license) == ("feature-extraction", ["mit", "cc-by-nc-4.0"])
