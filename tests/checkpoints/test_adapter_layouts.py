"""Adapters that Unsloth and mlx-lm lay out in other ways than peft."""

from pathlib import Path

import peft
import pytest
import tokenizers
import torch
from safetensors.torch import save_file

import hubquant
from hubquant.plugin_tools import loading
from support.adapters import EXPERTS, TOKENS, edit_adapter_config, save_trained, train, train_in_mlx
from support.gguf_judges import PROMPT, first_file, require_llama_cpp
from support.judges import load_in_transformers, mlx_logits, relative_error, run_in_mlx
from support.patches import set_block_size
from support.tiny import read_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GROUPED = {"lora_B_layout": "grouped_by_expert"}
RECORD = "unsloth_fused_expert_lora"
OF_BOTH = {
    RECORD: {"lora_A_layout": "grouped_by_expert", "parameters": {"gate_up_proj": GROUPED, "down_proj": GROUPED}}
}


@pytest.fixture(autouse=True)
def _blocks_that_end_inside_experts(monkeypatch):
    set_block_size(monkeypatch, 10_000)


def merged_logits(base):
    return mlx_logits(hubquant.convert(base, adapter="adapter", set=["*=float"]).output, TOKENS)


def group_by_expert(endings=("experts.lora_B.weight", "experts.base_layer.lora_B.weight"), rank=4):
    """Moves the columns of each expert together. peft's lora_B is [outputs, rank, experts], flattened."""
    tensors = read_tensors("adapter")
    for name in [name for name in tensors if name.endswith(endings)]:
        tensors[name] = tensors[name].unflatten(1, (rank, -1)).mT.flatten(1).contiguous()
    save_file(tensors, "adapter/adapter_model.safetensors")


@pytest.mark.parametrize(
    ("kind", "marks"),
    [
        ("qwen3_moe", GROUPED),
        ("granitemoe", OF_BOTH),
        ("mixtral", {"auto_mapping": {"unsloth_fixed": True, **OF_BOTH}}),
    ],
)
def test_experts_that_unsloth_has_grouped_give_the_logits_of_pefts_order(tiny, kind, marks):
    base = tiny(kind, dtype="float32")
    expected = loading.run_in_torch(train(base, r=3, **EXPERTS), TOKENS)
    group_by_expert(rank=3)
    edit_adapter_config(**marks)
    assert relative_error(merged_logits(base), expected) < 1e-4


def test_each_parameter_may_have_its_own_layout(tiny):
    base = tiny("qwen3_moe", dtype="float32")
    expected = loading.run_in_torch(train(base, **EXPERTS), TOKENS)
    group_by_expert("experts.lora_B.weight")
    layouts = {"down_proj": GROUPED, "gate_up_proj": {"lora_B_layout": "rank_major", "num_experts": 4}}
    edit_adapter_config(**{RECORD: {"parameters": layouts}})
    assert relative_error(merged_logits(base), expected) < 1e-4


@pytest.mark.parametrize("layout", ["grouped_by_expert", "rank_major"])
def test_unsloths_experts_without_a_mark_are_refused_until_the_layout_is_given(tiny, cli, layout):
    base = tiny("qwen3_moe", dtype="float32")
    expected = loading.run_in_torch(train(base, **EXPERTS), TOKENS)
    if layout == "grouped_by_expert":
        group_by_expert()
    edit_adapter_config(auto_mapping={"unsloth_fixed": True})
    cli("plan", base, "--adapter", "adapter").refused(f'"lora_B_layout": "{layout}"')
    edit_adapter_config(lora_B_layout=layout)
    assert relative_error(merged_logits(base), expected) < 1e-4


def test_keys_that_bear_only_on_training_change_nothing(tiny):
    base = tiny(dtype="float32")
    expected = loading.run_in_torch(train(base), TOKENS)
    edit_adapter_config(auto_mapping={"unsloth_fixed": True}, unsloth_training_method="lora", lorap_lr_ratio=16)
    assert relative_error(merged_logits(base), expected) < 1e-4


def train_each_expert(model, targets):
    """Gives gpt-oss's experts a linear module each, as Unsloth does, and puts peft's merge back into the stacks."""
    stacks = [(layer.mlp.experts, leaf) for layer in model.model.layers for leaf in ("gate_up_proj", "down_proj")]
    for experts, leaf in stacks:
        linears = torch.nn.ModuleList(torch.nn.Linear(*matrix.shape, bias=False) for matrix in getattr(experts, leaf))
        for linear, matrix in zip(linears, getattr(experts, leaf), strict=True):
            linear.weight.data = matrix.data.T.clone()
        setattr(experts, f"{leaf}s", linears)
    save_trained(model, peft.LoraConfig(r=4, lora_alpha=12, target_modules=targets)).merge_and_unload()
    for experts, leaf in stacks:
        getattr(experts, leaf).data = torch.stack([linear.weight.data.T for linear in getattr(experts, f"{leaf}s")])
    return model


@pytest.mark.parametrize("kind", ["gpt_oss", "gpt_oss-mxfp4"])
@pytest.mark.parametrize("targets", [r".*(q_proj|_projs\.\d+)", r".*down_projs\.[13]"])
def test_unsloths_lora_for_each_expert_of_gpt_oss_is_merged(tiny, kind, targets):
    # As in the real model, down_proj is square.
    base = tiny(kind, dtype="float32", intermediate_size=128)
    model = load_in_transformers(base).float()
    unmerged = loading.run_in_torch(model, TOKENS)
    expected = loading.run_in_torch(train_each_expert(model, targets), TOKENS)
    assert relative_error(merged_logits(base), expected) < 1e-4
    assert relative_error(unmerged, expected) > 0.01


MLX_CASES = {
    "dense": ("llama", {}),
    "last layer": ("qwen3", {"num_layers": 1}),
    "dora": ("llama", {"fine_tune_type": "dora"}),
    "tied embedding": ("granite", {"keys": ["model.embed_tokens", "self_attn.q_proj"]}),
    "experts one by one": ("qwen3_moe", {}),
    "renamed experts": ("mixtral", {}),
    "stacked experts": ("granitemoe", {}),
    "multimodal": ("qwen3_5_moe", {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", MLX_CASES)
def test_an_adapter_of_mlx_lm_gives_the_logits_that_mlx_lm_gets_with_it(tiny, case):
    kind, settings = MLX_CASES[case]
    base = tiny(kind, dtype="float32")
    expected = run_in_mlx(train_in_mlx(base, **settings), TOKENS)
    assert relative_error(merged_logits(base), expected) < 1e-4
    assert relative_error(mlx_logits(base, TOKENS), expected) > 0.02


def test_an_adapter_of_mlx_lm_on_a_mixture_streams_from_the_hub_into_gguf(tiny, hub):
    base = tiny("qwen3_moe", name="base", dtype="float32")
    tuned = train_in_mlx(base)
    edit_adapter_config(model="org/base")
    hub.add_repo("org/base", base)
    hub.add_repo("you/tuned", Path("adapter"))
    file = first_file(hubquant.convert("you/tuned", format="gguf", set=["*=float"], stream=True))
    tokens = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json")).encode(PROMPT).ids
    require_llama_cpp()
    assert relative_error(loading.run_in_llama_cpp(file, PROMPT), run_in_mlx(tuned, tokens)[-1]) < 0.02
