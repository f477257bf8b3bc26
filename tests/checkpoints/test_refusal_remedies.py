"""Each test does what the refusal of an adapter or a source tells the user to do, and gets the model that was meant."""

import runpy
import shutil
import sys
from pathlib import Path

import mlx_lm
import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import hubquant
from hubquant.plugin_tools import loading
from support.adapters import ATTENTION, TOKENS, edit_adapter_config, save_trained, train, train_in_mlx
from support.judges import load_in_transformers, mlx_logits, relative_error, run_in_mlx
from support.outputs import weight_files
from support.tiny import INDEX, edit_config, read_tensors, rewrite
from support.tiny_dense import write_dense

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.PeftWarning")
UP = "model.layers.1.mlp.up_proj.weight"


def assert_converts_to(expected, source, tolerance=1e-4, **options):
    output = hubquant.convert(source, set=["*=float"], output="followed", force=True, **options).output
    assert relative_error(mlx_logits(output, TOKENS), expected) < tolerance


def logits(model):
    return loading.run_in_torch(model.eval(), TOKENS)


def merge_in_peft(base, adapter="adapter", folder="merged"):
    peft.PeftModel.from_pretrained(load_in_transformers(base), adapter).merge_and_unload().save_pretrained(folder)
    return Path(folder)


def fuse_in_mlx(monkeypatch, base):
    arguments = ["--model", str(base), "--adapter-path", "adapter", "--save-path", "fused", "--dequantize"]
    monkeypatch.setattr(sys, "argv", ["mlx_lm.fuse", *arguments])
    runpy.run_module("mlx_lm.fuse")["main"]()
    return Path("fused")


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "target_modules": ATTENTION, **settings})


MERGED_BY_PEFT = {
    "IA3": ("llama", lambda: peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])),
    "LOHA": ("llama", lambda: peft.LoHaConfig(target_modules=ATTENTION)),
    "pissa": ("llama", lambda: lora(init_lora_weights="pissa")),
    "olora": ("llama", lambda: lora(init_lora_weights="olora")),
    "lora_bias": ("qwen2", lambda: lora(lora_bias=True)),
    "DoRA": ("llama", lambda: lora(use_dora=True, target_modules=["embed_tokens"])),
    "is square": ("granitemoe", lambda: lora(target_parameters=["experts.down_proj"])),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", MERGED_BY_PEFT)
def test_an_adapter_that_is_sent_to_peft_converts_after_pefts_merge(tiny, cli, cause):
    kind, config = MERGED_BY_PEFT[cause]
    base = tiny(kind, dtype="float32", tied=False, intermediate_size=128)
    expected = logits(save_trained(load_in_transformers(base), config()))
    cli("plan", base, "--adapter", "adapter").refused(cause, "merge_and_unload")
    assert_converts_to(expected, merge_in_peft(base))


@pytest.mark.parametrize(
    ("cause", "config"),
    [
        ("PROMPT_TUNING", lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
        ("PREFIX_TUNING", lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
        ("alora_invocation_tokens", lambda: lora(task_type="CAUSAL_LM", alora_invocation_tokens=[7])),
        ("layer_replication", lambda: lora(layer_replication=[(0, 2), (1, 2)])),
    ],
)
def test_an_adapter_that_peft_cannot_merge_is_not_sent_there(tiny, cli, cause, config):
    tuned = save_trained(load_in_transformers(base := tiny()), config())
    with pytest.raises((AttributeError, RuntimeError), match=r"merg|shared tensors"):
        tuned.merge_and_unload().save_pretrained("merged")
    outcome = cli("plan", base, "--adapter", "adapter")
    outcome.refused(cause, "Convert its base")
    assert "merge_and_unload" not in outcome.err


def test_a_lora_bias_needs_a_bias_in_the_base(tiny, cli):
    tuned = save_trained(load_in_transformers(base := tiny()), lora(lora_bias=True))
    with pytest.raises(RuntimeError, match="bias"):
        tuned.merge_and_unload()
    cli("plan", base, "--adapter", "adapter").refused("lora_bias", "have no bias, convert the base")


def test_a_classifiers_adapter_is_not_sent_to_its_base_or_to_peft(tiny, cli):
    train(base := tiny())
    edit_adapter_config(task_type="SEQ_CLS")
    cli("plan", base, "--adapter", "adapter").refused("classifier", "Convert its base without it")


def test_a_key_that_bears_only_on_training_can_be_removed(tiny, cli):
    expected = logits(train(base := tiny(dtype="float32")))
    edit_adapter_config(loss_scale=2)
    cli("plan", base, "--adapter", "adapter").refused("loss_scale", "remove it")
    edit_adapter_config(loss_scale=None)
    assert_converts_to(expected, base, adapter="adapter")


@pytest.mark.parametrize(("kind", "fine_tune_type"), [("gpt_oss-mxfp4", "lora"), ("mixtral", "full")])
def test_an_adapter_that_is_sent_to_mlx_lm_converts_after_fusing(tiny, cli, monkeypatch, kind, fine_tune_type):
    base = tiny(kind, dtype="float32")
    expected = run_in_mlx(train_in_mlx(base, fine_tune_type), TOKENS)
    cli("plan", base, "--adapter", "adapter").refused("mlx_lm.fuse --dequantize", "--format mlx")
    assert_converts_to(expected, fuse_in_mlx(monkeypatch, base), 0.02, format="mlx")  # It fuses FP4 in bfloat16.


def test_weights_that_mlx_lm_rescales_are_left_to_mlx_lm(tiny, cli):
    train_in_mlx(base := tiny())
    edit_config(base, lambda config: config.update(norm_head=True))
    cli("plan", base, "--adapter", "adapter").refused("norm_head", "mlx_lm.fuse")


def test_a_fused_mixture_reaches_gguf_through_its_release_and_adapter(tiny, cli, monkeypatch):
    train_in_mlx(base := tiny("qwen3_moe"))
    cli("plan", fuse_in_mlx(monkeypatch, base), "--format", "gguf").refused("release", "--adapter")
    assert hubquant.convert(base, adapter="adapter", format="gguf").plan.source.adapter


@pytest.mark.parametrize(("copy", "options"), [("tiny-4bit", {}), ("tiny-mlx-bf16", {"set": ["*=float"]})])
def test_an_adapter_trained_on_an_mlx_copy_is_merged_into_the_release(tiny, cli, copy, options):
    base = tiny("qwen3_moe", dtype="float32")
    train_in_mlx(hubquant.convert(base, output=copy, **options).output)
    cli("plan", "adapter").refused("as SOURCE", "as --adapter")
    expected = run_in_mlx(mlx_lm.load(str(base), adapter_path="adapter")[0], TOKENS)
    assert_converts_to(expected, base, adapter="adapter")


def test_an_adapter_trained_on_bitsandbytes_is_merged_into_the_release(tiny, hub, cli):
    expected = logits(train(base := tiny(dtype="float32"), named="unsloth/tiny-bnb-4bit"))
    edit_config(packed := tiny(name="packed"), lambda c: c.update(quantization_config={"quant_method": "bitsandbytes"}))
    hub.add_repo("unsloth/tiny-bnb-4bit", packed)
    hub.add_repo("org/tiny", base)
    cli("plan", "adapter").refused("bitsandbytes", "as SOURCE", "as --adapter")
    assert_converts_to(expected, "org/tiny", adapter="adapter")


@pytest.mark.parametrize("named", ["gone/tiny", "/content/model"])
def test_a_base_that_cannot_be_found_is_given_as_the_source(tiny, hub, cli, named):
    expected = logits(train(base := tiny(dtype="float32"), named=named))
    cli("plan", "adapter").refused("Give the base as SOURCE")
    assert_converts_to(expected, base, adapter="adapter")


def test_an_adapter_on_an_adapter_is_merged_after_the_first(tiny, cli):
    train(base := tiny(dtype="float32"), "first")
    expected = logits(train(merged := merge_in_peft(base, "first"), seed=1))
    cli("plan", "first", "--adapter", "adapter").refused("itself an adapter", "merge_and_unload")
    assert_converts_to(expected, merged, adapter="adapter")


def test_a_pickled_adapter_converts_once_peft_has_saved_it_again(tiny, cli):
    expected = logits(train(base := tiny(dtype="float32")))
    torch.save(read_tensors("adapter"), "adapter/adapter_model.bin")
    Path("adapter/adapter_model.safetensors").unlink()
    cli("plan", "adapter").refused("pickled", "save_pretrained")
    peft.PeftModel.from_pretrained(load_in_transformers(base), "adapter").save_pretrained("adapter")
    assert_converts_to(expected, "adapter")


def test_an_adapter_without_its_config_asks_for_the_config(tiny, cli):
    expected = logits(train(tiny(dtype="float32")))
    config = Path("adapter/adapter_config.json").rename("adapter_config.json")
    cli("plan", "adapter").refused("without its adapter_config.json", "Copy that file")
    shutil.copy(config, "adapter")
    assert_converts_to(expected, "adapter")


def test_an_adapter_in_a_subfolder_of_a_repo_is_downloaded_first(tiny, hub, cli):
    expected = logits(train(base := tiny(dtype="float32"), "saved/checkpoint-500"))
    Path("saved/checkpoint-500/training_args.bin").write_bytes(b"")
    hub.add_repo("you/run", Path("saved"))
    for arguments in (["you/run"], [base, "--adapter", "you/run"]):
        cli("plan", *arguments).refused("`hf download you/run --local-dir run`", "subfolder", "checkpoint-500")
    snapshot_download("you/run", local_dir="run")
    assert_converts_to(expected, "run/checkpoint-500")


def test_a_head_that_mlx_lm_cannot_untie_converts_to_the_format_that_is_named(cli):
    write_dense(base := Path("base"), "gemma2")
    tuned = train(base, modules_to_save=["lm_head"])
    cli("plan", base, "--adapter", "adapter").refused("--format auto-round")
    output = hubquant.convert(base, adapter="adapter", format="auto-round").output
    assert torch.allclose(read_tensors(output)["lm_head.weight"].float(), tuned.lm_head.weight.float(), atol=0.01)


def test_a_change_to_a_tensor_that_the_family_leaves_out_can_be_dropped(tiny, cli):
    expected, name = logits(train(base := tiny(dtype="float32"))), "model.layers.0.self_attn.rotary_emb.inv_freq"
    rewrite(base, lambda tensors: tensors.update({name: torch.ones(16)}))
    tensors = read_tensors("adapter") | {f"base_model.model.{name}": torch.ones(16)}
    save_file(tensors, "adapter/adapter_model.safetensors")
    cli("plan", base, "--adapter", "adapter").refused(f"--drop '{name}'")
    assert_converts_to(expected, base, adapter="adapter", drop=[name])


def test_unmerged_lora_among_the_weights_converts_by_either_remedy(tiny, cli):
    base = tiny(dtype="float32")
    tuned = save_trained(load_in_transformers(base), lora())
    expected = logits(tuned)
    shutil.copytree(base, "state")
    save_file({name: tensor.clone() for name, tensor in tuned.state_dict().items()}, "state/model.safetensors")
    cli("plan", "state").refused("merge_and_unload", "--adapter")
    assert_converts_to(expected, base, adapter="adapter")
    assert_converts_to(expected, merge_in_peft(base))


def test_pickled_weights_convert_once_transformers_has_saved_them_again(tiny, cli):
    expected = mlx_logits(source := tiny(dtype="float32"), TOKENS)
    torch.save(read_tensors(source), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    cli("plan", source).refused("pickled", "save_pretrained")
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(source)
    assert_converts_to(expected, source)


def test_a_tensor_in_two_indexed_shards_converts_once_transformers_has_saved_it_again(tiny, cli):
    source = tiny(dtype="float32", shards=2)
    expected, twice = mlx_logits(source, TOKENS), {UP: read_tensors(source)[UP]}
    for shard in source.glob("*.safetensors"):
        save_file({name: each.clone() for name, each in load_file(shard).items()} | twice, shard, {"format": "pt"})
    cli("plan", source).refused(UP, "in both", "save_pretrained")
    load_in_transformers(source).save_pretrained(source)
    assert_converts_to(expected, source)


def test_two_sets_of_shards_convert_once_the_stale_one_is_removed(tiny, cli):
    source, older = tiny(shards=3), tiny(name="older", shards=2, seed=1)
    clean = weight_files(hubquant.convert(source, output="clean").output)
    (source / INDEX).unlink()
    stale = [Path(shutil.copy(shard, source)) for shard in older.glob("*.safetensors")]
    cli("plan", source).refused("Remove the shard that is stale")
    for shard in stale:
        shard.unlink()
    assert weight_files(hubquant.convert(source).output) == clean


def test_a_single_file_beside_some_shards_converts_once_the_index_is_removed(tiny, cli):
    source, newer = tiny(shards=2), tiny(name="newer", seed=1)
    (source / "model-00002-of-00002.safetensors").unlink()
    shutil.copy(newer / "model.safetensors", source)
    cli("plan", source).refused("remove the index")
    (source / INDEX).unlink()
    assert weight_files(hubquant.convert(source).output) == weight_files(hubquant.convert(newer).output)


def test_a_tied_head_that_differs_converts_by_either_remedy(tiny, cli):
    source = tiny(dtype="float32", tied=True)
    expected = mlx_logits(source, TOKENS)
    rewrite(source, lambda tensors: tensors.update({"lm_head.weight": -tensors["model.embed_tokens.weight"]}))
    cli("convert", source).refused("Set tie_word_embeddings to false", "--drop 'lm_head.weight'")
    assert_converts_to(expected, source, drop=["lm_head.weight"])
    edit_config(source, lambda config: config.update(tie_word_embeddings=False))
    assert_converts_to(-expected, source)
