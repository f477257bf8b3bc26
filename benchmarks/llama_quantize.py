"""The GGUF format beside llama.cpp's `llama-quantize`, on Granite MoE.

    python benchmarks/llama_quantize.py [speed] [plain] [imatrix] [gptq] [--calibration FILE] [--evaluation FILE]

llama-quantize is given our bf16 file. One judge serves both sides: the `gguf` package decodes each file, and
transformers runs it in float32. KL is over 4 windows of 512 tokens of each text. The peer's importance matrix is
computed in torch, from the same 32 windows that we calibrate on.
"""

import os
import shutil
import struct
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from command_line import Texts, read_arguments
from measure import GRANITE, HUBQUANT, download, run
from quality import Judge, calibration_flags, usual_texts
from speed import OUTPUT, ours, race

MIXES = ("Q4_K_M", "Q3_K_M", "Q2_K")
PEER = HUBQUANT.with_name("llama-quantize")
Commands = dict[str, list[object]]


@cache
def bf16_file(repo: str = GRANITE) -> Path:
    folder = Path(f"{Path(repo).name}-floats")
    if not folder.exists():
        run([HUBQUANT, "convert", download(repo), "--format", "gguf", "--preset", "bf16", "-o", folder])
    return next(folder.glob("*.gguf"))


def hubquant(mix: str, *flags: object) -> list[object]:
    return ours(download(GRANITE), "--format", "gguf", "--preset", mix, *flags)


def llama_quantize(mix: str, *flags: object) -> list[object]:
    return with_output_folder([PEER, *flags, bf16_file(), OUTPUT / "peer.gguf", mix, 2])


def with_output_folder(command: list[object]) -> list[object]:
    return ["sh", "-c", f'mkdir {OUTPUT} && exec "$@"', "sh", *command]


def decoded_model(file: Path, repo: str = GRANITE, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
    """Granite or SmolLM2, with the file's matrices in place of its own."""
    model = AutoModelForCausalLM.from_pretrained(download(repo), dtype=dtype).requires_grad_(False)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}

    def values(name: str) -> torch.Tensor:
        tensor = stored[f"{name}.weight"]
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

    model.model.embed_tokens.weight.copy_(values("token_embd"))
    for number, layer in enumerate(model.model.layers):
        block, attention = f"blk.{number}", layer.self_attn
        for letter in "qk":  # The file has the two halves of a head in turns.
            pairs = values(f"{block}.attn_{letter}").unflatten(0, (-1, attention.head_dim // 2, 2))
            getattr(attention, f"{letter}_proj").weight.copy_(pairs.transpose(1, 2).flatten(0, 2))
        attention.v_proj.weight.copy_(values(f"{block}.attn_v"))
        attention.o_proj.weight.copy_(values(f"{block}.attn_output"))
        if repo == GRANITE:
            experts = layer.block_sparse_moe.experts
            experts.gate_up_proj.copy_(torch.cat([values(f"{block}.ffn_{name}_exps") for name in ("gate", "up")], 1))
            experts.down_proj.copy_(values(f"{block}.ffn_down_exps"))
        else:
            for name in ("gate", "up", "down"):
                getattr(layer.mlp, f"{name}_proj").weight.copy_(values(f"{block}.ffn_{name}"))
    return model


@torch.no_grad()
def importance_matrix(text: Path) -> Path:
    """The mean squares of each matrix's inputs, expert after expert, in llama.cpp's older layout."""
    model = AutoModelForCausalLM.from_pretrained(download(GRANITE), dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(download(GRANITE))(text.read_text(encoding="utf-8")[:200_000])["input_ids"]
    squares: dict[str, dict[int, torch.Tensor]] = defaultdict(lambda: defaultdict(int))
    counts: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))

    def record(name: str, expert: int, inputs: torch.Tensor) -> None:
        squares[name][expert] += inputs.square().sum(0)
        counts[name][expert] += len(inputs)

    def of_linear(name: str, _: torch.nn.Module, inputs: tuple) -> None:
        record(name, 0, inputs[0].flatten(0, 1))

    def of_experts(block: str, experts: torch.nn.Module, inputs: tuple) -> None:
        states, chosen = inputs[:2]
        for expert, gate_up in enumerate(experts.gate_up_proj):
            routed = states[(chosen == expert).any(-1)]
            gate, up = (routed @ gate_up.T).chunk(2, dim=-1)
            for name, seen in (("gate", routed), ("up", routed), ("down", torch.nn.functional.silu(gate) * up)):
                record(f"{block}.ffn_{name}_exps", expert, seen)

    for number, layer in enumerate(model.model.layers):
        for letter, name in zip("qkvo", ("q", "k", "v", "output"), strict=True):
            projection = getattr(layer.self_attn, f"{letter}_proj")
            projection.register_forward_pre_hook(partial(of_linear, f"blk.{number}.attn_{name}"))
        layer.block_sparse_moe.experts.register_forward_pre_hook(partial(of_experts, f"blk.{number}"))
    for windows in torch.tensor(tokens[: 32 * 512]).view(-1, 4, 512):
        model.model(windows, use_cache=False)

    def entries() -> Iterator[bytes]:
        for name, sums in squares.items():
            means = torch.cat(
                [total / n if (n := counts[name][expert]) else total + 1 for expert, total in sums.items()]
            )
            key = f"{name}.weight".encode()
            yield struct.pack(f"<i{len(key)}sii", len(key), key, 1, len(means)) + means.numpy().tobytes()

    file = Path("imatrix.dat")
    file.write_bytes(struct.pack("<i", len(squares)) + b"".join(entries()) + struct.pack("<ii4s", 32, 4, b"text"))
    return file


def judge_each(commands: Commands, texts: Texts) -> None:
    judge = Judge(download(GRANITE), usual_texts(texts.evaluation))
    print("| Made by | Bytes | KL, evaluation text | KL, other text | Time, memory |\n|---|--:|--:|--:|--:|")
    for name, command in commands.items():
        result, file = run(command), next(OUTPUT.glob("*.gguf"))
        kl, other_kl = judge.divergences_of(decoded_model(file))
        print(f"| {name} | {file.stat().st_size:,} | {kl:.4f} | {other_kl:.4f} | {result} |", flush=True)
        shutil.rmtree(OUTPUT)


def speed(texts: Texts) -> None:
    print("| Task | Run | Time | Memory | Against the first |\n|---|---|--:|--:|--:|")
    commands = {"hubquant": hubquant("Q4_K_M", "--threads", 2), "llama-quantize": llama_quantize("Q4_K_M")}
    race("Granite, Q4_K_M", download(GRANITE), commands)


def plain(texts: Texts) -> None:
    makers = {"hubquant": hubquant, "llama-quantize": llama_quantize}
    judge_each({f"{name} `{mix}`": make(mix) for mix in MIXES for name, make in makers.items()}, texts)


def imatrix(texts: Texts) -> None:
    matrix, commands = importance_matrix(texts.calibration), {}
    for mix in MIXES:
        commands[f"llama-quantize `--imatrix {mix}`"] = llama_quantize(mix, "--imatrix", matrix)
    judge_each(commands, texts)


def gptq(texts: Texts) -> None:
    command = hubquant("Q2_K", "--measure", "--method", "gptq", *calibration_flags(texts))
    judge_each({"hubquant `Q2_K --measure --method gptq`": command}, texts)


def main(scratch: Path) -> None:
    parts = {part.__name__: part for part in (speed, plain, imatrix, gptq)}
    names, texts = read_arguments(__doc__, parts, scratch)
    logging.disable_progress_bar()
    os.environ["HUBQUANT_CACHE"] = str(scratch)
    os.chdir(scratch)
    for name in names:
        parts[name](texts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
