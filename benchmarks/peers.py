"""How each peer is run, and how its output is compared with ours. A peer that calibrates gets our bundled text."""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np
import xxhash
from safetensors import safe_open

from measure import HUBQUANT, OUTPUT, Command, download, run

SAMPLES, SEQ_LEN = 32, 512  # The calibration of the peers that are written in Python.
LLAMA_CPP_SAMPLES = 64

# mlx-lm's own rule gives a third of Granite 8 bits. This script makes it pack what our preset of the same bits packs.
MLX_LM_CONVERT = """
import sys, mlx_lm
routers = lambda path, *_: {"bits": 8, "group_size": 64} if "router" in path else True
mlx_lm.convert(sys.argv[1], sys.argv[2], quantize=True, q_bits=int(sys.argv[3]), quant_predicate=routers)
"""
# Plain rounding from file to file. It must be run from a file, because it starts workers that import it.
AUTO_ROUND_MODEL_FREE = """
import sys
if __name__ == "__main__":
    from auto_round import AutoRound
    rounding = {"scheme": "W4A16", "iters": 0, "disable_opt_rtn": True, "model_free": True, "ignore_layers": "router"}
    AutoRound(sys.argv[1], device_map="cpu", **rounding).quantize_and_save(sys.argv[2], format="auto_round")
"""
_WINDOWS = f"""
import sys, torch, transformers
source, output, text, *settings = sys.argv[1:]
tokens = transformers.AutoTokenizer.from_pretrained(source)(open(text, encoding="utf-8").read())["input_ids"]
windows = torch.tensor(tokens[: {SAMPLES * SEQ_LEN}]).view({SAMPLES}, {SEQ_LEN})
# The peers default to bf16, which would make them many times slower where the processor only emulates that.
dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
"""
# mlx-lm's commands download their own text, so its functions are called. On a CPU, MLX is only fast in float32.
MLX_LM_CALIBRATED = f"""{_WINDOWS}
import mlx.core as mx, mlx_lm
from mlx_lm.quant import awq, gptq
method, bits, samples = settings[0], int(settings[1]), int(settings[2])
model, tokenizer, config = mlx_lm.load(source, return_config=True)
model.set_dtype(mx.float32)
data = mx.array(windows[:samples].tolist())
if method == "gptq":
    model, config["quantization"] = gptq.gptq_quantize(model, data, bits, 64, bits, 64)  # The embedding too.
else:
    awq.awq_quantize(model, data, awq.AWQ_MODEL_CONFIGS[config["model_type"]], bits=bits)
    config = awq.update_config(model, config)
model.set_dtype(mx.bfloat16)
mlx_lm.utils.save(output, source, model, tokenizer, config)
"""
GPTQMODEL = f"""{_WINDOWS}
import os
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # It cannot start with fewer, as it would on one core.
from gptqmodel import GPTQModel, QuantizeConfig
model = GPTQModel.load(source, QuantizeConfig(bits=3, group_size=64, sym=True), dtype=dtype)
model.quantize([{{"input_ids": w.tolist(), "attention_mask": [1] * len(w)}} for w in windows])
model.save(output)
"""
AUTOROUND = f"""{_WINDOWS}
from auto_round import AutoRound
data = [{{"input_ids": w[None], "attention_mask": None}} for w in windows]
settings = dict(bits=3, group_size=64, sym=True, iters=50, batch_size=2, nsamples={SAMPLES}, seqlen={SEQ_LEN})
AutoRound(source, dataset=data, device_map="cpu", **settings).quantize_and_save(output, format="auto_round")
"""
LLM_COMPRESSOR_MODEL_FREE = """
import sys
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq
source, output, name, group_size = sys.argv[1:]
scheme = preset_name_to_scheme(name, ["Linear"])
if name == "W4A16":
    scheme.weights.group_size = int(group_size)
model_free_ptq(source, output, scheme=scheme, ignore=["lm_head", "model.embed_tokens"], device="cpu")
"""
LLM_COMPRESSOR_ONESHOT = f"""{_WINDOWS}
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
(scheme,) = settings
dataset = Dataset.from_dict({{"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()}})
modules = dict(targets="Linear", scheme=scheme, ignore=["lm_head"])
if scheme == "W8A8":
    recipe = [SmoothQuantModifier(smoothing_strength=0.8), GPTQModifier(**modules)]
else:
    recipe = QuantizationModifier(**modules)
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
oneshot(model=model, dataset=dataset, recipe=recipe, max_seq_length={SEQ_LEN}, num_calibration_samples={SAMPLES})
model.save_pretrained(output, save_compressed=True)
"""
_FUSED = {"input_linear.weight": ("gate_proj", "up_proj"), "output_linear.weight": ("down_proj",)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say where the peers are that `make test` does not install, or not in their fastest build."""
    parser.add_argument(
        "--llama-cpp", type=absolute, default=HUBQUANT.parent, metavar="DIR", help="the `bin` folder of a build"
    )
    parser.add_argument(
        "--llm-compressor", type=absolute, metavar="PYTHON", help="the interpreter of an environment with llmcompressor"
    )
    parser.add_argument(
        "--openblas", type=absolute, metavar="LIBRARY", help="replaces the slow reference BLAS in MLX's Linux build"
    )


def absolute(name: str) -> Path:
    return Path(name).absolute()


def script(
    code: str, source: Path, *arguments: object, python: object = sys.executable, preload: object = None
) -> Command:
    return ["env", f"LD_PRELOAD={preload or ''}", python, "-c", code, source, OUTPUT, *arguments]


def calibration_text(repo: str) -> Path:
    """Write the windows that hubquant calibrates this model on as plain text, which every peer can read."""
    from transformers import AutoTokenizer

    from hubquant import Progress
    from hubquant.calibration.tokens import read_windows
    from hubquant.checkpoints.text_datasets import open_text

    text, tokenizer = Path(f"{Path(repo).name}-calibration.txt"), AutoTokenizer.from_pretrained(download(repo))
    # Decoded text may give slightly fewer tokens, so there are two spare windows.
    windows = read_windows(open_text(None, "calibration", Progress()), tokenizer, LLAMA_CPP_SAMPLES + 2, SEQ_LEN)
    text.write_text(tokenizer.decode(windows.flatten()), encoding="utf-8")
    return text


def bf16_file(repo: str) -> Path:
    """Return the unquantized GGUF that llama.cpp starts from. Making it is not counted in llama.cpp's time."""
    folder = Path(f"{Path(repo).name}-floats")
    if not folder.exists():
        run([HUBQUANT, "convert", download(repo), "--format", "gguf", "--preset", "bf16", "-o", folder])
    return next(folder.glob("*.gguf"))


def matrix_file(repo: str) -> Path:
    return Path(f"{Path(repo).name}-imatrix.gguf")


def llama_imatrix(llama_cpp: Path, repo: str) -> Command:
    files = "-m", bf16_file(repo), "-f", calibration_text(repo), "-o", matrix_file(repo)
    windows = "-c", SEQ_LEN, "--chunks", LLAMA_CPP_SAMPLES
    return [llama_cpp / "llama-imatrix", *files, *windows, "-t", 1, "--parse-special", "--no-ppl"]


def llama_quantize(llama_cpp: Path, repo: str, label: str, threads: int) -> Command:
    files = matrix_file(repo), bf16_file(repo), OUTPUT / "peer.gguf"
    command = [llama_cpp / "llama-quantize", "--imatrix", *files, label, threads]
    return ["sh", "-c", f'mkdir {OUTPUT} && exec "$@"', "sh", *command]


def split_experts(source: Path, copy: Path) -> Path:
    """AutoRound's model-free mode skips a third of the release's fused experts, so it gets a copy without any."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    for ending, projections in _FUSED.items():
        for name in [name for name in tensors if name.endswith(ending)]:
            for number, expert in enumerate(tensors.pop(name)):
                for projection, matrix in zip(projections, expert.chunk(len(projections)), strict=True):
                    tensors[name.replace(ending, f"experts.{number}.{projection}.weight")] = matrix.clone()
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def packed_modules(folder: Path) -> set[tuple]:
    """The shapes of codes and scales, which also tell each module's bits and group size."""
    shapes = set()
    for file in folder.rglob("*.safetensors"):
        with safe_open(file, "numpy") as shard:
            names = [name for name in shard.keys() if name.endswith((".qweight", ".scales"))]  # noqa: SIM118
            shapes |= {(name, *shard.get_slice(name).get_shape()) for name in names}
    return shapes


def tensor_digests(folder: Path) -> dict[str, str]:
    import mlx.core as mx

    tensors = mx.load(str(folder / "model.safetensors"))
    return {name: xxhash.xxh3_64_hexdigest(np.array(array.view(mx.uint8))) for name, array in tensors.items()}
