"""LFM2 MoE: LFM2 with a mixture of experts in all but its first layers."""

from collections.abc import Iterator

from hubquant.plugin import Checkpoint, Entry, Kept, Linear, Role
from hubquant_deepseek.bit_rules import MixtureBits
from hubquant_lfm.dense import GATE_UP_DOWN, Lfm2
from hubquant_llama import Config, experts

_SPELLED_OUT = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Lfm2Moe(MixtureBits, Lfm2):
    model_types = ("lfm2_moe",)
    runtimes = {"mlx-lm": (), "transformers": ()}  # GPTQModel looks for the experts under their old names.
    defaults: Config = {
        **Lfm2.defaults,
        **{"num_dense_layers": 2, "num_experts_per_tok": 4, "use_expert_bias": True, "norm_topk_prob": True},
    }

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        if layer < config["num_dense_layers"]:
            yield from super().feed_forward(config, prefix, layer)
            return
        block, count, hidden = f"{prefix}.feed_forward", config["num_experts"], config["hidden_size"]
        yield Linear(f"{block}.gate", Role.ROUTER, (count, hidden))
        if config["use_expert_bias"]:
            yield Kept(f"{block}.expert_bias", (count,), precise=True)
        yield from experts(block, count, hidden, config["moe_intermediate_size"], names=GATE_UP_DOWN)

    def inner_width(self, config: Config) -> int:
        return int(config["intermediate_size"])

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return _spelled_out(name) if ".experts." in name else name

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        return super().mlx_name(checkpoint, _spelled_out(name))


def _spelled_out(name: str) -> str:
    return ".".join(_SPELLED_OUT.get(word, word) for word in name.split("."))
