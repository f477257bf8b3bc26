"""The sizes of real releases, and a config.json for each.

A config is its family's tiny one with the release's sizes. Values that shape no tensor and no plan, such as the ids of
special tokens and RoPE's base, stay those of the tiny config.
"""

from support import tiny_configs, tiny_deepseek_layouts

QWEN = {
    "vocab_size": 248320,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    # The sections must add up to the rotated pairs of a head.
    "rope_parameters": tiny_configs.QWEN3_5["rope_parameters"] | {"mrope_section": [11, 11, 10]},
}
QWEN_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
}
QWEN_SMALL_TOWER = QWEN_TOWER | {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
QWEN_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8}
QWEN_SIZES = {
    "Qwen3.5-0.8B": {
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
        "vision_config": QWEN_SMALL_TOWER,
    },
    "Qwen3.5-9B": {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": False,
        "vision_config": QWEN_TOWER,
    },
    "Qwen3.5-35B-A3B": {
        **QWEN_EXPERTS,
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": False,
        "vision_config": QWEN_TOWER,
    },
    "Qwen3.5-122B-A10B": {
        **QWEN_EXPERTS,
        "num_hidden_layers": 48,
        "hidden_size": 3072,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 64,
        "tie_word_embeddings": False,
        "vision_config": QWEN_TOWER,
    },
}

DEEPSEEK = {"vocab_size": 129280, "qk_rope_head_dim": 64}
V3 = DEEPSEEK | {
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
FLASH = DEEPSEEK | {
    "num_experts_per_tok": 6,
    "num_attention_heads": 64,
    "head_dim": 512,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_head_dim": 128,
}
V4 = FLASH | {
    "num_hidden_layers": 43,
    "num_hash_layers": 3,
    "hidden_size": 4096,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "q_lora_rank": 1024,
    "index_n_heads": 64,
}
# A config lists a ratio for each layer, and then a zero for each stage of the drafter.
V4_RATIOS = [0, 0] + [4, 128] * 20 + [4]
V41_RATIOS = [0, 0] + [2] * 18 + [1] * 20
DSPARK = {"dspark_block_size": 5, "dspark_markov_rank": 256}
V41 = (FLASH | DSPARK) | {
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "moe_intermediate_size": 2304,
    "n_routed_experts": 384,
    "q_lora_rank": 1280,
    "index_n_heads": 32,
    "compress_ratios": [*V41_RATIOS, 0, 0, 0],
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "candidate_source_layer_id": 20,
    "engram_layer_ids": [1, 14],
    "engram_vocab_size": 16_000_000,
    "engram_num_embeddings": [384_006_168, 384_016_682],
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
}
V41_TOWER = {"num_hidden_layers": 32, "hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
DEEPSEEK_SIZES = {
    "DeepSeek-V3": V3,
    "DeepSeek-V4-Flash": V4 | {"compress_ratios": [*V4_RATIOS, 0]},
    "DeepSeek-V4-Flash-0731": {
        **V4,
        **DSPARK,
        "compress_ratios": [*V4_RATIOS, 0, 0, 0],
        "dspark_target_layer_ids": [40, 41, 42],
    },
    "DeepSeek-V4.1-Flash": V41,
}


def real_config(model_name):
    if model_name in QWEN_SIZES:
        sizes = QWEN | QWEN_SIZES[model_name]
        model_type = "qwen3_5_moe" if "num_experts" in sizes else "qwen3_5"
        return tiny_configs.tiny_config(model_type, "bfloat16", tied=None, overrides=sizes)
    config = tiny_deepseek_layouts.tiny_config(model_name.removeprefix("DeepSeek-"), **DEEPSEEK_SIZES[model_name])
    if "vision_config" in config:
        config["vision_config"] |= V41_TOWER
    return config
