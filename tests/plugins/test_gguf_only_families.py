"""The plain decoders that are described for GGUF only, compared with transformers."""

from pathlib import Path

import pytest
import torch
import transformers

import hubquant
from hubquant.plugin import Architecture, Checkpoint
from hubquant.registry import load_plugins
from hubquant_llama.gguf_only import GGUF_BINDINGS
from support.any_family import write_family
from support.differences import refused_then_accepted
from support.gguf_judges import distance_from, first_file
from support.judges import load_in_transformers
from support.tiny import _write_tokenizer, rewrite

SOURCE = Path("source")
TOLERANCE = 0.005
FAMILIES = {family.model_types[0]: family for family in GGUF_BINDINGS}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
NARROW = {**GROUPED, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 64, "head_dim": 8}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
ALPHA = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 1.0, "alpha": 1000.0}
SLIDING, FULL = "sliding_attention", "full_attention"
# The settings of the releases. A window of 6 is shorter than the prompt.
SETTINGS = {
    **{name: {} for name in FAMILIES},
    "gemma": {"hidden_act": "gelu"},
    "hunyuan_v1_dense": {"rope_parameters": ALPHA},
    "cohere2": {"sliding_window": 6},
    "cohere2-alternating": {"sliding_window": 6, "layer_types": [SLIDING, FULL] * 2},
    "cohere-large": {**NARROW, "use_qk_norm": True},
    "exaone4": {"sliding_window": None, "layer_types": [FULL] * 4, "rope_parameters": LLAMA3},
    "exaone4-large": {
        **NARROW,
        **{"sliding_window": 6, "layer_types": [SLIDING, SLIDING, SLIDING, FULL] * 16, "rope_parameters": LLAMA3},
    },
    "glm4-unbiased": {"attention_bias": False},
}


def write(name, **settings):
    _write_tokenizer(write_family(SOURCE, name, vocab_size=320, **settings), name)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SETTINGS)
def test_llama_cpp_computes_what_the_source_does(kind):
    write(kind.partition("-")[0], **GROUPED | SETTINGS[kind])
    file = first_file(hubquant.convert(SOURCE, format="gguf", set=["*=float"]))
    assert distance_from(load_in_transformers(SOURCE), SOURCE, file) < TOLERANCE


@pytest.mark.parametrize("name", FAMILIES)
def test_the_defaults_are_those_of_transformers(name):
    expected = transformers.CONFIG_MAPPING[name]().to_dict()
    expected |= expected.pop("rope_parameters")
    sizes = {key: expected[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads")}
    family = FAMILIES[name]()
    found = GGUF_BINDINGS[type(family)](family).settings(
        Checkpoint({"model_type": name, **sizes}, {"lm_head.weight"}, set())
    )
    found.setdefault("max_position_embeddings", 2048)
    shared = {key for key in found.keys() & expected.keys() if expected[key] is not None}
    assert {key: found[key] for key in shared} == {key: expected[key] for key in shared}


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("cohere", {"use_qk_norm": True}, "use_qk_norm to True in a model of 4 layers"),
        ("exaone4", {}, "sliding_window to 4096 in a model of 4 layers"),
        ("nemotron", {"head_dim": 16}, "head_dim to 16"),
        ("olmo2", {"hidden_act": "gelu"}, "hidden_act to gelu"),
        ("ernie4_5", {"use_bias": True}, "use_bias to True"),
        ("starcoder2", {"use_bias": False}, "use_bias to False"),
    ],
)
def test_what_llama_cpp_would_compute_wrongly_is_refused(cli, name, settings, words):
    cli("plan", write_family(SOURCE, name, **settings), "--format", "gguf").refused(words)


def test_starcoder2s_window_is_a_difference_because_llama_cpp_ignores_it():
    write("starcoder2", **GROUPED, sliding_window=6)
    result = refused_then_accepted(SOURCE, "llama.cpp ignores sliding_window", format="gguf", set=["*=float"])
    assert distance_from(load_in_transformers(SOURCE), SOURCE, first_file(result)) > 10 * TOLERANCE


def test_other_formats_are_still_derived():
    registry, config = load_plugins(), {"model_type": "olmo2"}
    assert isinstance(registry.provider(config, "gguf")[1], Architecture)
    assert registry.provider(config, "mlx")[0].name == "deriving"


@pytest.mark.slow
def test_such_a_family_is_calibrated_and_evaluated():
    write("glm4")
    # The family's matrices lie exactly on the grid, so they would lose nothing.
    rng = torch.Generator().manual_seed(0)
    rewrite(SOURCE, lambda tensors: [t.add_(0.02 * torch.randn(t.shape, generator=rng)) for t in tensors.values()])
    result = hubquant.convert(SOURCE, format="gguf", method="imatrix", samples=2, seq_len=32, eval=True)
    assert (result.output / "imatrix.gguf").exists()
    assert 1e-5 < result.evaluation.kl < 0.1
