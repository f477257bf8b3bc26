"""Idefics3 and SmolVLM2 in mlx-vlm and in llama.cpp, held against their source in transformers."""

import mlx.core as mx
import numpy as np
import pytest
import torch

import hubquant
from hubquant.plugin_tools import loading
from support.gguf_judges import distance_from, first_file
from support.judges import load_in_transformers, relative_error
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
