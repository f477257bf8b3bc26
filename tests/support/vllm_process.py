"""The process behind `vllm_judge.Vllm`. It runs in vLLM's environment, and answers one line of JSON with another.

vLLM loads an output and its float source. The output's parameters are then decoded as vLLM's schemes lay them out, and
must be the source's. vLLM checks neither this nor, for a quantized model, that every parameter was loaded at all.
"""

import functools
import gc
import json
import os
import sys
import traceback

import torch
import vllm_without_gpu

# vLLM makes these itself if a checkpoint lacks them.
_OPTIONAL = (".q_scale", ".k_scale", ".v_scale", ".prob_scale", "_zero_point", "w13_bias", "w2_bias")
_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_TILE = 128
_UNLOADED = float("nan")


def judge(output, source, ranks, drafter, tolerance):
    """Return the `faults` of the output in vLLM, and the number of `packed` matrices that were compared."""
    expected = _source_parameters(source, ranks, drafter)
    try:
        model = _load(output, ranks, drafter)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return {"faults": [f"refused at {place.filename}:{place.lineno}: {error!r}"], "packed": 0}
    found, packed, faults = {}, 0, []
    for prefix, module in _modules(model):
        matrices, others = _decode(module)
        packed += len(matrices)
        found |= {f"{prefix}.{name}": values for name, values in (matrices | others).items()}
        if getattr(module, "disable_tp", False) and f"{prefix}.weight" in expected:
            # vLLM gives every rank the whole of some small matrices, but only in a quantized model.
            expected = expected | {f"{prefix}.weight": _source_parameters(source, 1, drafter)[f"{prefix}.weight"]}
        faults += (f"{prefix}.{name} differs within a fused matrix" for name in _unequal_scales(module))
    for name, values in found.items():
        if name not in expected and not name.endswith(_OPTIONAL) and values.isnan().any():
            faults.append(f"{name} was not loaded")
    has_towers = hasattr(model, "language_model")
    for name, wanted in expected.items():
        if name not in found:
            # A text-only output lacks the source's towers, but every output has its text model.
            faults += [f"{name} is missing"] if has_towers or name.startswith(("model.", "lm_head.")) else []
        elif not (error := _error(found[name], wanted)) <= tolerance:
            faults.append(f"{name} is off by {error:.2f}")
    return {"faults": faults, "packed": packed}


@functools.lru_cache(maxsize=12)
def _source_parameters(source, ranks, drafter):
    """Leave out what vLLM does not load even from the source, such as the embedding that a drafter borrows."""
    modules = _modules(_load(source, ranks, drafter))
    found = {f"{prefix}.{name}": values for prefix, module in modules for name, values in _decode(module)[1].items()}
    return {name: values for name, values in found.items() if values.nan_to_num().any()}


def _modules(model):
    return [(prefix.removeprefix("language_model."), module) for prefix, module in model.named_modules()]


def _load(folder, ranks, drafter):
    """Return vLLM's model as its weight loaders leave it, before a kernel repacks anything."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    vllm_without_gpu.become_last_rank(ranks)
    config = EngineArgs(
        model=folder,
        tensor_parallel_size=ranks,
        speculative_config={"method": "mtp", "num_speculative_tokens": 1} if drafter else None,
        distributed_executor_backend="mp",
        compilation_config={"custom_ops": ["none"]},
        enforce_eager=True,
        skip_tokenizer_init=True,
        use_tqdm_on_load=False,
        max_model_len=64,
        max_num_seqs=2,
    ).create_engine_config()
    settings = config.speculative_config.draft_model_config if drafter else config.model_config
    with set_current_vllm_config(config), set_default_torch_dtype(settings.dtype), torch.no_grad():
        model = initialize_model(config, model_config=settings)
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data.fill_(_UNLOADED)
        get_model_loader(config.load_config).load_weights(model, settings)
    return model


def _error(found, wanted):
    """Return the relative distance, which is NaN if something was not loaded. Padding does not count."""
    if found.ndim != wanted.ndim or any(have < need for have, need in zip(found.shape, wanted.shape, strict=True)):
        return float("inf")
    difference = found[tuple(map(slice, wanted.shape))] - wanted
    return float(difference.masked_fill(wanted.isnan(), 0).norm() / wanted.nan_to_num().norm())


def _decode(module):
    """Return a module's packed matrices under their float names, and its other parameters. All are in float32."""
    own = {name: each.data for name, each in module.named_parameters(recurse=False) if not each.is_meta}
    matrices = {}
    for lead in ("", "w13_", "w2_"):  # A linear module, or the two stacks of a layer's experts.
        if f"{lead}qweight" in own:
            decode, stored = _gptq_matrix, ("qweight", "scales", "qzeros", "g_idx", "weight")
        elif f"{lead}weight_scale" in own:
            decode, stored = _compressed_matrix, ("weight",)
        else:
            continue
        names = [name for name in own if name.startswith(tuple(lead + each for each in stored))]
        parts = {name.removeprefix(lead): own.pop(name) for name in names}
        matrices[f"{lead}weight"] = decode(parts, _inputs(module, lead))
    if getattr(getattr(module, "quant_method", None), "use_a16", False):  # Weight-only NVFP4 experts ignore these.
        own = {name: values for name, values in own.items() if not name.endswith("input_global_scale")}
    others = {name: values.float() for name, values in own.items() if values.is_floating_point()}
    for parameters in (matrices, others):
        if "w13_weight" in parameters:  # Some kernels pad the gate and up projections one by one.
            parameters["w13_weight"] = parameters["w13_weight"].unflatten(1, (module.moe_config.w13_num_shards, -1))
    return matrices, others


def _inputs(module, lead):
    if lead:
        return module.moe_config.hidden_dim if lead == "w13_" else module.moe_config.intermediate_size_per_partition
    sizes = (getattr(module, name, 0) for name in ("input_size_per_partition", "input_size", "embedding_dim"))
    return next(filter(None, sizes))


def _gptq_matrix(parts, inputs):
    codes, scales = parts["qweight"], parts["scales"].float()
    if codes.dtype == torch.int32:  # MoeWNA16 holds bytes, and has already transposed them.
        codes, scales = codes.mT, scales.mT
    return _scaled(_integers(codes, inputs), scales)


def _compressed_matrix(parts, inputs):
    codes, scales = parts.get("weight_packed", parts.get("weight")), parts["weight_scale"]
    if codes.dtype == torch.int32:
        codes = _integers(codes, inputs)
    elif codes.dtype == torch.uint8:
        codes = _E2M1[_bit_fields(codes, 4)]
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if (divisors := parts.get("weight_global_scale")) is not None:
        scales = scales / _by_matrix(divisors, codes.ndim == 3)[..., :1, None]
    if scales.shape[-2] < codes.shape[-2]:
        scales = scales.repeat_interleave(_TILE, -2)[..., : codes.shape[-2], :]
    return _scaled(codes.float(), scales)


def _unequal_scales(module):
    """Yield the per-tensor scales that differ between the parts of a fused matrix. vLLM keeps one of them for all."""
    for name, scales in module.named_parameters(recurse=False):
        if name.endswith(("global_scale", "input_scale")):
            scales = _by_matrix(scales.data, name.startswith(("w13_", "w2_"))).nan_to_num()
            if (scales != scales[..., :1]).any():
                yield name


def _by_matrix(scales, are_experts):
    return scales.reshape(len(scales), -1) if are_experts else scales.flatten()


def _scaled(codes, scales):
    """Return an empty matrix, which is a fault, if the scales do not divide the inputs into whole groups."""
    width = codes.shape[-1] // max(1, scales.shape[-1])
    if width % 16 or width * scales.shape[-1] != codes.shape[-1]:
        return codes[..., :0]
    return codes * scales.repeat_interleave(width, -1)


def _integers(words, inputs):
    bits = words.shape[-1] * words.element_size() * 8 // inputs
    return _bit_fields(words, bits).float() - 2 ** (bits - 1)


def _bit_fields(words, bits):
    """Read each row as one little-endian stream of fields."""
    octets = torch.nn.functional.pad(words.contiguous().view(torch.uint8), (0, 1)).int()
    starts = torch.arange((octets.shape[-1] - 1) * 8 // bits) * bits
    pairs = octets[..., starts // 8] | octets[..., starts // 8 + 1] << 8
    return (pairs >> starts % 8) & (2**bits - 1)


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output.
    vllm_without_gpu.pretend()
    for line in sys.stdin:
        try:
            answer = judge(**json.loads(line))
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
        gc.collect()
        gc.freeze()  # Otherwise each collection walks all of vLLM again.


if __name__ == "__main__":
    _serve()
