"""Idefics3 and SmolVLM2 in mlx-vlm and in llama.cpp, held against their source in transformers."""

import os
import shutil

import mlx.core as mx
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import hubquant
from hubquant.plugin_tools import loading
from support.gguf_judges import distance_from, first_file, run
from support.judges import load_in_transformers, relative_error
from support.outputs import edit_json
from support.tiny_dense import IMAGE
from support.tiny_idefics import write_idefics

TOKENS = np.array([[5, 9, *[IMAGE] * 4, 17, 80, 3]])
PIXELS = np.random.default_rng(0).normal(size=(1, 1, 3, 16, 16)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "outer"), [("idefics3", {}), ("smolvlm", {"scale_factor": 2, "tie_word_embeddings": False})]
)
def test_mlx_vlm_and_llama_cpp_compute_what_the_source_does(kind, outer):
    source = write_idefics("source", kind, outer)
    model, result = load_in_transformers(source), hubquant.convert(source)
    with torch.no_grad():
        expected = model(torch.tensor(TOKENS), pixel_values=torch.tensor(PIXELS)).logits[0].numpy()
    logits = loading.load_in_mlx(result.output, "mlx-vlm")(mx.array(TOKENS), mx.array(PIXELS)).logits[0]
    assert result.plan.artifacts[0].runtimes == ["mlx-vlm"]
    assert relative_error(logits, expected) < 1e-3
    assert distance_from(model, source, first_file(hubquant.convert(source, format="gguf", set=["*=float"]))) < 0.005


def test_what_mlx_vlm_cannot_load_is_refused(cli):
    cli("convert", write_idefics("source"), "--drop", "vision").refused("only with its vision tower", "--format")
    cli("convert", write_idefics("tied", outer={"tie_word_embeddings": True})).refused("cannot tie", "--format")


@pytest.mark.slow
@pytest.mark.defaults
@pytest.mark.parametrize("format", ["mlx", "gguf"])
def test_the_default_method_calibrates_it(format):
    result = hubquant.convert(write_idefics("source"), format=format, samples=2, seq_len=32, eval=True)
    assert result.plan.method != "rtn"
    assert result.plan.artifacts[0].vision
    assert result.evaluation.kl < 0.05


@pytest.mark.skipif(not os.environ.get("HUBQUANT_TEST_IMAGES"), reason="It takes minutes. Set HUBQUANT_TEST_IMAGES=1.")
@pytest.mark.defaults
@pytest.mark.parametrize(("format", "colour"), [("gguf", "green"), ("mlx", "blue")])
def test_real_smolvlm_names_the_colour_of_a_circle(real_model, tmp_path, format, colour):
    source = shutil.copytree(real_model("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path / "SmolVLM")
    # Otherwise the image would be encoded as 17 tiles.
    edit_json(source / "preprocessor_config.json", lambda config: config.update(do_image_splitting=False))
    image, question = Image.new("RGB", (512, 512), "white"), "What colour is the circle?"
    ImageDraw.Draw(image).ellipse((106, 106, 406, 406), fill=colour)
    image.save("circle.png")
    result = hubquant.convert(source, format=format)
    if format == "gguf":
        files = ("-m", first_file(result), "--mmproj", result.output / "mmproj-BF16.gguf", "--image", "circle.png")
        answer = run("llama-mtmd-cli", *files, "-p", question, "-n", 6, "-t", 1, "-c", 512, "--temp", 0, "--no-warmup")
    else:
        flags = ("--image", "circle.png", "--prompt", question, "--max-tokens", 4, "--temperature", 0)
        answer = run("mlx_vlm.generate", "--model", result.output, *flags)
    assert colour in answer.lower()
