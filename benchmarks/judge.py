"""The judge of every KL divergence in docs/benchmarks.md. It uses none of hubquant's code.

Other people's libraries decode each copy, and transformers runs the copy and the source in float32.
"""

import inspect
import json
import tarfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import gguf
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from measure import download

WINDOWS, SEQ_LEN = 12, 512
# The windows begin this far into each text. Never choose a setting by them: they are only for reporting.
_START = 0.6


def held_out_texts(wikitext: Path) -> list[str]:
    """Return WikiText-2's test split, Python's language reference, and the source of Python's `tarfile` module."""
    manual = "\n".join(topics[name] for name in sorted(topics))
    return [wikitext.read_text(encoding="utf-8"), manual, inspect.getsource(tarfile)]


class Judge:
    """Compares copies of one model with their source. The source's predictions are kept in the working folder."""

    @torch.no_grad()
    def __init__(self, repo: str, texts: list[str]) -> None:
        self.source, self.saved = download(repo), Path(f"{Path(repo).name}-states.safetensors")
        tokenizer = AutoTokenizer.from_pretrained(self.source)
        tokens = [tokenizer(text[int(_START * len(text)) :][:100_000])["input_ids"] for text in texts]
        self.windows = torch.tensor([each[: WINDOWS * SEQ_LEN] for each in tokens]).view(-1, SEQ_LEN)
        if not self.saved.exists():  # The logits would take gigabytes, so the head and its inputs are kept.
            model = _load(self.source)
            save_file({"states": self._final_states(model), "head": model.lm_head.weight}, self.saved)

    @torch.no_grad()
    def divergences(self, output: Path) -> list[float]:
        """Return the mean KL divergence per token on each text."""
        model, saved = _load_copy(self.source, output), load_file(self.saved)
        scaling = getattr(model.config, "logits_scaling", 1)

        def divergence(expected: torch.Tensor, actual: torch.Tensor) -> float:
            p = (expected @ saved["head"].T / scaling).log_softmax(-1)
            q = (model.lm_head(actual) / scaling).log_softmax(-1)
            return float((p - q).mul_(p.exp_()).sum(-1).mean())

        by_window = list(map(divergence, saved["states"], self._final_states(model)))
        return [fmean(by_window[start : start + WINDOWS]) for start in range(0, len(by_window), WINDOWS)]

    def _final_states(self, model: torch.nn.Module) -> torch.Tensor:
        return torch.cat([model.model(batch, use_cache=False).last_hidden_state for batch in self.windows.split(4)])


def _load(folder: Path) -> torch.nn.Module:
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


def _load_copy(source: Path, output: Path) -> torch.nn.Module:
    from support import torch_judges

    if files := list(output.glob("*.gguf")):
        _load_gguf(model := _load(source), max(files, key=lambda file: file.stat().st_size))
        return model
    folder = next(output.rglob("config.json")).parent  # AutoRound saves into a subfolder.
    config = json.loads((folder / "config.json").read_text())
    if "quantization" in config:
        _load_mlx(model := _load(source), folder)
        return model
    if config["quantization_config"]["quant_method"] == "compressed-tensors":
        model = _load(folder)  # transformers also rounds the activations, where the config asks for that.
        model.hf_quantizer.compressor.decompress_model(model)
        model.model.layers.float()  # FP4 is decoded to bfloat16.
        return model
    model = _load(source)
    assert not model.load_state_dict(torch_judges.dequantized(folder), strict=False).unexpected_keys
    return model


def _load_mlx(model: torch.nn.Module, folder: Path) -> None:
    """Put the folder's matrices into the model, and its norms too, because AWQ changes them. MLX decodes them."""
    from support import judges

    parameters = dict(model.named_parameters(remove_duplicate=False))
    for module, weight in judges._dequantized_weights(folder):
        judges._source_weight(parameters, module).copy_(weight)
    for file in folder.glob("*.safetensors"):
        model.load_state_dict({name: norm for name, norm in load_file(file).items() if "norm" in name}, strict=False)


def _load_gguf(model: torch.nn.Module, file: Path) -> None:
    """Put the file's matrices into a Granite or SmolLM2 model. The `gguf` package decodes them."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}

    def values(name: str) -> torch.Tensor:
        tensor = stored[f"{name}.weight"]
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

    model.model.embed_tokens.weight.copy_(values("token_embd"))
    for number, layer in enumerate(model.model.layers):
        block, attention = f"blk.{number}", layer.self_attn
        for letter in "qk":  # The file interleaves the two halves of each head.
            pairs = values(f"{block}.attn_{letter}").unflatten(0, (-1, attention.head_dim // 2, 2))
            getattr(attention, f"{letter}_proj").weight.copy_(pairs.transpose(1, 2).flatten(0, 2))
        attention.v_proj.weight.copy_(values(f"{block}.attn_v"))
        attention.o_proj.weight.copy_(values(f"{block}.attn_output"))
        if hasattr(layer, "block_sparse_moe"):
            experts = layer.block_sparse_moe.experts
            experts.gate_up_proj.copy_(torch.cat([values(f"{block}.ffn_{name}_exps") for name in ("gate", "up")], 1))
            experts.down_proj.copy_(values(f"{block}.ffn_down_exps"))
        else:
            for name in ("gate", "up", "down"):
                getattr(layer.mlp, f"{name}_proj").weight.copy_(values(f"{block}.ffn_{name}"))
