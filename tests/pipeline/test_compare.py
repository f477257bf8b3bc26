"""`compare` and `eval` on other tools' outputs, against the whole model in transformers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import hubquant
from hubquant.calibration.session import Session
from support import gguf_judges, judges
from support.outputs import edit_json, read_json
from support.tiny import read_tensors

QUICK = {"samples": 4, "seq_len": 32}
GPTQMODEL = """
import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
torch.manual_seed(0)
model = GPTQModel.load("tiny", QuantizeConfig(bits=3, group_size=32, sym=False, desc_act=True), dtype=torch.float32)
model.quantize([{"input_ids": ids.tolist(), "attention_mask": [1] * 64} for ids in torch.randint(256, (8, 64))])
model.save("theirs")
modules = GPTQModel.load("theirs", backend=BACKEND.TORCH, device="cpu").model.named_modules()
torch.save({f"{n}.weight": m.dequantize_weight().T.float() for n, m in modules if hasattr(m, "qweight")}, "weights.pt")
"""


@pytest.fixture
def whole_model_kl(monkeypatch):
    """Gives the plain KL divergence of a model from ./tiny, on the windows of the last evaluation."""
    used, evaluate = [], Session.start_evaluation
    monkeypatch.setattr(Session, "start_evaluation", lambda *given: used.append(given[3]) or evaluate(*given))

    @torch.no_grad()
    def kl(model):
        p, q = (each(used[-1]).logits[:, :-1].log_softmax(-1) for each in (source_model(), model))
        return pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.005)

    return kl


def source_model(weights=None):
    model = transformers.AutoModelForCausalLM.from_pretrained("tiny", dtype=torch.float32)
    assert not model.load_state_dict(weights or {}, strict=False).unexpected_keys
    return model


def kl_of(model):
    return hubquant.evaluate(model, source="tiny", **QUICK).kl


def saved_as(tensors, settings):
    shutil.copytree("tiny", "theirs", ignore=shutil.ignore_patterns("model*"))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, "theirs/model.safetensors")
    edit_json("theirs/config.json", lambda config: config.update(quantization_config=settings))
    return "theirs"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"q_bits": 3}),
        ("llama", {"q_mode": "mxfp4"}),
        ("llama", {"q_mode": "mxfp8"}),
        ("llama", {"q_mode": "nvfp4"}),
        ("granitemoe", {"q_bits": 4}),
        ("qwen3_next", {"q_bits": 5, "q_group_size": 32}),
    ],
)
def test_mlx_lms_output(tiny, whole_model_kl, kind, settings):
    mlx_lm.convert(str(source := tiny(kind, dtype="float32")), "theirs", quantize=True, **settings)
    assert kl_of("theirs") == whole_model_kl(judges.dequantized_model(source, Path("theirs")))


@pytest.mark.slow
def test_gptqmodels_output_with_zero_points_and_reordered_groups(tiny, whole_model_kl):
    tiny()
    settings = os.environ | {"GPTQMODEL_CPU_WORKERS": "2"}  # Its default for two cores is too few for itself.
    done = subprocess.run([sys.executable, "-c", GPTQMODEL], env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert kl_of("theirs") == whole_model_kl(source_model(torch.load("weights.pt")))


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["Q4_1", "Q3_K_M", "IQ3_S"])
def test_llama_quantizes_output(tiny, whole_model_kl, mix):
    """transformers has a reader of its own for llama.cpp's names and order of rows."""
    floats = hubquant.convert(tiny(hidden_size=256, intermediate_size=256), format="gguf", preset="bf16")
    gguf_judges.run("llama-quantize", gguf_judges.first_file(floats), "theirs.gguf", mix, 1)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(".", gguf_file="theirs.gguf", dtype=torch.float32)
    assert kl_of("theirs.gguf") == whole_model_kl(source_model(theirs.state_dict()))
    assert gguf.GGMLQuantizationType[mix.removesuffix("_M")].name in gguf_judges.types_in("theirs.gguf").values()


def test_compressed_tensors_zero_points_and_awqs_order_of_codes(tiny, whole_model_kl):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    tensors, name = read_tensors(tiny()), "model.layers.0.mlp.down_proj"
    (rows, columns), rng = tensors.pop(f"{name}.weight").shape, torch.Generator().manual_seed(0)
    codes, zeros = (torch.randint(-8, 8, (rows, n), generator=rng).char() for n in (columns, columns // 32))
    scales = torch.rand(rows, columns // 32, generator=rng).half() / 100
    packed = {"packed": pack_to_int32(codes, 4), "zero_point": pack_to_int32(zeros, 4, 0), "scale": scales}
    saved_as(
        tensors | {f"{name}.weight_{key}": each for key, each in packed.items()}, {"quant_method": "compressed-tensors"}
    )
    values = (codes - zeros.repeat_interleave(32, 1)) * scales.float().repeat_interleave(32, 1)
    assert kl_of("theirs") == whole_model_kl(source_model({f"{name}.weight": values}))

    shutil.rmtree("theirs")
    words, zeros = (
        torch.randint(-(2**31), 2**31, (n, rows // 8), generator=rng).int() for n in (columns, columns // 32)
    )
    packed = {"qweight": words, "qzeros": zeros, "scales": scales.T}
    saved_as(tensors | {f"{name}.{key}": each for key, each in packed.items()}, {"quant_method": "awq"})
    values = dequantize_gemm(words, zeros, scales.T.float(), 4, 32).T
    assert kl_of("theirs") == whole_model_kl(source_model({f"{name}.weight": values}))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_moe", "mixtral"])
def test_our_own_outputs_measure_the_same_without_their_manifests(tiny, kind):
    source, options = tiny(kind, hidden_size=256), {"eval": True, **QUICK}
    rungs = hubquant.convert(source, preset="3bit", format="mlx,gguf,gptq,auto-round", **options).conversions
    floats = hubquant.convert(source, preset="4bit,fp8,fp8-block,nvfp4,mxfp4", format="compressed-tensors", **options)
    rungs += floats.conversions
    for rung in rungs:
        (rung.output / "hubquant.json").unlink()
    results = hubquant.compare([rung.output for rung in rungs], source=source, **QUICK).results
    assert len(results) >= 7
    assert [each.kl for each in results] == pytest.approx([rung.evaluation.kl for rung in rungs], rel=1e-3)
    assert [each.weight_bytes for each in results] == [rung.plan.artifacts[0].weight_bytes for rung in rungs]


@pytest.mark.slow
def test_repos_and_files_are_compared_on_windows_that_calibrated_none_and_stay_unchanged(tiny, hub, cli):
    hub.add_repo("org/model", tiny())
    Path("text.txt").write_text(" ".join(map(str, np.arange(900) ** 2)))
    hubquant.convert("org/model", preset="Q4_0,Q8_0", format="gguf", push=True)
    hubquant.convert("org/model", output="ours", method="imatrix", calibration="text.txt", **QUICK)
    before, flags = read_json("ours/hubquant.json"), ["--text", "text.txt", "--samples", 4, "--seq-len", 32]
    results = cli("compare", "me/model-GGUF", "ours", *flags, "--plot", "sizes.svg", "--json").json["results"]
    assert [each["model"] for each in results] == [*(f"me/model-GGUF/model-{t}.gguf" for t in ("Q4_0", "Q8_0")), "ours"]
    assert results[1]["kl"] < results[0]["kl"]
    assert read_json("ours/hubquant.json") == before
    assert "model-Q8_0.gguf" in Path("sizes.svg").read_text()
    assert results[2]["kl"] == pytest.approx(cli("eval", "ours", *flags, "--json").json["kl"])
    alone = cli("eval", "me/model-GGUF:q8_0", *flags, "--json").json
    assert alone["source_perplexity"] != results[1]["evaluation"]["source_perplexity"]
    assert "perplexity" in cli("compare", "ours", "model-GGUF/model-Q4_0.gguf", *flags).out
    cli("eval", "me/model-GGUF").refused("several models", "hubquant compare")
    cli("compare", "me/model-GGUF:Q5_K").refused("none of the GGUF models", "model-Q4_0.gguf")


@pytest.mark.slow
def test_what_cannot_be_compared_is_refused(tiny, cli):
    source = tiny()
    hubquant.convert(source, output="theirs", format="gptq")
    cli("compare", "theirs", "--source", tiny(name="other", seed=1)).refused("another model", status=1)
    Path("theirs/hubquant.json").unlink()
    cli("compare", "theirs").refused("--source")
    cli("compare", source, "--source", source).refused("is not quantized")
    cli("compare", "theirs", "--source", tiny(name="deeper", num_hidden_layers=3)).refused("has no model.layers.2")
    cli("compare", "theirs", "--source", tiny(name="wider", intermediate_size=512)).refused("made from")
    cli("compare", "theirs", "--source", source, "--plot", "plot.png").refused(".svg")
    Path("broken.gguf").write_bytes(b"GGUF" + bytes(9))
    cli("compare", "broken.gguf", "--source", source).refused("broken.gguf has a broken header")
    config = read_json("theirs/config.json")
    Path("theirs/config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "exl3"}}))
    cli("compare", "theirs", "--source", source).refused("exl3", "It reads MLX")
