"""Each family's GGUF file in llama.cpp, held against its source in transformers."""

from pathlib import Path

import pytest

import hubquant
from support import tiny_dense, tiny_hybrids
from support.gguf_judges import distance_from, first_file
from support.judges import load_in_transformers
from support.tiny import KINDS, OTHER_KINDS, write_tiny

SOURCE = Path("source")
TOLERANCE = 0.005
FLOATS = {"format": "gguf", "set": ["*=float"]}


def write(kind, **settings):
    """Writes a float32 checkpoint, and returns it as a model in transformers."""
    if kind in tiny_hybrids.CONFIGS:
        return tiny_hybrids.write_hybrid(SOURCE, kind, **settings)
    if kind in tiny_dense.CONFIGS:
        return load_in_transformers(tiny_dense.write_dense(SOURCE, kind, **settings))
    return load_in_transformers(write_tiny(SOURCE, kind, dtype="float32", **settings)).float()


SETTINGS = {
    **{kind: {} for kind in (*KINDS, *OTHER_KINDS, *tiny_dense.CONFIGS, *tiny_hybrids.CONFIGS)},
    **{kind: {"linear_key_head_dim": 64} for kind in KINDS if kind.startswith(("qwen3_next", "qwen3_5"))},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "layer_types": ["full_attention"] * 4},
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_llama_cpp_computes_what_the_source_does(kind):
    model = write(kind, **SETTINGS[kind])
    assert distance_from(model, SOURCE, first_file(hubquant.convert(SOURCE, **FLOATS))) < TOLERANCE
