"""DeepSeek V4.1: V4 with engram tables, keys that layers share, and a vision tower."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Entry, InputError, Kept, Linear, Role
from hubquant_deepseek.v4 import DeepSeekV4
from hubquant_llama import Config


class DeepSeekV41(DeepSeekV4):
    model_types = ("deepseek_v41",)
    runtimes = {"mlx-vlm": ()}  # transformers does not know V4.1.
    mlx_renames: Mapping[str, str] = {}

    def text(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        # Not part of the tower, because mlx-vlm loads a model without a tower but not one without these.
        for marker in ("start", "end", "newline"):
            yield Kept(f"image_{marker}", (checkpoint.text_config["hidden_size"],))
        yield from super().text(checkpoint)

    def head(self, shape: tuple[int, int]) -> Entry:
        return Kept("head.weight", shape)  # mlx-vlm has no quantized form of it.

    def layer(self, config: Config, prefix: str, layer: int | None) -> Iterator[Entry]:
        if layer in config["engram_layer_ids"]:
            yield from _engram(config, f"{prefix}.engram", config["engram_layer_ids"].index(layer))
        yield from super().layer(config, prefix, layer)

    def ending(self, config: Config, prefix: str) -> Iterator[Kept]:
        yield Kept(f"{prefix}norm.weight", (config["hidden_size"],))

    def compression(self, config: Config, block: str, layer: int) -> Iterator[Entry]:
        hidden, width, index_width = config["hidden_size"], config["head_dim"], config["index_head_dim"]
        makes_keys = layer in config["kv_source_layer_ids"]  # The layers after it use them too.
        if makes_keys:
            yield Linear(f"{block}.compressor.wkv", Role.ATTENTION, (width, hidden))
            if config["compress_ratios"][layer] > 1:
                yield Linear(f"{block}.compressor.wgate", Role.GATE, (width, hidden))
            yield Kept(f"{block}.compressor.norm.weight", (width,))
        if layer in config["index_source_layer_ids"]:
            yield from self.index_queries(config, f"{block}.indexer")
            if makes_keys:
                yield Linear(f"{block}.indexer.wk", Role.INDEXER, (index_width, width))
                yield Kept(f"{block}.indexer.k_norm.weight", (index_width,))

    def routing(self, config: Config, gate: str, layer: int | None) -> Iterator[Entry]:
        for bias in ("bias", "bias_vl"):  # For text tokens, and for those of images.
            yield Kept(f"{gate}.{bias}", (config["n_routed_experts"],), precise=True)

    def vision(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        if config := checkpoint.config.get("vision_config"):
            yield from _tower(config, checkpoint.text_config["hidden_size"])

    def has_dspark(self, checkpoint: Checkpoint) -> bool:
        return True

    def place_in_model(self, name: str) -> str:
        if name.startswith(("vision.", "aligner.", "image_")):
            return name
        return f"language_model.{'embed_tokens' if name == 'embed' else name}"

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        can_hash = "tokenizer.json" in checkpoint.files or "engram_token_map.json" in checkpoint.files
        if checkpoint.text_config["engram_layer_ids"] and not can_hash:
            raise InputError(
                "The source has no tokenizer.json (or engram_token_map.json), without which mlx-vlm silently skips "
                "the engram tables and gives wrong logits. Copy it from the model's repo."
            )
        return super().mlx_config(checkpoint)


def _engram(config: Config, name: str, number: int) -> Iterator[Entry]:
    hidden, streams, width = config["hidden_size"], config["hc_mult"], config["engram_head_dim"]
    lookups = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"]
    yield Linear(f"{name}.embed", Role.TABLE, (config["engram_num_embeddings"][number], width))
    yield Linear(f"{name}.wkv", Role.PROJECTION, ((streams + 1) * hidden, lookups * width))
    yield Kept(f"{name}.q_weight", (streams, hidden))
    yield Kept(f"{name}.k_weight", (streams, hidden))


def _tower(config: Config, text_width: int) -> Iterator[Entry]:
    def with_bias(name: str, outputs: int, inputs: int) -> Iterator[Entry]:
        yield Kept(f"{name}.weight", (outputs, inputs))
        yield Kept(f"{name}.bias", (outputs,))

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    yield from with_bias("vision.patch_embed.proj", hidden, 3 * config["patch_size"] ** 2)
    for number in range(config["num_hidden_layers"]):
        block = f"vision.blocks.{number}"
        yield Kept(f"{block}.norm1.weight", (hidden,))
        yield from with_bias(f"{block}.attn.wqkv", 3 * hidden, hidden)
        yield from with_bias(f"{block}.attn.wo", hidden, hidden)
        yield Kept(f"{block}.norm2.weight", (hidden,))
        yield Kept(f"{block}.mlp.w1.weight", (2 * inner, hidden))
        yield Kept(f"{block}.mlp.w2.weight", (hidden, inner))
    yield Kept("vision.norm.weight", (hidden,))
    yield from with_bias("aligner.w1", text_width, hidden * config["downsample_ratio"] ** 2)
    yield from with_bias("aligner.w2", text_width, text_width)
