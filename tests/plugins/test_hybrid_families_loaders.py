"""DeepSeek V3's descendants and the hybrid families in the loaders of GPTQ, AutoRound and compressed-tensors."""

from pathlib import Path

import pytest
import torch

import hubquant
from hubquant.plugin_tools import loading
from support.compressed_judges import loaded_logits
from support.outputs import read_json
from support.tiny import edit_config, read_tensors
from support.tiny_hybrids import CONFIGS, logits_of, write_hybrid
from support.torch_judges import distance

pytestmark = pytest.mark.slow

SOURCE = Path("source")
WITH_FORMAT = {
    "auto-round": [kind for kind in CONFIGS if kind != "kimi_k25"],
    "gptq": ["kimi_k2", "deepseek_v32", "glm_moe_dsa", "lfm2"],
    "compressed-tensors": [kind for kind in CONFIGS if not kind.startswith("granitemoehybrid")],
}


def assert_loads_as(model, loaders, format):
    result = hubquant.convert(SOURCE, format=format, preset="4bit")
    runtimes = {*result.plan.artifacts[0].runtimes} - {"vLLM"}
    assert runtimes
    for runtime in runtimes:
        answer = loaders[format].run(runtime, result.output)
        assert answer["missing"] == []
        assert answer["unexpected"] == []
        assert distance(answer["logits"], torch.tensor(logits_of(model))) < 0.02


@pytest.mark.parametrize(("format", "kind"), [(f, kind) for f in ("auto-round", "gptq") for kind in WITH_FORMAT[f]])
def test_each_claimed_loader_computes_what_the_source_does(loaders, format, kind):
    assert_loads_as(write_hybrid(SOURCE, kind), loaders, format)


def test_dense_layers_are_listed_for_transformers_if_the_source_only_counts_them(loaders):
    kinds = ["dense", "dense", "sparse"]
    model = write_hybrid(SOURCE, "glm4_moe_lite", num_hidden_layers=3, first_k_dense_replace=2, mlp_layer_types=kinds)
    edit_config(SOURCE, lambda config: config.pop("mlp_layer_types"))
    assert_loads_as(model, loaders, "auto-round")


def test_shared_indexers_load_in_gptqmodel(loaders):
    assert_loads_as(write_hybrid(SOURCE, "glm_moe_dsa", indexer_types=["full", "shared"]), loaders, "gptq")


@pytest.mark.parametrize("kind", WITH_FORMAT["compressed-tensors"])
def test_compressed_tensors_computes_what_the_source_does(kind):
    model = write_hybrid(SOURCE, kind)
    output = hubquant.convert(SOURCE, format="compressed-tensors", preset="4bit").output
    assert loading.relative_error(loaded_logits(output), logits_of(model)) < 1e-4


def test_kimi_keeps_the_releases_names_which_vllm_reads():
    write_hybrid(SOURCE, "kimi_k25")
    output = hubquant.convert(SOURCE, format="compressed-tensors").output
    modules = [{name.rpartition(".")[0] for name in read_tensors(folder)} for folder in (SOURCE, output)]
    assert modules[0] == modules[1]


def test_kimi_without_its_tower_is_a_deepseek_v3():
    model = write_hybrid(SOURCE, "kimi_k25")
    output = hubquant.convert(SOURCE, format="compressed-tensors", preset="4bit", drop=["vision"]).output
    assert read_json(output / "config.json")["model_type"] == "deepseek_v3"
    assert loading.relative_error(loaded_logits(output), logits_of(model)) < 1e-4


@pytest.mark.parametrize(
    ("format", "kind"), [(f, kind) for f, kinds in WITH_FORMAT.items() for kind in CONFIGS if kind not in kinds]
)
def test_other_formats_are_refused(cli, format, kind):
    write_hybrid(SOURCE, kind)
    cli("plan", SOURCE, "--format", format).refused("no plugin has a binding", "--format mlx")
