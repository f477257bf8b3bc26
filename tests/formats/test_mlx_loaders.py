"""The output is judged by other people's code: mlx-lm and mlx-vlm load it, and transformers says what is right."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten

import hubquant
from hubquant_llama.gguf_only import GGUF_BINDINGS
from support import tiny_dense
from support.judges import dequantized_model, mlx_logits, relative_error, transformers_logits
from support.outputs import read_json, weight_files
from support.tiny import KINDS, edit_config, read_tensors, rewrite

TOKENS = np.random.default_rng(0).integers(0, 250, 24)
TOLERANCE = 1e-4  # A lost rope_theta, the mildest mistake tried, gives 3e-3.


def assert_loads_and_matches(source, result):
    expected = transformers_logits(source, result.output, TOKENS)
    for runtime in result.plan.artifacts[0].runtimes:
        assert relative_error(mlx_logits(result.output, TOKENS, runtime), expected) < TOLERANCE, runtime


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_family_loads_strictly_and_matches_transformers(tiny, kind):
    source = tiny(kind, shards=3)
    result = hubquant.convert(source, preset="2.5bpw", shard_size="100kB")
    assert_loads_and_matches(source, result)
    assert sum(map(len, weight_files(result.output).values())) == result.plan.weight_bytes


def test_every_claimed_model_type_has_a_tiny_checkpoint(cli):
    plugins = {plugin["name"]: plugin["model_types"] for plugin in cli("plugins", "list", "--json").json["plugins"]}
    # test_gguf_only_families.py runs each family of `GGUF_BINDINGS`, and test_qwen4.py each of these types.
    relatives = {family.model_types[0] for family in GGUF_BINDINGS}
    qwen4 = {f"{kind}{part}" for kind in ("qwen4", "qwen4_moe", "qwen4_exp") for part in ("", "_text")}
    assert {*plugins["llama"], *plugins["qwen"]} <= {*KINDS, *tiny_dense.CONFIGS, *relatives, *qwen4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {"dtype": "float16"}, {"preset": "5bit", "group_size": 32}),
        ("llama", {"dtype": "float32", "tied": False}, {"preset": "6bit", "group_size": 128}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"preset": "3bit", "set": ["*.o_proj=float"]}),
        ("llama", {"intermediate_size": 80}, {}),
        ("qwen3_moe", {"mlp_only_layers": [0]}, {"preset": "8bit", "set": {"*switch_mlp.up_proj": 16}}),
        ("qwen3_5", {"tied": False}, {"drop": ["vision"]}),
        ("qwen3_5_moe", {"tied": True}, {"preset": "3.5bpw"}),
    ],
)
def test_other_shapes_and_choices_load_too(tiny, kind, settings, options):
    source = tiny(kind, **settings)
    assert_loads_and_matches(source, hubquant.convert(source, **options))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen2", "granitemoe", "mixtral", "qwen3_moe", "qwen3_next"])
def test_a_checkpoint_saved_again_by_transformers_loads(tiny, tmp_path, kind):
    """transformers 5 moves rope_theta, and can keep experts fused."""
    import transformers

    source, again = tiny(kind), tmp_path / "again"
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(again)
    assert "rope_theta" not in read_json(again / "config.json")
    assert_loads_and_matches(again, hubquant.convert(again))


def test_rope_scaling_inside_rope_parameters_reaches_mlx(tiny):
    source = tiny()
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
    edit_config(source, lambda config: [config.pop("rope_theta"), config.update(rope_parameters=rope)])
    assert_loads_and_matches(source, hubquant.convert(source))


def test_an_untied_head_survives_a_config_that_does_not_say(tiny):
    source = tiny(tied=False)
    edit_config(source, lambda config: config.pop("tie_word_embeddings"))
    assert_loads_and_matches(source, hubquant.convert(source))


def test_a_wider_norm_is_cast_so_that_activations_stay_narrow(tiny):
    source = tiny()
    rewrite(source, lambda tensors: tensors.update({"model.norm.weight": tensors["model.norm.weight"].float()}))
    assert read_tensors(hubquant.convert(source).output)["model.norm.weight"].dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "qwen3_next", "granitemoe", "mixtral"])
def test_an_mlx_folder_gives_the_same_weights_as_the_release(tiny, tmp_path, kind):
    """So its norms are not shifted twice."""
    from mlx_lm import convert

    source = tiny(kind)
    convert(str(source), str(tmp_path / "float"))
    ours = read_tensors(hubquant.convert(tmp_path / "float").output)
    direct = read_tensors(hubquant.convert(source, drop=["vision", "mtp"]).output)
    assert ours.keys() == direct.keys()
    assert all(torch.equal(ours[name].float(), direct[name].float()) for name in ours)


def test_an_mlx_folder_keeps_its_vision_tower(tiny):
    source = tiny("qwen3_5_moe")
    in_float = hubquant.convert(source, output="float", set=["*=float"], drop=["mtp"]).output
    direct = hubquant.convert(source, output="direct", drop=["mtp"]).output
    assert weight_files(hubquant.convert(in_float).output) == weight_files(direct)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_an_image_gives_the_same_logits_in_mlx_vlm_and_transformers(tiny, kind):
    from mlx_vlm.utils import load_model

    source = tiny(kind)
    output = hubquant.convert(source).output
    config = read_json(source / "config.json")
    vision = config["vision_config"]
    width = vision["in_channels"] * vision["temporal_patch_size"] * vision["patch_size"] ** 2
    pixels, grid = np.random.default_rng(0).normal(size=(16, width)).astype(np.float32), [[1, 4, 4]]
    image = [config["vision_start_token_id"], *[config["image_token_id"]] * 4, config["vision_end_token_id"]]
    tokens = [[7, *image, 8, 9]]

    model = load_model(output, strict=True)
    model.set_dtype(mx.float32)
    ours = model(mx.array(tokens), pixel_values=mx.array(pixels), image_grid_thw=mx.array(grid)).logits
    ids = torch.tensor(tokens)
    with torch.no_grad():
        theirs = dequantized_model(source, output)(
            input_ids=ids,
            pixel_values=torch.from_numpy(pixels),
            image_grid_thw=torch.tensor(grid),
            mm_token_type_ids=(ids == config["image_token_id"]).int(),
        ).logits
    assert relative_error(np.array(ours), theirs.numpy()) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_the_drafter_is_what_mlx_vlm_would_split_from_the_source(tiny, kind):
    from mlx_vlm.speculative.drafters import load_drafter

    source = tiny(kind)
    in_float = hubquant.convert(source, output="float", set=["mtp.*=float"]).output
    (ours, drafter_kind), (theirs, _) = load_drafter(str(in_float / "mtp")), load_drafter(str(source))
    expected = dict(tree_flatten(theirs.parameters()))
    assert drafter_kind == "mtp"
    assert dict(tree_flatten(ours.parameters())).keys() == expected.keys()
    assert all(mx.array_equal(array, expected[name]) for name, array in tree_flatten(ours.parameters()))

    quantized, _ = load_drafter(str(hubquant.convert(source, preset="8bit").output / "mtp"))
    hidden = mx.random.normal((2, 1, 6, 128), key=mx.random.key(0))
    states = []
    for model in (quantized, theirs):
        model.set_dtype(mx.float32)
        states.append(np.array(model._forward_hidden(hidden[0], hidden[1], None, mx.arange(6)[None])))
    assert relative_error(*states) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_speculative_decoding_runs_and_gives_the_plain_text(tiny, kind):
    from mlx_vlm.generate import generate_step
    from mlx_vlm.speculative.drafters import load_drafter
    from mlx_vlm.utils import load_model

    output = hubquant.convert(tiny(kind, dtype="float32")).output
    model, (drafter, _) = load_model(output), load_drafter(str(output / "mtp"))

    def generate(**more):
        steps = generate_step(mx.array([[5, 6, 7, 8]]), model, None, None, max_tokens=6, temperature=0.0, **more)
        return [int(token) for token, _ in steps]

    assert generate(draft_model=drafter, draft_kind="mtp") == generate()


@pytest.mark.slow
def test_the_real_smollm2_speaks_in_mlx_lm(real_model):
    from mlx_lm import generate, load

    result = hubquant.convert(real_model("HuggingFaceTB/SmolLM2-135M-Instruct"), preset="6bit")
    model, tokenizer = load(str(result.output))
    assert "Paris" in generate(model, tokenizer, "The capital of France is", max_tokens=3)
    assert result.plan.source.repo == "HuggingFaceTB/SmolLM2-135M-Instruct"
