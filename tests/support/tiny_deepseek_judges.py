"""What the judges of other families lack for DeepSeek: V3's split attention in transformers, and draft logits."""

import shutil

import mlx.core as mx
import numpy as np
import torch
import transformers

from support.judges import MIN_CORRELATION
from support.outputs import edit_json, read_json


def dense_arrays(folder):
    """Every array of an MLX folder, with its packed modules expanded to float32 by MLX."""
    arrays = {name: array for file in folder.glob("*.safetensors") for name, array in mx.load(str(file)).items()}
    for module, scheme in read_json(folder / "config.json").get("quantization", {}).items():
        if isinstance(scheme, dict):
            parts = [arrays.pop(f"{module}.{kind}") for kind in ("scales", "biases") if f"{module}.{kind}" in arrays]
            parts = [part.astype(mx.float32) for part in parts] if scheme["mode"] == "affine" else parts
            arrays[f"{module}.weight"] = mx.dequantize(arrays[f"{module}.weight"], *parts, dtype=mx.float32, **scheme)
    return arrays


def dense_copy(folder, copy):
    """The same model in float modules, which sum in another order than packed ones do."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors*", "mtp"))
    mx.save_safetensors(str(copy / "model.safetensors"), dense_arrays(folder), {"format": "mlx"})
    edit_json(copy / "config.json", lambda config: [config.pop("quantization"), config.pop("quantization_config")])
    return copy


def v3_logits(source, tokens, mlx_folder=None):
    """The logits of the source in transformers. With `mlx_folder`, its packed modules take the place of their own."""
    options = {"dtype": torch.float32, "output_loading_info": True, "local_files_only": True}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(source, **options)
    assert not report["missing_keys"]
    with torch.no_grad():
        if mlx_folder:
            arrays, schemes = dense_arrays(mlx_folder), read_json(mlx_folder / "config.json")["quantization"]
            for module in (name for name, scheme in schemes.items() if isinstance(scheme, dict)):
                ours, theirs = torch.from_numpy(np.array(arrays[f"{module}.weight"])), _v3_weight(model, module)
                # Both sides will compute with ours, so only this shows that each matrix came from the right rows.
                assert (torch.cosine_similarity(ours.flatten(-2), theirs.flatten(-2), dim=-1) > MIN_CORRELATION).all()
                theirs.copy_(ours)
        return model.eval()(torch.tensor([list(tokens)]), use_cache=False).logits[0].float().numpy()


def _v3_weight(model, module):
    parent, _, leaf = module.rpartition(".")
    if leaf in ("embed_q", "unembed_out"):
        config = model.config
        heads = model.get_parameter(f"{parent}.kv_b_proj.weight").unflatten(0, (config.num_attention_heads, -1))
        return heads[:, : config.qk_nope_head_dim].mT if leaf == "embed_q" else heads[:, config.qk_nope_head_dim :]
    if not parent.endswith(".switch_mlp"):
        return model.get_parameter(f"{module}.weight")
    stack = model.get_submodule(parent.replace("switch_mlp", "experts"))
    return stack.down_proj if leaf == "down_proj" else stack.gate_up_proj.chunk(2, dim=1)[leaf == "up_proj"]


def load_with_drafter(model_folder, drafter_folder):
    from mlx_vlm.speculative.drafters import load_drafter
    from mlx_vlm.utils import load_model

    model, (drafter, kind) = load_model(model_folder), load_drafter(str(drafter_folder))
    for each in (model, drafter):
        each.set_dtype(mx.float32)  # MLX's processor backend cannot run float experts in bf16.
    return model, drafter, kind


def draft_logits(model_folder, drafter_folder):
    """A drafter's logits for fixed hidden states. Random drafts are seldom accepted, so text would show little."""
    model, drafter, kind = load_with_drafter(model_folder, drafter_folder)
    cache, sizes, key = drafter.reset(model), drafter.args, mx.random.key(0)
    tokens = mx.arange(5, 21).reshape(4, 4)
    if kind == "mtp":
        hidden = mx.random.normal((4, 4, sizes.hc_mult, sizes.hidden_size), key=key)
        state, _ = drafter._forward_hidden(drafter._input_embed(tokens), hidden, tokens, None)
        return np.array(drafter._lm_head_fn(state))
    hidden = mx.random.normal((4, 6, sizes.hidden_size * len(drafter.config.target_layer_ids)), key=key)
    logits = drafter._logits(drafter._hidden(tokens, hidden, cache))
    return np.array(drafter.markov_head.apply_step_logits(logits, tokens))


def greedy_tokens(model, **drafting):
    from mlx_vlm.generate import generate_step

    steps = generate_step(mx.array([[5, 6, 7, 8]]), model, None, None, max_tokens=5, temperature=0.0, **drafting)
    return [int(token) for token, _ in steps]
