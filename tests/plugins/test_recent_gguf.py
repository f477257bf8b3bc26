"""The families that only a llama.cpp later than the tests' own runs. Put such a `llama-server` on the PATH for them."""

import subprocess
from base64 import b64encode
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

import hubquant
from hubquant.plugin_tools import loading
from support import calibrating
from support.gguf_judges import first_file, keys_in, llama_server, require_llama_cpp, tensors_in
from support.judges import relative_error
from support.tiny import edit_config, read_tensors, rewrite
from support.tiny_configs import EOS, IMAGE
from support.tiny_qwen4 import write_qwen4
from support.tiny_recent import write_recent
from support.torch_judges import TOKENS

pytestmark = pytest.mark.slow

SOURCE = Path("source")
NGRAMS = "model.language_model.layers.1.ple.ple_embedding"
IN_FLOAT32 = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")
# Each family's image processor, the side of an image that nobody scales, and the texts around an image.
IMAGES = {
    "qwen4_moe": (
        lambda: transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 16, "longest_edge": 1 << 20}),
        64,
        ("<|vision_start|>", "<|vision_end|>"),
    ),
    "glm5_next": (
        lambda: transformers.Glm5NextImageProcessor(patch_size=4),
        32,
        ("<|begin_of_image|>", "<|end_of_image|>"),
    ),
}


def write(kind):
    return (write_qwen4 if kind.startswith("qwen4") else write_recent)(SOURCE, kind)


def recent_server(file, *flags):
    require_llama_cpp()
    # The server may exit before it has logged why, so a program that logs at once is asked.
    trial = subprocess.run(["llama-quantize", "--dry-run", file, "Q8_0"], capture_output=True)
    if b"unknown model architecture" in trial.stderr:
        pytest.skip("This llama.cpp lacks the family.")
    return llama_server("--model", file, *flags)


def logits_in_llama_cpp(file, prompts, *flags):
    """The logits after each prompt, less their mean."""
    with recent_server(file, *IN_FLOAT32, *flags) as post:
        # The bias changes only the sampled token. After half a character, the server would report no probabilities.
        settings = {"n_predict": 1, "n_probs": 320, "cache_prompt": False, "logit_bias": [[40, 1000]]}
        answers = [post("completion", prompt=prompt, **settings) for prompt in prompts]
    listed = (
        sorted(answer["completion_probabilities"][0]["top_logprobs"], key=lambda t: t["id"]) for answer in answers
    )
    logits = np.array([[token["logprob"] for token in tokens] for tokens in listed])
    return logits - logits.mean(axis=1, keepdims=True)


@pytest.mark.parametrize("kind", ["qwen4_moe", "qwen4_exp_text", "lfm3", "glm5_next"])
def test_llama_cpp_computes_what_the_source_does(kind):
    model, tokens, lengths = write(kind), [*TOKENS[0][:15], EOS, *TOKENS[0][15:]], np.array([1, 7, 17, 22, 25])
    result = hubquant.convert(SOURCE, format="gguf", preset="F16")
    assert result.plan.artifacts[0].untested_runtimes == ["llama.cpp"]
    assert "needs a recent llama.cpp" in (result.output / "README.md").read_text()
    found = logits_in_llama_cpp(first_file(result), [tokens[:length] for length in lengths])
    expected = loading.run_in_torch(model, tokens)[lengths - 1]
    assert relative_error(found, expected - expected.mean(axis=1, keepdims=True)) < 0.01


@pytest.mark.parametrize("kind", IMAGES)
def test_llama_cpp_computes_for_an_image_what_the_source_does(kind, monkeypatch):
    make_processor, side, (before, after) = IMAGES[kind]
    model, processor = write(kind), make_processor()
    processor.save_pretrained(SOURCE)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8))
    image.save("image.png")
    result = hubquant.convert(SOURCE, format="gguf", preset="F16")
    monkeypatch.setenv("LLAMA_MEDIA_MARKER", "<image>")
    prompt = {"prompt_string": "a<image>bc", "multimodal_data": [b64encode(Path("image.png").read_bytes()).decode()]}
    flags = "--mmproj", result.output / result.plan.companions["vision"].file, "--image-min-tokens", 1
    (found,) = logits_in_llama_cpp(first_file(result), [prompt], *flags)

    tokenizer, inputs = (
        Tokenizer.from_file(str(SOURCE / "tokenizer.json")),
        processor(images=[image], return_tensors="pt"),
    )
    slots = [IMAGE] * (len(inputs["pixel_values"]) // 4)
    ids = torch.tensor([[*tokenizer.encode(f"a{before}").ids, *slots, *tokenizer.encode(f"{after}bc").ids]])
    with torch.no_grad():
        expected = model(input_ids=ids, mm_token_type_ids=(ids == IMAGE).int(), **inputs).logits[0, -1].numpy()
    assert relative_error(found, expected - expected.mean()) < 0.01


def test_glms_drafter_proposes_tokens_in_llama_cpp():
    write("glm5_next")
    result = hubquant.convert(SOURCE, format="gguf")
    flags = "--spec-type", "draft-mtp", "-md", result.output / result.plan.companions["mtp"].file
    with recent_server(first_file(result), *flags) as post:
        assert post("completion", prompt=[5, 6, 7], n_predict=8, logit_bias=[[40, 1000]])["timings"]["draft_n"]


def test_the_hashes_constants_are_the_sources_and_the_table_is_one_tensor():
    write("qwen4_moe")
    multipliers = [(1 << 54) + 1, 3, 5]  # A model whose vocabulary was resized keeps the constants of the old size.
    rewrite(SOURCE, lambda tensors: tensors.update({f"{NGRAMS}.layer_multipliers": torch.tensor(multipliers)}))
    result, stored = hubquant.convert(SOURCE, format="gguf", preset="F16"), read_tensors(SOURCE)
    keys = keys_in(first_file(result))
    assert keys["qwen4exp.ple.layer_multipliers"] == multipliers
    assert keys["qwen4exp.ple.head_vocab_sizes"] == [211, 223, 227, 229]
    table = torch.cat([stored[f"{NGRAMS}.ngram_embedding.shard_{number}.weight"] for number in range(16)])
    assert np.array_equal(tensors_in(first_file(result))["per_layer_token_embd.weight"].data, table)
    assert "vision" in result.plan.companions


@pytest.mark.parametrize("kind", ["qwen4_moe", "glm5_next"])
def test_a_gguf_file_is_calibrated_and_measured_on_the_sources_own_model(kind):
    write(kind)
    calibrating.write_texts()
    in_gguf = calibrating.convert(SOURCE, "auto", preset="Q4_K_M")
    measured = (calibrating.evaluate(result, SOURCE) for result in (in_gguf, hubquant.convert(SOURCE)))
    assert in_gguf.plan.method == "imatrix"
    assert next(measured).source_perplexity == pytest.approx(next(measured).source_perplexity, rel=1e-3)


@pytest.mark.parametrize("setting", [{"output_gate_type": "silu"}, {"norm_topk_prob": False}])
def test_settings_that_llama_cpp_fixes_for_qwen4_are_refused(cli, setting):
    write("qwen4_moe")
    edit_config(SOURCE, lambda config: config["text_config"].update(setting))
    cli("plan", SOURCE, "--format", "gguf").refused(*setting, "llama.cpp cannot run")
