"""Qwen4, dense and MoE: its outputs in the real loaders, its n-gram table, and calibration."""

import shutil
from math import prod
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten

import hubquant
from hubquant.plugin_tools import loading
from support import calibrating
from support.compressed_judges import loaded_logits
from support.judges import mlx_logits, relative_error
from support.outputs import edit_json, read_json, weight_files
from support.real_headers import ITEM_BYTES, write_sparse
from support.tiny import CHAT_TEMPLATE, _write_tokenizer, edit_config, read_tensors, rewrite
from support.tiny_configs import EOS, IMAGE, QWEN3_5, VISION_END, VISION_START
from support.tiny_hybrids import add_noise, logits_of
from support.tiny_qwen4 import FLASH_NEXT, real_size, write_qwen4
from support.torch_judges import TOKENS, distance

pytestmark = pytest.mark.slow

SOURCE = Path("source")
TABLE = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen4") / "source"
    return folder, write_qwen4(folder, "qwen4_moe")


@pytest.fixture
def moe(written):
    """Puts a Qwen4 MoE with tower and drafter in SOURCE, and returns transformers' model."""
    shutil.copytree(written[0], SOURCE)
    return written[1]


def assert_runs_in_mlx_as(model, **options):
    result = hubquant.convert(SOURCE, **options)
    assert list(result.plan.artifacts[0].runtimes) == ["mlx-vlm"]
    assert relative_error(mlx_logits(result.output, TOKENS[0], "mlx-vlm"), logits_of(model)) < 1e-3
    return result.output


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen4", {}),
        ("qwen4_exp", {}),
        ("qwen4_text", {"output_gate_type": None, "rope_parameters": None, "indexer_head_dim": 64}),
        ("qwen4_moe_text", {"layer_types": ["indexed_attention", "linear_attention", "indexed_attention"]}),
        ("qwen4_exp_text", {"ple_layer_ids": [1, 2], "tie_word_embeddings": True}),
    ],
)
def test_mlx_vlm_computes_what_transformers_does(kind, settings):
    from mlx_vlm import generate, load

    output = assert_runs_in_mlx_as(write_qwen4(SOURCE, kind, **settings))
    assert (output / "mtp").exists() == (kind not in ("qwen4", "qwen4_text"))
    assert generate(*load(str(output)), "Hello", max_tokens=2).prompt_tokens == 5


def test_an_image_gives_the_same_logits_in_mlx_vlm_and_transformers(moe):
    output = assert_runs_in_mlx_as(moe)
    assert sum(".ngram_embedding.shards." in name for name in read_json(output / "config.json")["quantization"]) == 16
    pixels, grid = np.random.default_rng(0).normal(size=(16, 3 * 2 * 16 * 16)).astype(np.float32), [[1, 4, 4]]
    tokens = [[7, VISION_START, *[IMAGE] * 4, VISION_END, 8, EOS, *TOKENS[0]]]
    model = loading.load_in_mlx(output, "mlx-vlm")
    ours = model(mx.array(tokens), pixel_values=mx.array(pixels), image_grid_thw=mx.array(grid)).logits
    ids, image = torch.tensor(tokens), {"pixel_values": torch.from_numpy(pixels), "image_grid_thw": torch.tensor(grid)}
    with torch.no_grad():
        theirs = moe(input_ids=ids, mm_token_type_ids=(ids == IMAGE).int(), **image).logits
    assert relative_error(np.array(ours), theirs.numpy()) < 1e-3


def test_the_drafter_is_what_mlx_vlm_would_split_off_and_decodes_the_plain_text(moe):
    from mlx_vlm.generate import generate_step
    from mlx_vlm.speculative.drafters import load_drafter

    in_float = hubquant.convert(SOURCE, output="float", set=["mtp.*=float"]).output
    (ours, _), (theirs, _) = load_drafter(str(in_float / "mtp")), load_drafter(str(SOURCE))
    found, expected = (dict(tree_flatten(drafter.parameters())) for drafter in (ours, theirs))
    assert found.keys() == expected.keys()
    assert all(mx.array_equal(found[name], expected[name]) for name in found)

    output = hubquant.convert(SOURCE).output
    model, (drafter, kind) = loading.load_in_mlx(output, "mlx-vlm"), load_drafter(str(output / "mtp"))
    embedded, hidden, tokens = mx.random.normal((1, 12, 128)), mx.random.normal((1, 12, 256)), mx.arange(12)[None]
    states = (np.array(each._forward_hidden(embedded, hidden, tokens, None)[0]) for each in (drafter, theirs))
    assert relative_error(*states) < 1e-3

    def generate(**more):
        steps = generate_step(mx.array([[5, 6, 7, 8]]), model, None, None, max_tokens=6, temperature=0.0, **more)
        return [int(token) for token, _ in steps]

    assert generate(draft_model=drafter, draft_kind=kind) == generate()


@pytest.mark.parametrize(
    ("format", "kind", "runtime"),
    [
        ("auto-round", "qwen4_moe", "transformers"),
        ("auto-round", "qwen4_text", "transformers"),
        ("gptq", "qwen4_exp", "GPTQModel"),
    ],
)
def test_each_claimed_loader_computes_what_the_source_does(loaders, format, kind, runtime):
    model = write_qwen4(SOURCE, kind)
    result = hubquant.convert(SOURCE, format=format)
    assert list(result.plan.artifacts[0].runtimes) == [runtime]
    answer = loaders[format].run(runtime, result.output)
    assert (answer["missing"], answer["unexpected"]) == ([], [])
    assert distance(answer["logits"], torch.tensor(logits_of(model))) < 0.02


@pytest.mark.parametrize("drop", [[], ["vision"]])
def test_compressed_tensors_computes_what_the_source_does(moe, drop):
    edit_config(SOURCE, lambda config: config.update(eos_token_id=[7, EOS]))  # The n-grams must not be padded with 7.
    output = hubquant.convert(SOURCE, format="compressed-tensors", preset="4bit", drop=drop).output
    assert relative_error(loaded_logits(output), logits_of(moe)) < 1e-4
    assert "mtp.fc_hidden.weight" in read_tensors(output)


def take_shards(tensors):
    return [tensors.pop(f"{TABLE}.shard_{number}.weight") for number in range(16)]


def as_one_tensor(tensors):
    tensors[f"{TABLE}.weight"] = torch.cat(take_shards(tensors))


def in_fp8_with_one_scale(tensors):
    for number, shard in enumerate(take_shards(tensors)):
        tensors[f"{TABLE}.shard_{number}.weight"] = (shard * 64).to(torch.float8_e4m3fn)
    tensors[f"{TABLE}.weight_scale"] = torch.tensor([1 / 64])


@pytest.mark.parametrize("format", ["mlx", "compressed-tensors"])
@pytest.mark.parametrize("store", [as_one_tensor, in_fp8_with_one_scale])
def test_other_storages_of_the_table_give_the_same_model(moe, store, format):
    rewrite(SOURCE, store)
    calibrating.write_texts()
    result = hubquant.convert(SOURCE, format=format, preset="4bit")
    logits = mlx_logits(result.output, TOKENS[0], "mlx-vlm") if format == "mlx" else loaded_logits(result.output)
    assert relative_error(logits, logits_of(moe)) < 1e-3
    assert calibrating.evaluate(result, SOURCE).kl < 1e-6


def test_shards_of_different_sizes_fit_only_auto_round(cli):
    write_qwen4(SOURCE, "qwen4_moe_text", split_ngram_parts=5)
    cli("plan", SOURCE).refused("5 shards differ in size", "--format auto-round")
    assert cli("plan", SOURCE, "--format", "auto-round").status == 0


@pytest.mark.parametrize("format", ["mlx", "gguf"])
def test_a_rope_setting_that_the_runtime_ignores_is_refused(cli, format):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "truncate": False}
    write_qwen4(SOURCE, "qwen4_moe", rope_parameters=QWEN3_5["rope_parameters"] | yarn)
    cli("plan", SOURCE, "--format", format).refused("truncate", "--accept-differences")


def test_an_absurd_table_is_refused_at_once(moe, cli):
    edit_config(SOURCE, lambda config: config["text_config"].update(ngram_vocab_size_base=10**30))
    cli("plan", SOURCE).refused("n-gram table", "impossible size")


def test_an_evaluation_sees_the_loss_in_the_table_as_the_real_loaders_do(moe):
    add_noise(SOURCE, TABLE)
    calibrating.write_texts()
    result = hubquant.convert(SOURCE, set=["*.shard_*=2"], eval="unseen.txt", samples=4, seq_len=64)
    assert result.evaluation.kl == pytest.approx(calibrating.kl_in_mlx_vlm(result, SOURCE), rel=0.01)
    assert result.evaluation.kl > 1e-3


def test_a_chat_template_that_only_a_subfolder_has_reaches_mlx_vlm(moe):
    from mlx_vlm import load

    edit_json(SOURCE / "tokenizer_config.json", lambda config: config.pop("chat_template"))
    (SOURCE / "tokenizer-compat").mkdir()
    (SOURCE / "tokenizer-compat/chat_template.jinja").write_text(CHAT_TEMPLATE)
    assert load(str(hubquant.convert(SOURCE).output))[1].chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("method", ["auto", "best"])
def test_calibration_loses_less_than_plain_rounding(moe, method):
    add_noise(SOURCE, "language_model.layers")
    calibrating.write_texts()
    plain, calibrated = (calibrating.convert(SOURCE, name, preset="4bit") for name in ("rtn", method))
    assert calibrated.plan.method != "rtn"
    assert calibrating.evaluate(calibrated, SOURCE).kl < 0.9 * calibrating.evaluate(plain, SOURCE).kl


def test_a_streamed_source_gives_the_files_and_figures_of_a_local_one(moe, hub):
    add_noise(SOURCE, "language_model.layers")
    calibrating.write_texts()
    hub.add_repo("org/model", SOURCE)
    options = {"eval": "unseen.txt", "samples": 2}
    local = calibrating.convert(SOURCE, "gptq", output="local", **options)
    streamed = calibrating.convert("org/model", "gptq", output="streamed", stream=True, **options)
    assert weight_files(streamed.output) == weight_files(local.output)
    assert calibrating.evaluate(local, "org/model").kl == pytest.approx(calibrating.evaluate(local, SOURCE).kl)
    assert streamed.evaluation.kl == pytest.approx(local.evaluation.kl)


def test_at_real_size_the_table_takes_neither_memory_nor_a_file_of_its_own(monkeypatch):
    monkeypatch.setattr("hubquant.pipeline.writing.resources._usable_cores", lambda: 2)  # Each thread adds memory.
    config, table = real_size("qwen4_exp", **FLASH_NEXT)
    assert len(table) == 1_658  # This count and the bytes are the release's.
    assert sum(ITEM_BYTES[dtype] * prod(shape) for dtype, shape in table.values()) == 359_999_963_128
    _write_tokenizer(write_sparse(SOURCE, config, table), "qwen4_exp")
    plan = hubquant.plan(SOURCE, preset="2.5bpw", method="imatrix")
    assert 2.5 <= plan.artifacts[0].bpw < 2.52
    assert len(plan.artifacts[0].bit_map) < 50
    assert plan.memory_bytes < 3e9
    assert max(plan.artifacts[0].shards.values()) < 6e9


def test_plugins_check_shrinks_the_table_and_its_shards(cli, moe):
    outcome = cli("plugins", "check", SOURCE, "--only", "conversion")
    assert outcome.status == 0
    assert "A random copy" in outcome.out
