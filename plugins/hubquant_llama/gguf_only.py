"""Dense families close to Llama that are described only for GGUF. For the other formats, they are derived.

Each family is an architecture, which lists its tensors, and then its binding, which has llama.cpp's names and keys.
A binding extends `NeoxGguf` also if the source already pairs neighbouring rows, because no rows are then reordered.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from hubquant.plugin import Checkpoint, Entry, Kept, Role
from hubquant_llama import rope
from hubquant_llama.blocks import Config, fused_mlp, ungated_mlp
from hubquant_llama.dense import Llama, PostNormLlama
from hubquant_llama.llama_gguf import LlamaGguf, NeoxGguf, Olmo3Gguf

_LARGE_MODEL_LAYERS = 64  # llama.cpp recognizes Command R+ and EXAONE 4 32B by their number of layers.


class GgufOnly(Llama):
    """The base class of the families in this file."""

    formats = ("gguf",)
    runtimes: Mapping[str, tuple[str, ...]] = {}

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        if "use_bias" in self.defaults:  # These families have one key for all biases.
            config["attention_bias"] = config["mlp_bias"] = config["use_bias"]
        return config


class LayerNormGguf(NeoxGguf):
    """A family that has LayerNorm in place of RMSNorm. llama.cpp reads its epsilon from another key."""

    def keys(self, config: Config) -> dict[str, Any]:
        keys = super().keys(config)
        keys["attention.layer_norm_epsilon"] = keys.pop("attention.layer_norm_rms_epsilon")
        return keys


class Gemma1(GgufOnly):
    """Gemma 1 and CodeGemma."""

    model_types = ("gemma",)
    defaults = {**Llama.defaults, "head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True}

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        is_misnamed = config.get("hidden_act") == "gelu"  # The releases state this, and transformers corrects it.
        return config | {"hidden_act": "gelu_pytorch_tanh"} if is_misnamed else config


class Gemma1Gguf(NeoxGguf):
    llama_cpp_name = "gemma"
    assumes = {**NeoxGguf.assumes, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}
    shifts_norms = True


class SeedOss(GgufOnly):
    """Seed-OSS, which has a separate key for the bias of `o_proj`."""

    model_types = ("seed_oss",)
    defaults = {**Llama.defaults, "attention_bias": True, "head_dim": 128, "max_position_embeddings": 524288}

    def has_bias(self, config: Config, letter: str) -> bool:
        return bool(config.get("attention_out_bias") if letter == "o" else config["attention_bias"])


class SeedOssGguf(NeoxGguf):
    llama_cpp_name = "seed_oss"
    assumes = {"attention_out_bias": False, "mlp_bias": False}
    layer_names = {**LlamaGguf.layer_names, "post_attention_layernorm": "post_attention_norm"}


class Ernie45(GgufOnly):
    """The dense ERNIE 4.5."""

    model_types = ("ernie4_5",)
    defaults = {
        **Llama.defaults,
        "rope_theta": 5e5,
        "rms_norm_eps": 1e-5,
        "head_dim": 128,
        "use_bias": False,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    }


class Ernie45Gguf(NeoxGguf):
    llama_cpp_name = "ernie4_5"
    assumes = {"use_bias": False}


class Hunyuan(GgufOnly):
    """The dense Hunyuan, with a norm on each head's queries and keys."""

    model_types = ("hunyuan_v1_dense",)
    defaults = {**Llama.defaults, "rms_norm_eps": 1e-5}

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().attention(config, prefix, layer)
        yield from self.qk_norms_per_head(config, prefix, ("query_layernorm", "key_layernorm"))


class HunyuanGguf(NeoxGguf):
    llama_cpp_name = "hunyuan-dense"
    layer_names = {
        **LlamaGguf.layer_names,
        "self_attn.query_layernorm": "attn_q_norm",
        "self_attn.key_layernorm": "attn_k_norm",
    }

    def rope_keys(self, config: Config) -> dict[str, Any]:
        """Fold `alpha` into the base. The releases call this fixed stretching of the frequencies `dynamic`."""
        scaling, head_dim = config.get("rope_scaling") or {}, config["head_dim"]
        alpha = scaling.get("alpha") if rope.rope_type(scaling) == "dynamic" else None
        base = config["rope_theta"] * (alpha or 1) ** (head_dim / (head_dim - 2))
        return super().rope_keys(config) | {"rope.freq_base": float(base)}


class Glm4(GgufOnly):
    """The dense GLM-4 of April 2025, and GLM-Z1: norms before and after each block, and one matrix for gate and up."""

    model_types = ("glm4",)
    defaults = {
        **Llama.defaults,
        "rms_norm_eps": 1.5625e-7,
        "attention_bias": True,
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "max_position_embeddings": 131072,
    }

    def has_bias(self, config: Config, letter: str) -> bool:
        return config["attention_bias"] and letter != "o"

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().attention(config, prefix, layer)
        yield self.norm(f"{prefix}.post_self_attn_layernorm", config["hidden_size"])

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from fused_mlp(f"{prefix}.mlp", Role.FEED_FORWARD, config["hidden_size"], config["intermediate_size"])
        yield self.norm(f"{prefix}.post_mlp_layernorm", config["hidden_size"])


class Glm4Gguf(NeoxGguf):
    llama_cpp_name = "glm4"
    assumes: ClassVar[Config] = {}
    rotates_a_part = True
    layer_names = {
        **LlamaGguf.layer_names,
        "post_self_attn_layernorm": "post_attention_norm",
        "mlp.gate_up_proj": "ffn_up",
        "post_mlp_layernorm": "post_ffw_norm",
    }


class Olmo2(GgufOnly, PostNormLlama):
    """OLMo 2, which is Olmo 3 without a sliding window."""

    model_types: tuple[str, ...] = ("olmo2",)
    defaults: Config = {**Llama.defaults, "rms_norm_eps": 1e-5}


class Olmo2Gguf(NeoxGguf):
    llama_cpp_name = "olmo2"
    assumes: ClassVar[Config] = Olmo3Gguf.assumes
    heads_span_hidden = True
    layer_names = Olmo3Gguf.layer_names


class Exaone4(Olmo2):
    """EXAONE 4: OLMo 2 with a norm on each head's queries and keys."""

    model_types = ("exaone4",)

    def qk_norms(self, config: Config, prefix: str) -> Iterator[Entry]:
        return self.qk_norms_per_head(config, prefix)


class Exaone4Gguf(Olmo2Gguf):
    llama_cpp_name = "exaone4"
    assumes = NeoxGguf.assumes
    rope_types = (*NeoxGguf.rope_types, "llama3")
    follows_window = True

    def keys(self, config: Config) -> dict[str, Any]:
        window, layers = config.get("sliding_window", 4096), config["num_hidden_layers"]
        if bool(window) != (layers == _LARGE_MODEL_LAYERS):
            raise self.refusal(config, f"sliding_window to {window} in a model of {layers} layers")
        return super().keys(config) | (self.window_keys({**config, "sliding_window": window}, 4) if window else {})


class Cohere(GgufOnly):
    """Command R and Aya: attention and the feed-forward block read one norm, and run side by side."""

    model_types: tuple[str, ...] = ("cohere",)
    defaults: Config = {
        **Llama.defaults,
        "rope_theta": 5e5,
        "layer_norm_eps": 1e-5,
        "logit_scale": 0.0625,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield self.norm(f"{prefix}.input_layernorm", config["hidden_size"])
        yield from self.attention(config, prefix, layer)
        if config.get("use_qk_norm") and config["model_type"] == "cohere":
            yield Kept(f"{prefix}.self_attn.q_norm.weight", (config["num_attention_heads"], config["head_dim"]))
            yield Kept(f"{prefix}.self_attn.k_norm.weight", (config["num_key_value_heads"], config["head_dim"]))
        yield from self.feed_forward(config, prefix, layer)


class CohereGguf(LayerNormGguf):
    llama_cpp_name = "command-r"
    assumes = {**NeoxGguf.assumes, "tie_word_embeddings": True}
    heads_span_hidden = True
    epsilon_key = "layer_norm_eps"

    def keys(self, config: Config) -> dict[str, Any]:
        has_norms, layers = bool(config.get("use_qk_norm")), config["num_hidden_layers"]
        if config["model_type"] == "cohere" and has_norms != (layers >= _LARGE_MODEL_LAYERS):
            raise self.refusal(config, f"use_qk_norm to {has_norms} in a model of {layers} layers")
        return super().keys(config) | {"logit_scale": float(config["logit_scale"])}


class Cohere2(Cohere):
    """Command R7B and Command A: three layers of four have a sliding window, and only those have RoPE."""

    model_types = ("cohere2",)
    defaults = {**Cohere.defaults, "rope_theta": 1e4}
    unwritten_defaults = {"sliding_window": 4096}


class Cohere2Gguf(CohereGguf):
    llama_cpp_name = "cohere2"
    rope_types = ()
    follows_window = True

    def keys(self, config: Config) -> dict[str, Any]:
        if not config["sliding_window"]:
            raise self.refusal(config, "sliding_window to null")
        return super().keys(config) | self.window_keys(config, 4)


class Nemotron(GgufOnly):
    """Nemotron-4 and Minitron: norms with biases, and a feed-forward block without a gate."""

    model_types: tuple[str, ...] = ("nemotron",)
    defaults: Config = {
        **Llama.defaults,
        "norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "max_position_embeddings": 4096,
    }
    up_and_down = ("up_proj", "down_proj")

    def text(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        for entry in super().text(checkpoint):
            yield entry
            if isinstance(entry, Kept) and entry.name.endswith("norm.weight"):
                yield Kept(entry.name.removesuffix("weight") + "bias", entry.shape)

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        sizes = config["hidden_size"], config["intermediate_size"]
        return ungated_mlp(f"{prefix}.mlp", Role.FEED_FORWARD, *sizes, names=self.up_and_down, bias=config["mlp_bias"])


class NemotronGguf(LayerNormGguf):
    llama_cpp_name = "nemotron"
    assumes = {**NeoxGguf.assumes, "hidden_act": "relu2", "tie_word_embeddings": False}
    heads_span_hidden = rotates_a_part = shifts_norms = True
    epsilon_key = "norm_eps"


class Starcoder2(Nemotron):
    """StarCoder2, which has Nemotron's layout under other names."""

    model_types = ("starcoder2",)
    defaults = {
        **Llama.defaults,
        "norm_epsilon": 1e-5,
        "use_bias": True,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
    }
    up_and_down = ("c_fc", "c_proj")


class Starcoder2Gguf(LayerNormGguf):
    llama_cpp_name = "starcoder2"
    assumes = {"hidden_act": "gelu_pytorch_tanh", "use_bias": True}
    heads_span_hidden = True
    epsilon_key = "norm_epsilon"
    layer_names = {**LlamaGguf.layer_names, "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}


GGUF_BINDINGS: Mapping[type[Llama], type[LlamaGguf]] = {
    Cohere: CohereGguf,
    Cohere2: Cohere2Gguf,
    Ernie45: Ernie45Gguf,
    Exaone4: Exaone4Gguf,
    Gemma1: Gemma1Gguf,
    Glm4: Glm4Gguf,
    Hunyuan: HunyuanGguf,
    Nemotron: NemotronGguf,
    Olmo2: Olmo2Gguf,
    SeedOss: SeedOssGguf,
    Starcoder2: Starcoder2Gguf,
}
