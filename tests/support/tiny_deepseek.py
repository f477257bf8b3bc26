"""Tiny random checkpoints in the names and storage of DeepSeek's releases. ml_dtypes does their rounding."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
import torch
from safetensors.torch import save_file

from support.tiny_deepseek_layouts import layout, stored_as, tiny_config

MAIN_SHARD, DRAFTER_SHARD = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
ELEMENTS = {8: ml_dtypes.float8_e4m3fn, 4: ml_dtypes.float4_e2m1fn}


def write_deepseek(folder, release, *, decoded=None, **overrides):
    """Write a checkpoint and return its folder. With a `decoded` dtype, it holds the same values without scales."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config, rng = tiny_config(release, **overrides), np.random.default_rng(0)
    tensors = {}
    for name, (storage, shape) in layout(config).items():
        if storage == "I64":
            order = rng.random((shape[0], config["n_routed_experts"])).argsort()
            tensors[name] = torch.from_numpy(order[:, : shape[1]].copy())
        elif not storage.startswith("FP"):
            tensors[name] = torch.from_numpy(_random(name, shape, rng))
            tensors[name] = tensors[name].bfloat16() if storage == "BF16" else tensors[name]
        else:
            _, (scale_name, (scale_dtype, _)) = stored_as(config, name, storage, shape).items()
            tile = config["quantization_config"]["weight_block_size"] if storage == "FP8" else (1, 32)
            codes, scales, values = encode(_random(name, shape, rng), int(storage[2]), tile, scale_dtype)
            tensors |= {name: values.to(decoded)} if decoded else {name: codes, scale_name: scales}
    if decoded:
        del config["quantization_config"]
    shard_of = {name: DRAFTER_SHARD if name.startswith("mtp.") else MAIN_SHARD for name in tensors}
    write_shards(folder, tensors, shard_of)
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder)
    return folder


def write_shards(folder, tensors, shard_of):
    for stale in folder.glob("*.safetensors"):
        stale.unlink()
    for file in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))


def encode(weights, bits, tile, scale_dtype):
    """Torch tensors of the codes, a scale for each tile of the last two axes, and the values that they stand for."""
    (rows, columns), element = weights.shape[-2:], ELEMENTS[bits]
    peaks = np.maximum.reduceat(np.abs(weights), np.arange(0, rows, tile[0]), axis=-2)
    peaks = np.maximum.reduceat(peaks, np.arange(0, columns, tile[1]), axis=-1)
    # Room to spare that differs between neighbours, so that the wrong tile's scale cannot give the right values.
    scales = peaks / float(ml_dtypes.finfo(element).max) * 1.01
    if bits == 8:
        scales = scales * 2.0 ** (np.indices(scales.shape).sum(axis=0) % 3)
    if scale_dtype == "F8_E8M0":
        exact = np.exp2(np.ceil(np.log2(scales))).astype(ml_dtypes.float8_e8m0fnu)
        stored, scales = torch.from_numpy(exact.view(np.uint8)).view(torch.float8_e8m0fnu), exact.astype(np.float32)
    else:
        stored = torch.from_numpy(scales).to({"F32": torch.float32, "BF16": torch.bfloat16}[scale_dtype])
        scales = stored.float().numpy()
    spread = scales.repeat(tile[0], axis=-2).repeat(tile[1], axis=-1)[..., :rows, :columns]
    elements = (weights / spread).astype(element)
    codes = elements.view(np.uint8)
    codes = torch.from_numpy(codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4)
    values = torch.from_numpy(elements.astype(np.float32) * spread)
    return codes.view(torch.float8_e4m3fn if bits == 8 else torch.int8), stored, values


def _random(name, shape, rng):
    values = rng.standard_normal(shape, dtype=np.float32)
    if len(shape) == 1:
        return 0.1 * values + ("norm" in name or name.endswith("_scale"))
    if name.endswith(("embed.weight", "embed_tokens.weight", "_weight")):
        return values
    # Quiet blocks, or a small error would send a random model's tokens to other experts.
    return values * shape[1] ** -0.5 * (0.2 if name.endswith(("wo_b.weight", "w2.weight")) else 1)


def _write_tokenizer(folder):
    special = ["<bos>", "<eos>", "<pad>", "<noise>", "<image>"]
    tokens = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *(f"filler{n}" for n in range(59))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
