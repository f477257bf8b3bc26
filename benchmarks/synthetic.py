"""Large checkpoints with random weights."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

from measure import SMOLLM2, download

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.real_headers import write_sparse


def write_random(folder: Path, config: dict, table: dict) -> int:
    """`table` has each tensor's dtype and shape. Returns the size of the weights."""
    write_sparse(folder, config, table)
    rng = np.random.default_rng(0)
    noise = (rng.normal(0, 0.02, 1 << 23).astype(np.float32).view(np.uint32) >> 16).astype("<u2")
    shards = sorted(folder.glob("*.safetensors"))
    for shard in shards:
        with shard.open("r+b") as file:
            start, size = file.seek(8 + int.from_bytes(file.read(8), "little")), shard.stat().st_size
            for offset in range(start, size, noise.nbytes // 2):
                # From another place each time, or the Hub would take equal shards for one.
                part = noise[rng.integers(len(noise) // 2) :][: len(noise) // 2]
                file.write(part.data.cast("B")[: size - offset])
    return sum(shard.stat().st_size for shard in shards)


def write_llama(folder: Path, layers: int, hidden: int = 2048) -> int:
    """With SmolLM2's tokenizer. A layer has 13 × hidden² weights."""
    shutil.copytree(download(SMOLLM2), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": layers}
    config |= {"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 64}
    layer = {f"self_attn.{letter}_proj": (hidden, hidden) for letter in "qkvo"}
    layer |= {f"mlp.{name}_proj": (3 * hidden, hidden) for name in ("gate", "up")}
    layer |= {
        "mlp.down_proj": (hidden, 3 * hidden),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {f"layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    return write_random(folder, config, {f"model.{name}.weight": ("BF16", shapes[name]) for name in sorted(shapes)})
