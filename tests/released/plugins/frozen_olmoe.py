"""OLMoE for hubquant: Llama with norms on its queries and keys, and a mixture of experts."""

from hubquant.plugin import Linear, Role, hookimpl
from hubquant_llama import Llama, experts

HUBQUANT_API = 1


class Olmoe(Llama):
    model_types = ("olmoe",)
    runtimes = {"mlx-lm": ()}
    defaults = {**Llama.defaults, "rms_norm_eps": 1e-5}
    mlx_assumes = {"clip_qkv": None}

    def attention(self, config, prefix, layer):
        yield from super().attention(config, prefix, layer)
        yield self.norm(f"{prefix}.self_attn.q_norm", config["num_attention_heads"] * config["head_dim"])
        yield self.norm(f"{prefix}.self_attn.k_norm", config["num_key_value_heads"] * config["head_dim"])

    def feed_forward(self, config, prefix, layer):
        count, hidden = config["num_experts"], config["hidden_size"]
        yield Linear(f"{prefix}.mlp.gate", Role.ROUTER, (count, hidden))
        yield from experts(f"{prefix}.mlp", count, hidden, config["intermediate_size"])


@hookimpl
def hubquant_architectures():
    return [Olmoe()]
