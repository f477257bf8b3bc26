"""The runner gives the logits of the whole model in transformers, for every kind of model, or refuses it."""

import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import hubquant
from hubquant import Progress
from hubquant.calibration import sequential
from hubquant.calibration.batching import Batching
from hubquant.calibration.importance_pass import collect_importances
from hubquant.calibration.outlet import NoShards
from hubquant.calibration.resume_state import CalibrationState
from hubquant.calibration.routing import run_layer
from hubquant.calibration.runner import Runner
from hubquant.calibration.weight_reader import WeightReader
from hubquant.calibration.workspace import Workspace
from hubquant.pipeline.preparing import prepare
from support.as_stored import SIZES, record_shapes, write_family
from support.outputs import weight_files
from support.patches import set_calibration_dtype
from support.plugins import install_module
from support.tiny import rewrite
from support.tiny_deepseek import write_deepseek

MOE = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
PLAIN = {key: value for key, value in SIZES.items() if key not in ("head_dim", "num_key_value_heads")}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
PER_LAYER = {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 32}
GEMMA4 = {
    **SIZES,
    **PER_LAYER,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 6,
    "layer_types": WINDOWS["layer_types"] * 2,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
SPARSE = {**PLAIN, **LATENT, "num_key_value_heads": 4, "index_topk": 6, "index_n_heads": 8, "index_head_dim": 16}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
FAMILIES = {
    "gpt2": {**PLAIN, "n_positions": 40},  # Conv1D, learned positions, and names without the body's.
    "phi": SIZES,  # A head with a bias, and one dropout module that is called twice.
    "bloom": PLAIN,  # A norm on the embedding, ALiBi, and layers that return tuples.
    "opt": {**PLAIN, "ffn_dim": 128, "word_embed_proj_dim": 32},  # Projections before and after the layers.
    "gpt_neox": PLAIN,
    "afmoe": {**SIZES, **MOE, "num_experts": 4, "num_dense_layers": 1},  # It takes a view of attention's result.
    "gemma2": {**SIZES, **WINDOWS, "attn_logit_softcapping": 0.5},
    "gemma4_text": GEMMA4,
    "mamba": {**PLAIN, "time_step_rank": 32},  # It multiplies by dt_proj's weight, and never calls the module.
    "mamba2": {**PLAIN, "num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "falcon_h1": {**SIZES, **MAMBA, "mamba_d_ssm": 128, "ssm_multipliers": [0.5, 2.0, 1.0, 0.7, 1.3]},
    "olmo_hybrid": {**PLAIN, "linear_key_head_dim": 8, "linear_value_head_dim": 16},  # It joins three convolutions.
    "lfm2_moe": {**SIZES, **MOE, "num_experts": 4, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "nemotron_h": {
        **SIZES,
        **MOE,
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 64,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "glm_moe_dsa": SPARSE,
    "mistral3": {"text_config": {**SIZES, "model_type": "ministral3"}, "vision_config": TOWER},
    "qwen3_vl": {  # transformers has no class for its text model with a head.
        "text_config": {**SIZES, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
        "vision_config": {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 64,
        },
    },
}
ROOMY = Batching(samples=3, holds_states=True, holds_layers=True)
TIGHT = Batching(samples=2, experts=3)  # Two batches of samples, of two shapes, in files. The experts run apart.
QUICK = {"samples": 4, "seq_len": 32, "group_size": 32, "preset": "3bit"}


@pytest.fixture
def family(tmp_path, monkeypatch):
    """Writes a checkpoint to ./source, and returns its whole model."""
    install_module(tmp_path / "site", monkeypatch, "as_stored", "from support.as_stored import hubquant_architectures")
    # Preparing a bf16 product of a new shape takes longer than all else that these models do.
    set_calibration_dtype(monkeypatch, torch.float32)

    def write(model_type, **settings):
        model = write_family(Path("source"), model_type, **{**FAMILIES.get(model_type, {}), **settings})
        if model_type == "gpt2":
            rewrite("source", lambda t: t.update({name.removeprefix("transformer."): t.pop(name) for name in list(t)}))
            record_shapes("source")
        return model

    return write


def logits_by_layer(source, tokens, dtype=torch.float32, batching=ROOMY):
    planned = prepare(source, None, {"group_size": 32}, Progress())
    runner, reader = Runner(planned.inventory, torch.device("cpu"), dtype), WeightReader(planned.source)
    work = Workspace(tokens, Path(), dtype, runner.device, batching)
    states = runner.inputs(work, reader)
    for index in range(len(runner.layers)):
        with runner.layer(index, reader, work, experts_apart=not batching.holds_layers) as layer:
            run_layer(layer, work, states, states)
    return runner.load_head(reader)(states[range(len(tokens))])


def importances_of(source, tokens, batching):
    planned = prepare(source, None, {"group_size": 32}, Progress())
    runner = Runner(planned.inventory, torch.device("cpu"), torch.float32)
    work = Workspace(tokens, Path(), runner.dtype, runner.device, batching)
    state = CalibrationState(Path(tempfile.mkdtemp(dir=".")), None, NoShards())
    steps = list(collect_importances(runner, work, WeightReader(planned.source), state))
    assert len(steps) == len(runner.layers) + 2
    return {id: importance for step in steps for id, importance in step.items()}


def some_tokens():
    return torch.randint(256, (3, 14), generator=torch.Generator().manual_seed(0))


def kl_of(output):
    return hubquant.evaluate(output, source="source", samples=4, seq_len=32).kl


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
def test_importances_do_not_depend_on_the_batching(family, model_type):
    family(model_type)
    tokens = torch.randint(256, (3, 32), generator=torch.Generator().manual_seed(0))
    at_once, in_batches = (importances_of("source", tokens, batching) for batching in (ROOMY, TIGHT))
    assert at_once.keys() == in_batches.keys()
    for id, importance in at_once.items():
        assert importance.tokens.sum() >= tokens.numel()
        assert importance.tokens.tolist() == in_batches[id].tokens.tolist()
        torch.testing.assert_close(importance.sums, in_batches[id].sums, rtol=1e-3, atol=1e-6 * importance.sums.max())


def test_importances_are_sums_of_squares_weighted_by_the_router_and_for_first_tokens(family):
    model, seen = family("lfm2_moe"), {}
    layer, tokens = model.model.layers[1], torch.randint(256, (3, 64), generator=torch.Generator().manual_seed(0))
    for module in (layer.self_attn.out_proj, layer.feed_forward.experts, model.lm_head):
        module.register_forward_pre_hook(seen.__setitem__)
    with torch.no_grad():
        model(input_ids=tokens, use_cache=False)
    found, counts = importances_of("source", tokens, ROOMY), torch.tensor([4.0, *[1.0] * 63]).repeat(3)

    def assert_sums(ending, token_weights, module):
        (importance,) = (importance for id, importance in found.items() if id.endswith(ending))
        expected = token_weights @ seen[module][0].flatten(0, -2).square()
        torch.testing.assert_close(torch.from_numpy(importance.sums), expected, rtol=1e-3, atol=0)

    _, chosen, router_weights = seen[layer.feed_forward.experts]
    by_expert = torch.zeros(len(counts), 4).scatter_(1, chosen, router_weights.square()).T
    assert_sums("1.self_attn.out_proj", counts[None], layer.self_attn.out_proj)
    assert_sums(("switch_mlp.up_proj", "experts.up_proj", "experts.w3"), by_expert * counts, layer.feed_forward.experts)
    assert_sums("lm_head" if any("lm_head" in id for id in found) else "embed_tokens", counts[None], model.lm_head)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
def test_layer_by_layer_gives_the_logits_of_the_whole_model(family, model_type):
    with torch.no_grad():
        whole = family(model_type)(input_ids=some_tokens(), use_cache=False).logits
    for batching in (ROOMY, TIGHT):
        torch.testing.assert_close(
            logits_by_layer("source", some_tokens(), batching=batching), whole, atol=2e-4, rtol=0
        )


def test_deepseek_v4_with_its_streams_and_hashed_routing_gives_the_logits_of_the_whole_model():
    source = write_deepseek("source", "V4-Flash", decoded=torch.float32)
    with torch.no_grad():
        whole = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(some_tokens()).logits
    torch.testing.assert_close(logits_by_layer(source, some_tokens(), batching=TIGHT), whole, atol=2e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["gpt2", "mamba2"])
def test_bf16_comes_close(family, model_type):
    with torch.no_grad():
        whole = family(model_type)(input_ids=some_tokens(), use_cache=False).logits
    assert (logits_by_layer("source", some_tokens(), torch.bfloat16) - whole).norm() < 0.05 * whole.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", {"method": "gptq"}),
        ("mamba2", {"method": "imatrix"}),
        ("nemotron_h", {"method": "gptq"}),
        ("lfm2_moe", {"method": "autoround", "iters": 8}),
        ("gemma4_text", {"method": "autoround", "iters": 8}),
        ("gemma4_text", {"measure": True, "preset": "3bpw"}),
        ("opt", {"measure": True, "preset": "3bpw"}),
    ],
)
def test_calibration_reaches_every_module_and_beats_plain_rounding(family, model_type, options):
    family(model_type)
    calibrated = hubquant.convert("source", output="calibrated", **{**QUICK, **options})
    plain = hubquant.convert("source", output="plain", group_size=32, preset=options.get("preset", "3bit"))
    assert kl_of(calibrated.output) < 0.9 * kl_of(plain.output)
    assert [note for note in calibrated.plan.notes if "as modules" in note] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"), [*((name, {}) for name in FAMILIES), ("nemotron_h", {"moe_latent_size": 32})]
)
def test_best_takes_every_kind_of_layer(family, model_type, settings):
    family(model_type, **settings)
    best = hubquant.convert("source", output="best", method="best", **QUICK)
    plain = hubquant.convert("source", output="plain", group_size=32, preset="3bit")
    assert kl_of(best.output) < kl_of(plain.output)


def test_a_module_that_is_never_called_is_rounded_plainly(family):
    family("mamba")
    notes = hubquant.convert("source", method="imatrix", **QUICK).plan.notes
    (note,) = [note for note in notes if "does not have them as modules" in note]
    assert "dt_proj" in note


def test_samples_are_no_longer_than_the_table_of_positions(family):
    family("gpt2")
    notes = hubquant.convert("source", method="imatrix", samples=2, seq_len=64).plan.notes
    assert "Samples have 40 tokens, which is the model's limit." in notes


def test_an_indexer_is_not_taken_to_be_free_for_having_no_gradient(family):
    family("glm_moe_dsa")
    modules = hubquant.plan("source", measure=True, **{**QUICK, "preset": "4bit"}).modules
    assert {module["bits"] for name, module in modules.items() if ".indexer." in name} == {4}


@pytest.mark.parametrize("model_type", ["phi", "gemma4_text"])
def test_gptq_gives_the_same_without_its_shortcuts(family, monkeypatch, model_type):
    family(model_type)
    short = hubquant.convert("source", output="short", method="gptq", **QUICK).output
    monkeypatch.setattr(sequential, "find_sublayers", lambda *_: {})
    assert weight_files(hubquant.convert("source", output="long", method="gptq", **QUICK).output) == weight_files(short)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("glm_moe_dsa", {"indexer_types": ["full", "shared"]}, "depend on more than each other's outputs"),
        ("gemma3n_text", {**SIZES, **PER_LAYER, "num_kv_shared_layers": 0}, "one hidden state for each token"),
    ],
)
def test_what_cannot_be_run_by_layer_is_refused_at_once(family, cli, model_type, settings, reason):
    family(model_type, **settings)
    cli("convert", "source", "-o", "out", "--eval").refused(f"cannot run {model_type}", reason, "--method rtn")
    assert not Path("out").exists()


def test_layers_that_share_state_behind_the_models_back_are_refused(tiny, cli, monkeypatch):
    forward, left = LlamaDecoderLayer.forward, {}

    def sharing(layer, hidden_states, **arguments):
        if layer.self_attn.layer_idx == 0:
            left["first"] = hidden_states
        return forward(layer, hidden_states, **arguments) + left["first"]

    source = tiny()
    monkeypatch.setattr(LlamaDecoderLayer, "forward", sharing)
    cli("convert", source, "--eval").refused("depend on more than each other's outputs")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda tensors: tensors.pop("lm_head.bias"), "do not fill its lm_head.bias"),
        (
            lambda tensors: tensors.update({"model.layers.1.scale": torch.ones(3)}),
            "no tensor like model.layers.1.scale",
        ),
    ],
)
def test_a_source_with_other_tensors_than_transformers_model_is_refused(family, cli, edit, reason):
    family("phi")
    rewrite("source", edit)
    record_shapes("source")
    cli("convert", "source", "--eval").refused(reason)


def test_an_mlx_folder_with_shifted_norms_is_refused(tiny, cli):
    hubquant.convert(tiny("qwen3_5"), output="floats", set=["*=float"])
    cli("convert", "floats", "--eval").refused("is an MLX folder", "release")


def test_an_mlx_folder_that_only_renames_runs_as_its_release(tiny):
    source = tiny("mixtral")
    hubquant.convert(source, output="floats", set=["*=float"])
    assert torch.equal(logits_by_layer("floats", some_tokens()), logits_by_layer(source, some_tokens()))
