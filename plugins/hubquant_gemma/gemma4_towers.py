"""Gemma 4's vision tower and audio tower, which stay float."""

from collections.abc import Iterator

from hubquant.plugin import Checkpoint, Entry, Kept
from hubquant_llama import Config

_VISION, _AUDIO = "model.vision_tower", "model.audio_tower"
# The defaults of `vision_config` and `audio_config`, on which transformers and mlx-vlm agree.
VISION_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "patch_size": 16,
    "position_embedding_size": 10240,
    "use_clipped_linears": False,
    "standardize": False,
}
_AUDIO_DEFAULTS = {
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "subsampling_conv_channels": (128, 32),
    "conv_kernel_size": 5,
    "output_proj_dims": 1536,
    "use_clipped_linears": True,
}
_CLIP_LIMITS = ("input_min", "input_max", "output_min", "output_max")


def are_stored(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint has either tower."""
    return any(
        f"model.embed_{sense}.embedding_projection.weight" in checkpoint.tensors for sense in ("vision", "audio")
    )


def entries(config: Config, text_hidden: int) -> Iterator[Entry]:
    """Yield each tower that the model's `config` has, with the tower's projection into the text model."""
    if config.get("vision_config") is not None:
        vision = {**VISION_DEFAULTS, **config["vision_config"]}
        yield from _vision(vision)
        yield Kept("model.embed_vision.embedding_projection.weight", (text_hidden, vision["hidden_size"]))
    if config.get("audio_config") is not None:
        audio = {**_AUDIO_DEFAULTS, **config["audio_config"]}
        yield from _audio(audio)
        yield Kept("model.embed_audio.embedding_projection.weight", (text_hidden, audio["output_proj_dims"]))


def _clipped(config: Config, name: str, outputs: int, inputs: int) -> Iterator[Entry]:
    """Yield a matrix, and the limits of its inputs and outputs if the tower clips them."""
    yield Kept(f"{name}.linear.weight", (outputs, inputs))
    if config["use_clipped_linears"]:
        yield from (Kept(f"{name}.{limit}", ()) for limit in _CLIP_LIMITS)


def _norms(block: str, size: int, *names: str) -> Iterator[Entry]:
    return (Kept(f"{block}.{name}.weight", (size,)) for name in names)


def _vision(config: Config) -> Iterator[Entry]:
    """Yield the vision tower. `config` is the `vision_config`."""
    hidden, inner, head_dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    query_rows, kv_rows = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    yield Kept(f"{_VISION}.patch_embedder.input_proj.weight", (hidden, 3 * config["patch_size"] ** 2))
    yield Kept(f"{_VISION}.patch_embedder.position_embedding_table", (2, config["position_embedding_size"], hidden))
    matrices = {
        "self_attn.q_proj": (query_rows, hidden),
        "self_attn.k_proj": (kv_rows, hidden),
        "self_attn.v_proj": (kv_rows, hidden),
        "self_attn.o_proj": (hidden, query_rows),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    for number in range(config["num_hidden_layers"]):
        layer = f"{_VISION}.encoder.layers.{number}"
        for name, shape in matrices.items():
            yield from _clipped(config, f"{layer}.{name}", *shape)
        yield from _norms(layer, head_dim, "self_attn.q_norm", "self_attn.k_norm")
        yield from _norms(layer, hidden, "input_layernorm", "post_attention_layernorm")
        yield from _norms(layer, hidden, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    if config["standardize"]:
        yield Kept(f"{_VISION}.std_bias", (hidden,))
        yield Kept(f"{_VISION}.std_scale", (hidden,))


def _audio(config: Config) -> Iterator[Entry]:
    """Yield the audio tower. `config` is the `audio_config`."""
    hidden, (first_channels, second_channels) = config["hidden_size"], config["subsampling_conv_channels"]
    stem = f"{_AUDIO}.subsample_conv_projection"
    for number, channels in enumerate(((first_channels, 1), (second_channels, first_channels))):
        yield Kept(f"{stem}.layer{number}.conv.weight", (*channels, 3, 3), mlx_axes=(0, 2, 3, 1))
        yield Kept(f"{stem}.layer{number}.norm.weight", channels[:1])
    yield Kept(f"{stem}.input_proj_linear.weight", (hidden, first_channels // 4 * second_channels))
    for number in range(config["num_hidden_layers"]):
        yield from _conformer(config, f"{_AUDIO}.layers.{number}")
    yield Kept(f"{_AUDIO}.output_proj.weight", (config["output_proj_dims"], hidden))
    yield Kept(f"{_AUDIO}.output_proj.bias", (config["output_proj_dims"],))


def _conformer(config: Config, layer: str) -> Iterator[Entry]:
    """Yield one conformer layer of the audio tower."""
    hidden = config["hidden_size"]
    for block in (f"{layer}.feed_forward1", f"{layer}.feed_forward2"):
        yield from _clipped(config, f"{block}.ffw_layer_1", 4 * hidden, hidden)
        yield from _clipped(config, f"{block}.ffw_layer_2", hidden, 4 * hidden)
        yield from _norms(block, hidden, "pre_layer_norm", "post_layer_norm")
    for projection in ("q_proj", "k_proj", "v_proj", "post"):
        yield from _clipped(config, f"{layer}.self_attn.{projection}", hidden, hidden)
    yield Kept(f"{layer}.self_attn.relative_k_proj.weight", (hidden, hidden))
    yield Kept(f"{layer}.self_attn.per_dim_scale", (hidden // config["num_attention_heads"],))
    yield from _clipped(config, f"{layer}.lconv1d.linear_start", 2 * hidden, hidden)
    yield Kept(f"{layer}.lconv1d.depthwise_conv1d.weight", (hidden, 1, config["conv_kernel_size"]), mlx_axes=(0, 2, 1))
    yield from _clipped(config, f"{layer}.lconv1d.linear_end", hidden, hidden)
    yield from _norms(layer, hidden, "lconv1d.pre_layer_norm", "lconv1d.conv_norm")
    yield from _norms(layer, hidden, "norm_pre_attn", "norm_post_attn", "norm_out")
