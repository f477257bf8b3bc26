"""The compressed-tensors format beside llm-compressor, for quality and for speed.

    python benchmarks/llm_compressor.py PYTHON [quality] [speed] [calibrated] [activations]
                                        [--calibration FILE] [--evaluation FILE]

PYTHON is the interpreter of an environment that has llmcompressor, which needs an older transformers than the tests.
Every output is loaded by transformers and run in bfloat16 where it is FP4, and otherwise in float32. Activations
are rounded as its config asks. KL is over 12 windows of 512 tokens of each text. `activations` runs llm-compressor's
calibrated recipes, and gives both tools one thread. The other parts run its data-free `model_free_ptq`.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, logging

from command_line import Texts, read_arguments
from measure import SMOLLM2, download, run
from quality import Judge, calibration_flags, usual_texts
from speed import OUTPUT, ours, race
from synthetic import write_llama

MODEL_FREE = """
import sys
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq
source, output, name, group_size = sys.argv[1:]
scheme = preset_name_to_scheme(name, ["Linear"])
if name == "W4A16":
    scheme.weights.group_size = int(group_size)
model_free_ptq(source, output, scheme=scheme, ignore=["lm_head", "model.embed_tokens"], device="cpu")
"""
SAMPLES, SEQ_LEN = 8, 512
ONESHOT = f"""
import sys, torch, transformers
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
source, output, text, scheme = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
tokens = tokenizer(open(text, encoding="utf-8").read()[:200_000])["input_ids"][: {SAMPLES} * {SEQ_LEN}]
windows = torch.tensor(tokens).view({SAMPLES}, {SEQ_LEN})
dataset = Dataset.from_dict({{"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()}})
modules = dict(targets="Linear", scheme=scheme, ignore=["lm_head"])
if scheme == "W8A8":
    recipe = [SmoothQuantModifier(smoothing_strength=0.8), GPTQModifier(**modules)]
else:
    recipe = QuantizationModifier(**modules)
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
oneshot(model=model, dataset=dataset, recipe=recipe, max_seq_length={SEQ_LEN}, num_calibration_samples={SAMPLES})
model.save_pretrained(output, save_compressed=True)
"""
SCHEMES = {"4bit": "W4A16", "fp8": "FP8_DYNAMIC", "nvfp4": "NVFP4A16"}


def pair(python: str, source: Path, preset: str, group_size: int) -> dict[str, list[object]]:
    return {
        f"hubquant `{preset}`": ours(source, "--format", "compressed-tensors", "--preset", preset),
        f"llm-compressor `{SCHEMES[preset]}`": [python, "-c", MODEL_FREE, source, OUTPUT, SCHEMES[preset], group_size],
    }


def judge_each(source: Path, commands: dict[str, list[object]], texts: Texts) -> None:
    judge = Judge(source, usual_texts(texts.evaluation), count=12)
    print(
        "| Made by | Size | KL, evaluation text | KL, other text | Time, memory | CPU time |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, command in commands.items():
        result, size = run(command), sum(file.stat().st_size for file in OUTPUT.glob("*.safetensors"))
        dtype = torch.bfloat16 if "fp4" in name.lower() else torch.float32
        model, report = AutoModelForCausalLM.from_pretrained(OUTPUT, dtype=dtype, output_loading_info=True)
        assert not any(report.values()), report
        kl, other_kl = judge.divergences_of(model)
        print(
            f"| {name} | {size / 1e6:.1f} MB | {kl:.4f} | {other_kl:.4f} | {result} | {result.cpu_seconds:.1f} s |",
            flush=True,
        )
        shutil.rmtree(OUTPUT)


def quality(python: str, texts: Texts) -> None:
    source = download(SMOLLM2)  # Groups of 128 do not divide its width.
    judge_each(
        source, {name: each for preset in SCHEMES for name, each in pair(python, source, preset, 64).items()}, texts
    )


def calibrated(python: str, texts: Texts) -> None:
    source, flags = download(SMOLLM2), ["--format", "compressed-tensors", *calibration_flags(texts)]
    choices = [f"--preset {preset} --method {method}" for preset in ("4bit", "nvfp4") for method in ("imatrix", "gptq")]
    judge_each(source, {f"hubquant `{each}`": ours(source, *flags, *each.split()) for each in choices}, texts)


def activations(python: str, texts: Texts) -> None:
    source, commands = download(SMOLLM2), {}
    os.environ |= {"OMP_NUM_THREADS": "1"}
    flags = ["--format", "compressed-tensors", "--method", "auto", "--threads", 1, "--calibration", texts.calibration]
    for preset, scheme in (("nvfp4-w4a4", "NVFP4"), ("int8", "W8A8")):
        uncached = ["env", f"HUBQUANT_CACHE={Path(preset).absolute()}"]  # Cached importances would save the pass.
        command = ours(source, *flags, "--samples", SAMPLES, "--seq-len", SEQ_LEN, "--preset", preset)
        commands[f"hubquant `{preset}`"] = [*uncached, *command]
        commands[f"llm-compressor `{scheme}`"] = [python, "-c", ONESHOT, source, OUTPUT, texts.calibration, scheme]
    judge_each(source, commands, texts)


def speed(python: str, texts: Texts) -> None:
    size = write_llama(source := Path("dense"), layers=23)
    print("| Task | Run | Time | Memory | Against the first |\n|---|---|--:|--:|--:|")
    for preset in SCHEMES:
        race(f"Dense, {size / 1e9:.1f} GB", source, pair(python, source, preset, 128))


def main(scratch: Path) -> None:
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        raise SystemExit(__doc__)
    python, parts = (
        str(Path(sys.argv.pop(1)).absolute()),
        {part.__name__: part for part in (quality, speed, calibrated, activations)},
    )
    names, texts = read_arguments(__doc__, parts, scratch)
    logging.disable_progress_bar()
    os.chdir(scratch)
    for name in names:
        parts[name](python, texts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
