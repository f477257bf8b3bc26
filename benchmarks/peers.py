"""How the peers are run, and how their outputs are compared with ours."""

import shutil
from pathlib import Path

import numpy as np
import xxhash
from safetensors import safe_open

# mlx-lm's own rule gives a third of Granite 8 bits. This makes it pack what `--preset 4bit` packs.
MLX_LM_WITH_OUR_WIDTHS = """
import sys, mlx_lm
routers = lambda path, *_: {"bits": 8, "group_size": 64} if "router" in path else True
mlx_lm.convert(sys.argv[1], sys.argv[2], quantize=True, quant_predicate=routers)
"""
# Plain rounding from file to file. It must be run from a file, because it starts workers that import it.
AUTO_ROUND_MODEL_FREE = """
import sys
if __name__ == "__main__":
    from auto_round import AutoRound
    rounding = {"scheme": "W4A16", "iters": 0, "disable_opt_rtn": True, "model_free": True, "ignore_layers": "router"}
    AutoRound(sys.argv[1], device_map="cpu", **rounding).quantize_and_save(sys.argv[2], format="auto_round")
"""
WINDOWS = """
import sys, torch, transformers
source, output, text = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
windows = torch.tensor(tokenizer(open(text, encoding="utf-8").read()[:200_000])["input_ids"][: 32 * 512]).view(32, 512)
"""
GPTQMODEL = f"""{WINDOWS}
from gptqmodel import GPTQModel, QuantizeConfig
# Its default is bf16, which would make it several times slower where the processor only emulates that.
precision = {{}} if torch.cpu._is_avx512_bf16_supported() else {{"dtype": torch.float32}}
model = GPTQModel.load(source, QuantizeConfig(bits=3, group_size=64, sym=True), **precision)
model.quantize([{{"input_ids": w.tolist(), "attention_mask": [1] * 512}} for w in windows])
model.save(output)
"""
AUTOROUND = f"""{WINDOWS}
from auto_round import AutoRound
data = [{{"input_ids": w[None], "attention_mask": None}} for w in windows]
settings = dict(bits=3, group_size=64, sym=True, iters=50, batch_size=2, nsamples=32, seqlen=512, device_map="cpu")
AutoRound(source, dataset=data, **settings).quantize_and_save(output, format="auto_round")
"""
FUSED = {"input_linear.weight": ("gate_proj", "up_proj"), "output_linear.weight": ("down_proj",)}


def split_experts(source: Path, copy: Path) -> Path:
    """AutoRound's model-free mode skips a third of the release's fused experts, so it gets a copy without any."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    for ending, projections in FUSED.items():
        for name in [name for name in tensors if name.endswith(ending)]:
            for number, expert in enumerate(tensors.pop(name)):
                for projection, matrix in zip(projections, expert.chunk(len(projections)), strict=True):
                    tensors[name.replace(ending, f"experts.{number}.{projection}.weight")] = matrix.clone()
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def packed_modules(folder: Path) -> set[tuple]:
    """The shapes of codes and scales, which also tell each module's width and group size."""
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
