"""Peak memory of calibration as depth, or the number of samples, grows tenfold. The weights are random.

python benchmarks/calibration_memory.py [imatrix|gptq|autoround]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from measure import HUBQUANT, SMOLLM2, download, run

HIDDEN, INNER = 1024, 3072
SHAPES = {
    **{f"self_attn.{letter}_proj": (HIDDEN, HIDDEN) for letter in "qkvo"},
    **{"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)},
}


def write_model(folder: Path, layers: int) -> float:
    """A Llama with SmolLM2's tokenizer and a shard for each layer. Returns its size in GB."""
    shutil.copytree(download(SMOLLM2), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 16, "num_key_value_heads": 16}))
    layer = {name: (torch.randn(shape) * 0.01).bfloat16() for name, shape in SHAPES.items()}
    layer |= {f"{name}_layernorm": torch.ones(HIDDEN).bfloat16() for name in ("input", "post_attention")}
    for number in range(layers):
        tensors = {f"model.layers.{number}.{name}.weight": tensor for name, tensor in layer.items()}
        save_file(tensors, folder / f"model-{number}.safetensors")
    ends = {
        "model.embed_tokens.weight": torch.randn(config["vocab_size"], HIDDEN),
        "model.norm.weight": torch.ones(HIDDEN),
    }
    save_file({name: tensor.bfloat16() for name, tensor in ends.items()}, folder / "model-ends.safetensors")
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e9


if __name__ == "__main__":
    for layers, samples in ((15, 4), (150, 4), (15, 40)):
        with tempfile.TemporaryDirectory() as scratch:
            size = write_model(source := Path(scratch) / "source", layers)
            flags = ["--method", sys.argv[1] if sys.argv[1:] else "gptq", "--samples", samples, "--max-memory", "2GB"]
            result = run([HUBQUANT, "convert", source, "-o", Path(scratch) / "output", *flags])
            print(f"{layers} layers ({size:.1f} GB), {samples} samples: {result}", flush=True)
