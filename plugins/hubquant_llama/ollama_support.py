"""What Ollama 0.24 makes of each built-in family's GGUF file, by llama.cpp's name for the architecture.

That version runs some families in an older llama.cpp, and others in an engine of its own, which reads other keys and
has one tokenizer for each family. From 0.30, Ollama runs them all in llama.cpp's server. For each family that has no
obstacle here, the tests compare Ollama with llama.cpp.
"""

import math
from collections.abc import Mapping
from typing import Any

from hubquant.plugin import OllamaSupport
from hubquant_llama import rope

_IN_LLAMA_CPP = (
    *("llama", "granite", "granitemoe", "granitehybrid", "qwen2", "qwen2moe", "smollm3", "olmo2", "gemma2", "phi3"),
    *("glm4moe", "minimax-m2", "deepseek2", "command-r", "cohere2", "ernie4_5", "exaone4", "gemma", "glm4"),
    *("hunyuan-dense", "nemotron", "seed_oss", "starcoder2"),
)
# The families of Ollama's own engine, each with the pre-tokenizer that the engine applies whatever the file says.
_IN_OWN_ENGINE = {
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe"), "qwen2"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "llama-bpe"),
    "mistral3": "tekken",
}
_WIDER_WINDOW = "its sliding window is one token too wide"
_OTHER_TOKENS = "it would cut text into other tokens"
_OTHER_ROPE = "it scales this model's RoPE differently"
_OBSTACLES = {
    **dict.fromkeys(("gemma3", "gemma4", "gpt-oss"), _WIDER_WINDOW),
    "glm-dsa": "it does not know this architecture",
}
_OWN_PROMPT = ("nemotron_h", "nemotron_h_moe")  # `ollama create` gives these a built-in prompt, whatever the Modelfile.


def ollama_support(family: str, keys: Mapping[str, Any], pre_tokenizer: str) -> OllamaSupport:
    """Judge a file by the family's keys, without their prefix. An empty `pre_tokenizer` cannot change any tokens."""
    if family in _OWN_PROMPT:
        return OllamaSupport(obstacle="it replaces this family's chat template with one of its own")
    if family in _IN_OWN_ENGINE:
        return _in_own_engine(family, keys, pre_tokenizer)
    if family in _IN_LLAMA_CPP or family in _OBSTACLES:
        obstacle = _OBSTACLES.get(family) or _obstacle_in_llama_cpp(family, keys, pre_tokenizer)
        return OllamaSupport(obstacle=obstacle, needs_later_version=bool(obstacle))
    return OllamaSupport()


def _obstacle_in_llama_cpp(family: str, keys: Mapping[str, Any], pre_tokenizer: str) -> str:
    if pre_tokenizer == "qwen35":
        return _OTHER_TOKENS
    if "attention.sliding_window_pattern" in keys:
        return "it assumes the family's usual pattern of sliding layers"
    if family == "deepseek2" and pre_tokenizer == "deepseek-v3":  # Only this tokenizer leads to Ollama's own engine.
        return "it scales this model's attention differently"
    return ""


def _in_own_engine(family: str, keys: Mapping[str, Any], pre_tokenizer: str) -> OllamaSupport:
    extra: dict[str, Any] = {}
    obstacle = _OTHER_ROPE if "rope.scaling.type" in keys else ""
    if family.startswith("qwen3vl"):
        extra["vision.block_count"] = 0  # The engine would look for a tower in this file, and panic.
    if family == "mistral3":
        extra, obstacle = _for_mistral3(keys)
    caveat = ""
    if (pre_tokenizer, _IN_OWN_ENGINE[family]) == ("qwen35", "qwen2"):  # The two differ only at combining marks.
        caveat = "it cuts words with combining marks, as in Hindi or Thai, into other tokens"
    elif pre_tokenizer not in ("", _IN_OWN_ENGINE[family]):
        obstacle = _OTHER_TOKENS
    return OllamaSupport(extra, obstacle, bool(obstacle), caveat)


def _for_mistral3(keys: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the engine's keys for YaRN's gain and the queries' scale, and an obstacle if no keys can express them."""
    extra = {}
    if "rope.scaling.original_context_length" in keys:  # The engine would then scale the queries by a beta of 0.1.
        extra["rope.scaling_beta"] = keys.get("attention.temperature_scale", 0.0)
    gain = keys.get("rope.scaling.attn_factor", 1)  # Relative to YaRN's usual gain.
    if math.isclose(gain, 1):
        return extra, ""
    if not math.isclose(gain * rope.yarn_gain(keys["rope.scaling.factor"], 1), 1):
        return extra, _OTHER_ROPE
    # With both mscales the engine applies no gain. From 0.30, Ollama copies the second to `yarn_log_multiplier` unless
    # that is given, and llama.cpp would then take the gain out twice. 0 is llama.cpp's value for "not given".
    cancelling = {"mscale": 1.0, "mscale_all_dim": 1.0, "yarn_log_multiplier": 0.0}
    return extra | {f"rope.scaling.{key}": value for key, value in cancelling.items()}, ""
