"""Each family's mmproj file in llama.cpp, held against the image embeddings of its source in transformers."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import hubquant
from hubquant.errors import InputError
from hubquant.formats.gguf.mmproj import normalization_keys
from hubquant.plugin import Projector
from support import mtmd
from support.gguf_judges import first_file, keys_in, run, types_in
from support.judges import load_in_transformers, relative_error
from support.tiny import edit_config, rewrite, write_tiny
from support.tiny_dense import CONFIGS, write_dense
from support.tiny_hybrids import write_hybrid
from support.tiny_idefics import write_idefics

SOURCE = Path("source")
TOLERANCE = 0.002  # llama.cpp looks its activations up in tables of float16.
COLOURS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.4, 0.3]}
DEEP_TOWER = CONFIGS["qwen3_vl"]["vision_config"] | {"depth": 3, "deepstack_visual_indexes": [1, 2]}


def add_break_token(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[IMG_BREAK]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer.token_to_id("[IMG_BREAK]")


def in_llama_cpp(conversion, image):
    np.save("image.npy", image)
    projector = conversion.output / conversion.plan.companions["vision"].file
    run(sys.executable, mtmd.__file__, first_file(conversion), projector, "image.npy", "embeddings.npy")
    return np.load("embeddings.npy")


def in_transformers(model, processor, image):
    inputs = processor(images=[Image.fromarray(image)], return_tensors="pt")
    inputs.pop("num_soft_tokens_per_image", None)
    with torch.no_grad():
        features = model.get_image_features(**inputs)
    parts = [features.pooler_output, *(getattr(features, "deepstack_features", None) or ())]
    joined = (torch.cat(list(part)) if isinstance(part, tuple | list) else part for part in parts)
    return torch.cat([part.flatten(0, -2) for part in joined], dim=1).numpy()


def qwen(patch):
    size = {"shortest_edge": 16, "longest_edge": 1 << 20}
    return transformers.Qwen2VLImageProcessor(patch_size=patch, size=size, **COLOURS)


def idefics(processor):
    edge = {"longest_edge": 16}
    return processor(size=edge, max_image_size=edge, do_image_splitting=False, **COLOURS)


# Each case has the checkpoint, its image processor, and the size of an image that neither side needs to scale.
# Qwen's images have the size of the table of positions, which b9222 interpolates differently than transformers.
CASES = {
    "qwen3_5": (
        lambda: write_tiny(SOURCE, "qwen3_5", dtype="float32", linear_key_head_dim=64),
        lambda: qwen(16),
        (64, 64),
    ),
    "qwen3_vl": (lambda: write_dense(SOURCE, "qwen3_vl", {"vision_config": DEEP_TOWER}), lambda: qwen(4), (16, 16)),
    "gemma3": (
        lambda: write_tiny(SOURCE, "gemma3", dtype="float32"),
        lambda: transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56}, **COLOURS),
        (56, 56),
    ),
    **{
        kind: (
            lambda kind=kind: write_dense(SOURCE, kind),
            lambda: transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70, do_resize=False),
            (24, 36),
        )
        for kind in ("gemma4-small", "gemma4-large")
    },
    "mistral3": (
        lambda: write_dense(SOURCE, "mistral3", {"multimodal_projector_bias": True}),
        lambda: transformers.PixtralImageProcessor(patch_size=8, size={"longest_edge": 32}, **COLOURS),
        (24, 32),
    ),
    "idefics3": (lambda: write_idefics(SOURCE), lambda: idefics(transformers.Idefics3ImageProcessor), (16, 16)),
    "smolvlm": (
        lambda: write_idefics(SOURCE, "smolvlm"),
        lambda: idefics(transformers.SmolVLMImageProcessor),
        (16, 16),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CASES)
def test_llama_cpp_embeds_an_image_as_the_source_does(kind):
    write, make_processor, size = CASES[kind]
    model, processor = load_in_transformers(write()).float(), make_processor()
    processor.save_pretrained(SOURCE)
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    expected = in_transformers(model, processor, image)
    if kind == "mistral3":  # llama.cpp's projector also gives the token that ends each row but the last.
        row_end = model.get_input_embeddings().weight[add_break_token(SOURCE)].detach().numpy()
        expected = np.insert(expected, [4, 8], row_end, axis=0)
    if kind.startswith("gemma4"):  # b9222 normalizes after the last matrix. That only scales each embedding.
        expected /= np.sqrt(np.square(expected).mean(axis=1, keepdims=True))
    conversion = hubquant.convert(SOURCE, format="gguf")
    assert relative_error(in_llama_cpp(conversion, image), expected) < TOLERANCE
    assert hubquant.verify(conversion.output, source=SOURCE).compared == conversion.verification.compared


def test_the_tower_keeps_the_sources_values_whatever_the_preset(tiny):
    source = tiny("gemma3")
    files = [
        hubquant.convert(source, preset=preset, output=preset).output / "mmproj-BF16.gguf" for preset in ("F16", "Q2_K")
    ]
    assert files[0].read_bytes() == files[1].read_bytes()
    types = types_in(files[0])
    assert (types["v.blk.0.attn_q.weight"], types["v.position_embd.weight"]) == ("BF16", "F32")


def test_gemma_4_says_that_it_lacks_its_audio_tower():
    plan = hubquant.plan(write_dense(SOURCE, "gemma4-small"), format="gguf")
    assert any("audio tower is left out" in note for note in plan.notes)
    assert {"audio" in name for name in plan.dropped["no runtime of this format can run it"]} == {True}


def in_tower(**changes):
    return lambda config: config["vision_config"].update(changes)


@pytest.mark.parametrize(
    ("write", "edit", "words"),
    [
        (lambda: write_hybrid(SOURCE, "kimi_k25"), in_tower(), "knows no projector"),
        (lambda: write_dense(SOURCE, "mistral3-ministral"), in_tower(), "rope_theta to 50"),
        (lambda: write_dense(SOURCE, "mistral3"), in_tower(), "[IMG_BREAK]"),
        (lambda: write_tiny(SOURCE, "gemma3"), in_tower(hidden_act="relu"), "relu"),
        (lambda: write_dense(SOURCE, "qwen3_vl"), in_tower(deepstack_visual_indexes=[7]), "deepstack_visual_indexes"),
    ],
)
def test_a_tower_that_llama_cpp_cannot_run_is_left_out_and_the_plan_and_card_say_so(write, edit, words):
    write()
    edit_config(SOURCE, edit)
    result = hubquant.convert(SOURCE, format="gguf")
    (note,) = (note for note in result.plan.notes if "vision tower is left out" in note)
    assert words in note
    assert any("vis" in name for names in result.plan.dropped.values() for name in names)
    assert not list(result.output.glob("mmproj*"))
    assert "The vision tower is left out" in (result.output / "README.md").read_text()


def test_a_broken_tower_is_refused_unless_it_is_dropped(tiny, cli):
    source = tiny("gemma3")
    rewrite(source, lambda tensors: tensors.pop(next(name for name in tensors if "mlp.fc1.weight" in name)))
    cli("convert", source, "--format", "gguf").refused("mlp.fc1.weight")
    assert hubquant.convert(source, format="gguf", drop=["vision"]).plan.companions == {}


def test_the_processor_that_transformers_5_saves_wins(tiny):
    source = tiny("qwen3_5", linear_key_head_dim=64)
    (source / "processor_config.json").write_text(json.dumps({"image_processor": {"image_mean": 0.25}}))
    keys = keys_in(hubquant.convert(source, format="gguf").output / "mmproj-BF16.gguf")
    assert keys["clip.vision.image_mean"] == [0.25] * 3


VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from([*COLOURS, "do_normalize"]), VALUES | st.lists(VALUES, min_size=2, max_size=3)))
def test_any_normalization_is_refused_or_gives_finite_pixels(processor):
    try:
        keys = normalization_keys(processor, Projector("gemma3", {}, {}))
    except InputError:
        return
    mean, std = (np.array(keys[key], np.float32) for key in COLOURS)
    assert ((1 - mean) / std).shape == (3,)
    assert np.isfinite((1 - mean) / std).all()
