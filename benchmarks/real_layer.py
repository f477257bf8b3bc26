"""Times one decoder layer of Qwen3.5-9B and of Qwen3.5-122B-A10B, in hubquant beside GPTQModel and AutoRound.

The widths are the releases', the weights and the text are random, and the tokenizer is SmolLM2's. Each tool quantizes a
model of one layer and a model of two, at 3 bits in groups of 128. A layer's time is the difference, so that starting,
the embedding and saving do not count, and nor does a first run that compiles. The defaults are those of the published
recipes, and are meant for a GPU.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

from measure import HUBQUANT, SMOLLM2, Run, download, run
from synthetic import write_random

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.real_configs import real_config
from support.real_headers import qwen_table

MODELS = {"9b": "Qwen3.5-9B", "122b": "Qwen3.5-122B-A10B"}
TOOLS = ("gptq", "GPTQModel", "autoround", "AutoRound")  # Ours are in small letters.
NARROW = {"hidden_size": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
NARROW |= {"intermediate_size": 512, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
NARROW |= {"num_experts": 16}
_WINDOWS = """
import sys, torch, transformers
source, output, text, device = sys.argv[1:5]
samples, length, iters, batch = map(int, sys.argv[5:])
ids = transformers.AutoTokenizer.from_pretrained(source)(open(text).read())["input_ids"]
windows = torch.tensor(ids[: samples * length]).view(samples, length)
"""
PEERS = {
    "GPTQModel": f"""{_WINDOWS}
from gptqmodel import GPTQModel, QuantizeConfig
# Its default is bf16, which would make it several times slower where the processor only emulates that.
is_emulated = device == "cpu" and not torch.cpu._is_avx512_bf16_supported()
config = QuantizeConfig(bits=3, group_size=128, sym=True, device=device)
model = GPTQModel.load(source, config, **({{"dtype": torch.float32}} if is_emulated else {{}}))
model.quantize([{{"input_ids": window.tolist(), "attention_mask": [1] * length}} for window in windows])
model.save(output)
""",
    "AutoRound": f"""{_WINDOWS}
from auto_round import AutoRound
data = [{{"input_ids": window[None], "attention_mask": None}} for window in windows]
settings = dict(iters=iters, batch_size=batch, nsamples=samples, seqlen=length, device_map=device)
AutoRound(source, dataset=data, bits=3, group_size=128, sym=True, **settings).quantize_and_save(output, "auto_round")
""",
}


def write_layers(folder: Path, name: str, layers: int, narrow: bool = False, vocabulary: int = 49152) -> Path:
    """The text model alone, with so many of its first layers. Three of each four have linear attention."""
    shutil.copytree(download(SMOLLM2), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    whole = real_config(name)
    config = whole["text_config"] | {
        key: size for key, size in NARROW.items() if narrow and key in whole["text_config"]
    }
    config |= {"num_hidden_layers": layers, "layer_types": config["layer_types"][:layers], "mtp_num_hidden_layers": 0}
    config |= {"architectures": [whole["architectures"][0].replace("ConditionalGeneration", "CausalLM")]}
    config |= {"vocab_size": vocabulary, "tie_word_embeddings": False}
    write_random(folder, config, {tensor: ("BF16", shape) for tensor, (_, shape) in qwen_table(config).items()})
    return folder


def write_text(file: Path, tokens: int) -> Path:
    rng = random.Random(0)
    file.write_text(" ".join("".join(rng.choices("etaoinshrdlu", k=4)) for _ in range(tokens)))
    return file


def quantize(tool: str, source: Path, text: Path, given: argparse.Namespace) -> Run:
    output = source.with_name("output")
    sizes = given.samples, given.seq_len, given.iters, given.batch_size
    if tool in PEERS:
        command = [sys.executable, "-c", PEERS[tool], source, output, text, given.device, *sizes]
    else:
        command = [HUBQUANT, "convert", source, "-o", output, "--method", tool, "--calibration", text]
        command += ["--format", "gptq", "--preset", "3bit", "--group-size", 128, "--backend", "cpu"]
        command += ["--device", given.device, "--samples", sizes[0], "--seq-len", sizes[1]]
        command += ["--iters", sizes[2], "--batch-size", sizes[3]] if tool == "autoround" else []
        command += ["--max-memory", given.max_memory] if given.max_memory else []
    try:
        return run(command)
    finally:
        shutil.rmtree(output, ignore_errors=True)


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--device", default="cpu")
    for flag, default in (("--samples", 128), ("--seq-len", 2048), ("--iters", 200), ("--batch-size", 8)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--max-memory", help="for hubquant")
    parser.add_argument("--narrow", action="store_true", help="shrinks the layers, to try the script itself")
    given = parser.parse_args()

    os.chdir(scratch)  # The peers leave logs where they run.
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", str(os.cpu_count()))
    text = write_text(scratch / "text.txt", given.samples * given.seq_len)
    print("| Model | Tool | A layer | The run with one layer |\n|---|---|--:|--:|")
    for name in map(MODELS.get, given.models):
        sources = [write_layers(scratch / f"layers-{layers}", name, layers, given.narrow) for layers in (1, 2)]
        for tool in given.tools:
            quantize(tool, sources[0], text, given)  # It fills the caches of torch.compile and Triton.
            one, two = (quantize(tool, source, text, given) for source in sources)
            print(f"| {name} | {tool} | {two.seconds - one.seconds:.1f} s | {one} |", flush=True)
        for source in sources:
            shutil.rmtree(source)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
