"""The drafter of DeepSeek V3 and the GLMs, which is one more layer, outside GGUF."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
import pytest
import tokenizers
import torch

import hubquant
from support.agreeing_drafters import DEEPSEEK_KINDS, write_reciter
from support.outputs import read_json
from support.tiny import edit_config, read_tensors, rewrite
from support.tiny_deepseek_judges import load_with_drafter

SOURCE = Path("source")
LAYER = "model.layers.2."


def letters(text):
    return tokenizers.Tokenizer.from_file(str(SOURCE / "tokenizer.json")).encode(text).ids


def test_mlx_vlm_accepts_the_drafts_of_glm_5():
    from mlx_vlm.generate import generate_step

    write_reciter(SOURCE, "glm_moe_dsa", index_topk=64)
    output = hubquant.convert(SOURCE).output
    model, drafter, kind = load_with_drafter(output, output / "mtp")
    drafting = {"draft_model": drafter, "draft_kind": kind, "max_tokens": 9, "temperature": 0.0}
    tokens = [int(token) for token, _ in generate_step(mx.array([letters("abc")]), model, None, None, **drafting)]
    assert tokens == letters("defghijkl")
    assert sum(drafter.accept_lens) == sum(drafter.draft_lens) > 0
    assert hubquant.verify(output, source=SOURCE).notes == []


@pytest.mark.parametrize("format", ["auto-round", "compressed-tensors"])
@pytest.mark.parametrize("kind", DEEPSEEK_KINDS)
def test_servers_get_the_layer_as_it_is_and_a_config_that_leaves_only_it_float(kind, format):
    output = hubquant.convert(write_reciter(SOURCE, kind), format=format).output
    source, written, config = read_tensors(SOURCE), read_tensors(output), read_json(output / "config.json")
    assert config["num_nextn_predict_layers"] == 1
    layer = {name: tensor for name, tensor in written.items() if name.startswith(LAYER)}
    assert layer.keys() == {name for name in source if name.startswith(LAYER)}
    assert all(torch.equal(tensor, source[name]) for name, tensor in layer.items())

    settings = config["quantization_config"]
    floats = [pattern.removeprefix("re:") for pattern in settings.get("ignore") or settings["extra_config"]]
    modules = (f"{LAYER}mtp_block.mlp.experts.1.up_proj", "model.layers.1.mlp.experts.2.up_proj")
    assert [any(re.match(pattern, module) for pattern in floats) for module in modules] == [True, False]


@pytest.mark.parametrize("format", ["mlx", "gguf", "compressed-tensors"])
def test_a_layer_that_pruning_has_passed_over_is_left_out(format):
    def prune(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.1.mlp.")]:
            if ".experts.3." in name:
                del tensors[name]
            elif ".mlp.gate." in name:
                tensors[name] = tensors[name][:3]

    rewrite(write_reciter(SOURCE, "glm_moe_dsa"), prune)
    edit_config(SOURCE, lambda config: config.update(n_routed_experts=3))
    ((reason, names),) = hubquant.plan(SOURCE, format=format, accept_differences=True).dropped.items()
    assert "number of experts" in reason
    assert all(name.startswith(LAYER) for name in names)


@pytest.fixture
def before_drafters(monkeypatch):
    """Returns a context in which the layer is dropped, as the first release dropped it."""

    @contextmanager
    def dropping():
        with monkeypatch.context() as patch:
            patch.setattr("hubquant_deepseek.DeepSeekV3._why_no_drafter", lambda *_: "no tested loader runs it")
            yield

    return dropping


@pytest.mark.parametrize("format", ["mlx", "compressed-tensors"])
def test_a_folder_from_before_drafters_is_verified_kept_and_refreshed(before_drafters, format):
    write_reciter(SOURCE, "glm_moe_dsa")
    with before_drafters():
        output = hubquant.convert(SOURCE, format=format).output
    assert hubquant.verify(output, source=SOURCE).notes == []
    for _ in ("kept", "refreshed"):
        assert hubquant.convert(SOURCE, format=format, preset="4bit,").conversions[0].reused
        edit_config(SOURCE, lambda config: config.update(eos_token_id=257))
    assert [read_json(output / "config.json")[key] for key in ("eos_token_id", "num_nextn_predict_layers")] == [257, 0]


def test_a_repo_from_before_drafters_stays_current(before_drafters, hub):
    def mirror():
        shutil.rmtree(os.environ["HF_HUB_CACHE"], ignore_errors=True)
        return [result.status for result in hubquant.mirror("mirror.toml").results]

    (write_reciter(SOURCE, "glm_moe_dsa") / "README.md").write_text("---\nlicense: mit\n---\n")
    hub.add_repo("org/model", SOURCE)
    Path("mirror.toml").write_text('namespace = "team"\n[[model]]\nsource = "org/model"')
    with before_drafters():
        assert mirror() == ["converted"]
        hubquant.convert("org/model", push=True, output="elsewhere")
    assert mirror() == ["up-to-date"]
    assert hubquant.convert("org/model", preset="4bit,", push=True).conversions[0].reused
    (SOURCE / "LICENSE").write_text("New terms.")
    hub.add_repo("org/model", SOURCE)
    assert mirror() == ["refreshed"]


@pytest.mark.slow
def test_a_copy_with_the_layer_is_calibrated_and_evaluated():
    write_reciter(SOURCE, "glm4_moe")
    result = hubquant.convert(SOURCE, format="compressed-tensors", method="gptq", samples=2, seq_len=32, eval=True)
    assert result.evaluation.kl < 0.1
    assert f"{LAYER}eh_proj.weight" in read_tensors(result.output)
