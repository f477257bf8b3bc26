"""LFM3, GLM-5.3-Flash and Mistral Large 4, in the loaders that their cards name."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten
from safetensors.torch import load_file

import hubquant
from hubquant.plugin_tools import loading
from support import calibrating
from support.compressed_judges import loaded_logits
from support.judges import mlx_logits, relative_error
from support.tiny_configs import IMAGE
from support.tiny_hybrids import add_noise, logits_of
from support.tiny_recent import CONFIGS, write_recent
from support.torch_judges import TOKENS, distance

pytestmark = pytest.mark.slow

SOURCE = Path("source")
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 300.0}
THREE_LAYERS = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "mlp_layer_types": ["sparse", "dense", "sparse"],
    "index_topk_pattern": "FFS",
}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in CONFIGS),
        ("lfm3", {"use_sandwich_norm": False, "conv_bias": True, "tie_word_embeddings": False}),
        ("glm5_next", THREE_LAYERS),
        ("mistral_large4", {"rope_parameters": PLAIN_ROPE, "n_shared_experts": 2, "first_k_dense_replace": 2}),
    ],
)
def test_mlx_vlm_computes_what_transformers_does(kind, settings):
    model = write_recent(SOURCE, kind, **settings)
    result = hubquant.convert(SOURCE, preset="6bpw", set=["*=8", "*.layers.0.*=4"], drop=["mtp"])
    assert result.plan.artifacts[0].runtimes == ["mlx-vlm"]
    assert relative_error(mlx_logits(result.output, TOKENS[0], "mlx-vlm"), logits_of(model)) < 1e-3


@pytest.mark.parametrize(
    ("kind", "pixels", "inputs"),
    [
        ("glm5_next", (16, 3 * 2 * 4 * 4), {"image_grid_thw": [[1, 4, 4]]}),
        ("mistral_large4", (1, 3, 16, 16), {"image_sizes": [[16, 16]]}),
    ],
)
def test_an_image_gives_the_same_logits_in_mlx_vlm_and_transformers(kind, pixels, inputs):
    model, tokens = write_recent(SOURCE, kind), [[7, *[IMAGE] * 4, 8, 9]]
    output = hubquant.convert(SOURCE).output
    inputs = inputs | {"pixel_values": np.random.default_rng(0).normal(size=pixels).astype(np.float32)}
    ours = loading.load_in_mlx(output, "mlx-vlm")(mx.array(tokens), **{k: mx.array(v) for k, v in inputs.items()})
    with torch.no_grad():
        theirs = model(input_ids=torch.tensor(tokens), **{key: torch.tensor(value) for key, value in inputs.items()})
    assert relative_error(np.array(ours.logits), theirs.logits.numpy()) < 1e-3
    assert hubquant.verify(output, source=SOURCE).compared


def test_glms_drafter_is_what_mlx_vlm_would_split_off_and_decodes_the_plain_text():
    from mlx_vlm.generate import generate_step
    from mlx_vlm.speculative.drafters import load_drafter

    write_recent(SOURCE, "glm5_next")
    in_float = hubquant.convert(SOURCE, output="float", set=["mtp.*=float"]).output
    found, expected = (dict(tree_flatten(load_drafter(str(at))[0].parameters())) for at in (in_float / "mtp", SOURCE))
    assert found.keys() == expected.keys()
    assert all(mx.array_equal(found[name], expected[name]) for name in found)

    output = hubquant.convert(SOURCE, preset="3.5bpw").output
    model, (drafter, kind) = loading.load_in_mlx(output, "mlx-vlm"), load_drafter(str(output / "mtp"))

    def generate(**more):
        steps = generate_step(mx.array([[5, 6, 7, 8]]), model, None, None, max_tokens=6, temperature=0.0, **more)
        return [int(token) for token, _ in steps]

    assert generate(draft_model=drafter, draft_kind=kind) == generate()


def test_matrices_that_mlx_joins_share_a_scheme_or_the_plan_says_that_nothing_loads_them():
    write_recent(SOURCE, "glm5_next")
    for bpw in (2.2, 2.4, 2.6, 2.8, 3.1):
        assert hubquant.plan(SOURCE, preset=f"{bpw}bpw").artifacts[0].runtimes == ["mlx-vlm"]
    assert "qkv_proj" in hubquant.plan(SOURCE, set=["*.k_proj=8"]).artifacts[0].unfit_runtimes["mlx-vlm"]


@pytest.mark.parametrize("kind", CONFIGS)
def test_transformers_computes_from_auto_round_what_the_source_does(loaders, kind):
    model = write_recent(SOURCE, kind)
    answer = loaders["auto-round"].run("transformers", hubquant.convert(SOURCE, format="auto-round").output)
    # transformers knows the drafter only by the number that it has in the release.
    assert (answer["missing"], [name for name in answer["unexpected"] if ".layers.2." not in name]) == ([], [])
    assert distance(answer["logits"], torch.tensor(logits_of(model))) < 0.02


def test_auto_round_has_the_tower_that_transformers_loads_from_mistral_large_4():
    model = write_recent(SOURCE, "mistral_large4")
    output = hubquant.convert(SOURCE, format="auto-round").output
    written = load_file(output / "model.safetensors")
    for name, loaded in model.model.vision_tower.named_parameters("model.vision_tower"):
        assert torch.allclose(written[name].float(), loaded.float(), atol=1e-3), name
    assert hubquant.verify(output, source=SOURCE).compared


def test_compressed_tensors_computes_what_lfm3_does():
    model = write_recent(SOURCE, "lfm3")
    output = hubquant.convert(SOURCE, format="compressed-tensors", preset="4bit").output
    assert relative_error(loaded_logits(output), logits_of(model)) < 1e-4


@pytest.mark.parametrize("kind", ["lfm3", "glm5_next"])
def test_a_calibrated_copy_is_measured_as_it_runs_in_mlx_vlm(kind):
    write_recent(SOURCE, kind)
    add_noise(SOURCE, "_proj")
    calibrating.write_texts()
    result = calibrating.convert(SOURCE, "auto", preset="4bit")
    assert result.plan.method != "rtn"
    assert calibrating.evaluate(result, SOURCE).kl == pytest.approx(calibrating.kl_in_mlx_vlm(result, SOURCE), rel=0.02)


@pytest.mark.defaults
@pytest.mark.parametrize("settings", [{}, {"kv_source_layers": None, "index_topk_pattern": None}])
def test_mistral_large_4_is_rounded_plainly_and_says_why(cli, settings):
    write_recent(SOURCE, "mistral_large4", **settings)
    outcome = cli("convert", SOURCE)
    assert outcome.status == 0
    assert "its layers depend on more than each other's outputs" in outcome.err


@pytest.mark.parametrize(
    ("full_attention", "words"),
    [({"partial_rotary_factor": 0.5}, "proportional"), ({"rope_type": "linear", "factor": 2.0}, "scales RoPE")],
)
def test_rope_that_runtimes_read_differently_is_refused_for_lfm3(cli, full_attention, words):
    ropes = {"sliding_attention": PLAIN_ROPE, "full_attention": PLAIN_ROPE | full_attention}
    write_recent(SOURCE, "lfm3", rope_parameters=ropes)
    for format in ("mlx", "gguf"):
        cli("plan", SOURCE, "--format", format).refused(words)
