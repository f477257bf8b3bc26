"""GPTQModel and transformers load what the plan says that they load, and compute what its codes stand for."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import hubquant
from support.judges import mlx_logits, relative_error, transformers_logits
from support.outputs import read_json
from support.published_recipes import auto_round_moe, gptq_dense, optiq_122b, recipe_file
from support.tiny import KINDS, edit_config, read_tensors, rewrite
from support.tiny_deepseek import write_deepseek
from support.torch_judges import TOKENS, distance, reference_logits

pytestmark = pytest.mark.slow

FORMATS = ("gptq", "auto-round")
BOTH = ["GPTQModel", "transformers"]
DENSE = ("llama", "mistral", "qwen2", "qwen3", "granite", "qwen3_5", "qwen3_5_text")


@pytest.fixture
def judge(loaders):
    """Converts, and tries each runtime of the result that can run here. Returns their names and the output."""

    def run(source, format, **choices):
        artifact = hubquant.plan(source, format=format, **choices).artifacts[0]
        output = hubquant.convert(source, format=format, **choices).output
        reference = reference_logits(source, output)
        runtimes = [name for name in artifact.runtimes if name != "vLLM"]
        assert runtimes
        for runtime in runtimes:
            loaded = loaders[format].run(runtime, output)
            assert (loaded["missing"], loaded["unexpected"]) == ([], []), runtime
            # Rounding to 4 bits moves these logits by 0.15 or more.
            assert distance(loaded["logits"], reference) < 0.05, runtime
        return runtimes, output

    return run


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_family_loads_with_mixed_widths_and_groups(tiny, judge, kind, format):
    widths = ["*.0.*=3", "*.1.*=4", "*.q_proj=8", "*.k_proj=2", "*.0.*.o_proj=float"]
    if kind.startswith(("qwen3_5", "qwen3_next")):
        widths[-1] = "*.0.*.out_proj=float"
    if (kind, format) != ("granitemoe", "gptq"):
        widths += ["*.0.*.up_proj=8", "*.1.*.gate_proj=float"]
    # Groups of 128 do not divide a down projection's inputs, so those get 64.
    _, output = judge(tiny(kind), format, preset="3.5bpw", group_size=128, set=widths)
    schemes = read_json(output / "hubquant.json")["plan"]["modules"].values()
    assert {scheme["bits"] for scheme in schemes} == {2, 3, 4, 8}
    assert len({scheme["group_size"] for scheme in schemes}) == 2 or (kind, format) == ("granitemoe", "gptq")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("qwen3_5_moe-per-expert", "qwen3_5_moe_text")])
def test_transformers_loads_uniform_gptq_of_dense_families(tiny, judge, kind):
    assert judge(tiny(kind), "gptq")[0] == (BOTH if kind in DENSE else ["GPTQModel"])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("bits", "group_size"), [(2, 32), (3, 64), (8, 32)])
def test_each_width_loads_alone(tiny, judge, format, bits, group_size):
    assert "transformers" in judge(tiny(), format, preset=f"{bits}bit", group_size=group_size)[0]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("settings", "choices"),
    [({}, {"set": ["*.o_proj=float"]}), ({"intermediate_size": 80}, {})],
    ids=["chosen", "awkward shape"],
)
def test_a_module_that_is_float_in_every_layer_loads_in_transformers(tiny, judge, format, settings, choices):
    assert "transformers" in judge(tiny(**settings), format, **choices)[0]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bits", [4, 8])
def test_a_packed_head_loads(tiny, judge, format, bits):
    _, output = judge(tiny(), format, set=[f"lm_head={bits}"])
    assert "lm_head.qweight" in read_tensors(output)


def test_a_packed_head_loads_beside_float_modules(tiny, judge):
    assert judge(tiny(), "gptq", set=["lm_head=8", "*.o_proj=float"])[0] == ["GPTQModel"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_pruned_model_without_its_drafter_loads(tiny, loaders, format):
    source = tiny("qwen3_5")
    right = hubquant.convert(source, format=format, output="right", drop=["vision"]).output
    expected = reference_logits(source, right)
    edit_config(source, lambda config: config["text_config"]["layer_types"].extend(["linear_attention"] * 2))
    output = hubquant.convert(source, format=format, drop=["vision", "mtp"]).output
    loaded = loaders[format].run("transformers", output)
    assert distance(loaded["logits"], expected) < 0.05


@pytest.mark.parametrize("format", FORMATS)
def test_dense_layers_among_experts_load(tiny, judge, format):
    judge(tiny("qwen3_moe", mlp_only_layers=[0]), format)


def test_delta_net_gates_of_real_width_load_packed_in_transformers(tiny, judge):
    source = tiny("qwen3_5_text", linear_num_value_heads=32, linear_value_head_dim=8)
    assert "model.layers.0.linear_attn.in_proj_a.qweight" in read_tensors(judge(source, "auto-round")[1])
    assert not any("in_proj_a" in name for name in hubquant.plan(source, format="gptq").modules)


def test_full_attention_may_come_at_any_layer(tiny, judge):
    layers = ["full_attention", "linear_attention", "linear_attention", "full_attention"]
    judge(tiny("qwen3_5_text", layer_types=layers), "auto-round")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_without_its_tower_a_model_loads_as_text_only(tiny, judge, kind, format):
    _, output = judge(tiny(kind), format, preset="3.5bpw", drop=["vision"])
    assert read_json(output / "config.json")["model_type"] == f"{kind}_text"


@pytest.mark.parametrize(("format", "runtimes"), [("gptq", BOTH), ("auto-round", ["transformers"])])
def test_a_real_model_generates(real_model, loaders, format, runtimes):
    # Plain rounding to 4 bits leaves so small a model fluent, but without its facts.
    output = hubquant.convert(real_model("HuggingFaceTB/SmolLM2-135M-Instruct"), format=format, preset="8bit").output
    for runtime in runtimes:
        loaded = loaders[format].run(runtime, output, "The capital of France is")
        assert (loaded["missing"], loaded["unexpected"]) == ([], [])
        assert "Paris" in loaded["text"], runtime


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("release", ["V3", "V4-Flash-0731"])
def test_deepseek_loads_and_stays_close_to_its_source(tmp_path, loaders, release, format):
    source = write_deepseek(tmp_path / "fp8", release)
    decoded = write_deepseek(tmp_path / "decoded", release, decoded=torch.float32)
    result = hubquant.convert(source, format=format, preset="8bit")
    model = AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32)
    with torch.no_grad():
        reference = model(torch.tensor(TOKENS)).logits[0]
    (runtime,) = {*result.plan.artifacts[0].runtimes} - {"vLLM"}
    loaded = loaders[format].run(runtime, result.output, dtype="bfloat16")
    assert (loaded["missing"], loaded["unexpected"]) == ([], [])
    assert distance(loaded["logits"], reference) < 0.08


@pytest.mark.parametrize(
    ("recipe", "kind", "layers", "method"),
    [
        (optiq_122b, "qwen3_5_moe", 48, "rtn"),
        (gptq_dense, "qwen3_5", 32, "gptq"),
        (auto_round_moe, "qwen3_5_moe", 48, "autoround"),
    ],
)
def test_a_narrow_qwen_goes_through_each_published_recipe_with_its_method(tiny, loaders, recipe, kind, layers, method):
    source = tiny(kind, tied=False, num_hidden_layers=layers)
    # Random layers amplify every rounding error. Small outputs keep so many of them comparable in half precision.
    rewrite(source, lambda t: [t[name].mul_(0.1) for name in t if re.search("(down|o|out)_proj", name)])
    rewrite(source, lambda t: t["model.language_model.embed_tokens.weight"].mul_(11))
    result = hubquant.convert(source, recipe=recipe_file(recipe()), samples=2, seq_len=32, iters=2)
    assert result.plan.method == method
    if method == "rtn":
        expected = transformers_logits(source, result.output, TOKENS[0])
        assert relative_error(mlx_logits(result.output, TOKENS[0]), expected) < 1e-3
        return
    loaded = loaders[result.plan.format].run(result.plan.artifacts[0].runtimes[0], result.output)
    assert (loaded["missing"], loaded["unexpected"]) == ([], [])
    assert distance(loaded["logits"], reference_logits(source, result.output)) < 0.05


@pytest.mark.parametrize(
    ("kind", "format", "drop"),
    [
        *((kind, "gptq", []) for kind in ("gemma3_text", "gemma3")),
        *((kind, "auto-round", []) for kind in ("gemma3_text", "gemma3", "phi3", "glm4_moe")),
        *(("gemma3", format, ["vision"]) for format in FORMATS),
    ],
)
def test_gemma_phi_and_glm_load_in_the_formats_that_they_offer(tiny, judge, kind, format, drop):
    assert judge(tiny(kind), format, drop=drop)[0] == (BOTH if format == "gptq" else ["transformers"])
