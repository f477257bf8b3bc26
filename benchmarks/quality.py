"""KL divergence against size and time, for our methods and the peers, on real weights.

    python benchmarks/quality.py [gptqmodel] [autoround] [bundled] [mlx_methods] [mlx_lm] [granite]

Every output is dequantized by the tests' own readers and run whole in transformers, in float32. Calibration is the
first 32 windows of 512 tokens of WikiText-2's validation split. KL is over 4 windows of its test split, and of text of
another kind: the language reference that comes with Python.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from measure import GRANITE, HUBQUANT, SHARED, SMOLLM2, download, run
from peers import AUTOROUND, GPTQMODEL

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

CALIBRATION = SHARED / "text/calibration.txt"
OURS = [HUBQUANT, "convert", "SOURCE", "-o", "OUTPUT"]
WIKITEXT = ["--calibration", CALIBRATION, "--samples", 32, "--seq-len", 512]
TUNING = ["--iters", 50, "--batch-size", 2]
Case = tuple[str, str, list[object]]  # The source, a label and a command.


def ours(source: str, flags: str, *more: object) -> Case:
    tuning = TUNING if "autoround" in flags else []
    return source, f"hubquant `{flags}`", [*OURS, *flags.split(), *tuning, *more]


# The peers' suites are at 3 bits, symmetric, in groups of 64, with embedding and head in float, in the peer's format.
def gptqmodel() -> Iterator[Case]:
    yield ours(SMOLLM2, "--preset 3bit --format gptq")
    yield SMOLLM2, "GPTQModel", [sys.executable, "-c", GPTQMODEL, "SOURCE", "OUTPUT", CALIBRATION]
    yield ours(SMOLLM2, "--preset 3bit --format gptq --method gptq", *WIKITEXT)


def autoround() -> Iterator[Case]:
    yield ours(SMOLLM2, "--preset 3bit --format auto-round --method autoround", *WIKITEXT)
    yield SMOLLM2, "AutoRound", [sys.executable, "-c", AUTOROUND, "SOURCE", "OUTPUT", CALIBRATION]


def bundled() -> Iterator[Case]:
    yield ours(SMOLLM2, "--preset 3bit --format gptq --method gptq", *WIKITEXT)
    source, label, command = ours(SMOLLM2, "--preset 3bit --format gptq --method gptq", "--samples", 32)
    yield source, f"{label}, bundled text", command


def mlx_methods() -> Iterator[Case]:
    """In MLX, where the embedding is packed too."""
    for method in ("imatrix", "gptq"):
        yield ours(SMOLLM2, f"--preset 3bit --method {method}", *WIKITEXT)


def granite() -> Iterator[Case]:
    yield ours(GRANITE, "--preset 2.5bpw")
    yield ours(GRANITE, "--preset 2.5bpw --method gptq --measure", *WIKITEXT)


def mlx_lm() -> Iterator[Case]:
    stock = [HUBQUANT.with_name("mlx_lm.convert"), "--hf-path", "SOURCE", "--mlx-path", "OUTPUT", "-q"]
    yield SMOLLM2, "mlx-lm", stock
    yield ours(SMOLLM2, "--preset 4bit")


class Judge:
    def __init__(self, source: Path) -> None:
        self.source, tokenizer = source, AutoTokenizer.from_pretrained(source)
        texts = (SHARED / "text/evaluation.txt").read_text(), "\n".join(topics[name] for name in sorted(topics))
        self.windows = [torch.tensor(tokenizer(t[:30_000])["input_ids"][: 4 * 512]).view(4, 512) for t in texts]
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        self.expected = [self.predict(model, windows) for windows in self.windows]

    @staticmethod
    @torch.no_grad()
    def predict(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
        return model(windows, use_cache=False).logits.log_softmax(-1)

    def divergences(self, output: Path) -> list[float]:
        from support import judges, torch_judges

        folder = next(output.rglob("config.json")).parent  # AutoRound saves into a subfolder.
        if '"quantization"' in (folder / "config.json").read_text():
            model = judges.dequantized_model(self.source, folder)
        else:
            model = AutoModelForCausalLM.from_pretrained(self.source, dtype=torch.float32)
            assert not model.load_state_dict(torch_judges.dequantized(folder), strict=False).unexpected_keys
        pairs = zip(self.expected, self.windows, strict=True)
        return [float((p.exp() * (p - self.predict(model, windows))).sum(-1).mean()) for p, windows in pairs]


def main(suites: list[str]) -> None:
    known = {suite.__name__: suite for suite in (gptqmodel, autoround, bundled, mlx_methods, mlx_lm, granite)}
    suites, judge = suites or [*known], None
    logging.disable_progress_bar()
    print("| Model | Made by | Size | KL, WikiText | KL, other text | Time, memory |\n|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"HUBQUANT_CACHE": scratch, "GPTQMODEL_CPU_WORKERS": "2"}
        output = Path(scratch) / "output"
        os.chdir(scratch)  # The peers leave logs where they run.
        for repo, label, command in (case for name in suites for case in known[name]()):
            source = download(repo)
            result = run([{"SOURCE": source, "OUTPUT": output}.get(str(word), word) for word in command])
            judge = judge if judge and judge.source == source else Judge(source)
            size = sum(file.stat().st_size for file in output.rglob("*.safetensors"))
            wiki, other = judge.divergences(output)
            model = "SmolLM2" if repo == SMOLLM2 else "Granite"
            print(f"| {model} | {label} | {size / 1e6:.1f} MB | {wiki:.3f} | {other:.3f} | {result} |", flush=True)
            shutil.rmtree(output)


if __name__ == "__main__":
    main(sys.argv[1:])
