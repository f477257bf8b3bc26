"""Decides whether a runtime's difference from transformers refuses a conversion or only warns.

A difference only warns if the family's official releases have the setting that causes it.
"""

from collections.abc import Iterable, Iterator

from hubquant.plugin import Difference
from hubquant_llama.blocks import Config

# The built-in families that extend Llama, by the `model_type` of the config or of its `text_config`.
BUILT_IN = (
    *("llama", "mistral", "mistral3", "ministral3", "mixtral", "olmo3", "phi3", "smollm3", "gpt_oss"),
    *("granite", "granitemoe", "granitemoehybrid", "lfm2", "lfm2_moe", "minimax_m2", "nemotron_h"),
    *("gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text"),
    *("deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
    *("cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "glm4", "hunyuan_v1_dense"),
    *("nemotron", "olmo2", "seed_oss", "starcoder2"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"),
    *(f"qwen3_{kind}{part}" for kind in ("5", "5_moe", "vl", "vl_moe") for part in ("", "_text")),
    *(f"{kind}{part}" for kind in ("qwen4", "qwen4_moe", "qwen4_exp") for part in ("", "_text")),
    *("glm5_next", "glm5_next_text", "mistral_large4", "mistral_large4_text", "lfm3", "idefics3", "smolvlm"),
)
# Settings that a runtime does not follow, with the families whose releases have them.
_RELEASED_WITH = {
    # Mistral 7B v0.1, Phi-3 with 4k tokens, and every Gemma 2. StarCoder2's releases have a window too. It is not
    # listed, so that GGUF refuses the family just as MLX does, where the family is derived.
    "sliding_window": ("mistral", "phi3", "gemma2"),
    "truncate": ("gpt_oss",),
    "short_factor": ("phi3",),
    "beta_fast": ("kimi_k2", "kimi_k25", "ministral3"),  # Devstral 2 123B and Mistral Medium are `ministral3`.
    "topk_group": ("deepseek_v3", "deepseek_v32"),
}


def difference(config: Config, note: str, setting: str = "") -> str:
    """Return `note` as a `Difference`, which refuses the conversion, or as a plain string, which only warns.

    The note stays plain if the family was released with `setting`. It also stays plain for another plugin's family,
    whose releases and runtime code are not known here.
    """
    family = config.get("model_type")  # A `text_config` may have none.
    only_warns = family in _RELEASED_WITH.get(setting, ()) or family not in (*BUILT_IN, None)
    return note if only_warns else Difference(note)


def for_mlx_vlm(notes: Iterable[str]) -> Iterator[str]:
    """Reword notes on mlx-lm for a family that only mlx-vlm runs. A `Difference` stays a `Difference`."""
    return (type(note)(note.replace("mlx-lm", "mlx-vlm")) for note in notes)
