"""KL divergence against size and time, for our methods and the peers, on real weights.

    python benchmarks/quality.py [gptqmodel] [autoround] [bundled] [mlx_methods] [mlx_lm] [granite]
                                 [--calibration FILE] [--evaluation FILE]

Every output is dequantized by the tests' own readers and run whole in transformers, in float32. Calibration is the
first 32 windows of 512 tokens of the calibration text. KL is over 4 windows of the evaluation text, and of text of
another kind: the language reference that comes with Python.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from command_line import Texts, read_arguments
from measure import GRANITE, HUBQUANT, SMOLLM2, download, run
from peers import AUTOROUND, GPTQMODEL

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

OURS = [HUBQUANT, "convert", "SOURCE", "-o", "OUTPUT"]
TUNING = ["--iters", 50, "--batch-size", 2]
Case = tuple[str, str, list[object]]  # The source, a label and a command.


def calibration_flags(texts: Texts) -> list[object]:
    """The same windows as the peers take."""
    return ["--calibration", texts.calibration, "--samples", 32, "--seq-len", 512]


def ours(source: str, flags: str, *more: object) -> Case:
    flags += "" if "--method" in flags else " --method rtn"
    tuning = TUNING if "autoround" in flags else []
    return source, f"hubquant `{flags}`", [*OURS, *flags.split(), *tuning, *more]


# The peers' suites are at 3 bits, symmetric, in groups of 64, with embedding and head in float, in the peer's format.
def gptqmodel(texts: Texts) -> Iterator[Case]:
    yield ours(SMOLLM2, "--preset 3bit --format gptq")
    yield SMOLLM2, "GPTQModel", [sys.executable, "-c", GPTQMODEL, "SOURCE", "OUTPUT", texts.calibration]
    yield ours(SMOLLM2, "--preset 3bit --format gptq --method gptq", *calibration_flags(texts))


def autoround(texts: Texts) -> Iterator[Case]:
    yield ours(SMOLLM2, "--preset 3bit --format auto-round --method autoround", *calibration_flags(texts))
    yield SMOLLM2, "AutoRound", [sys.executable, "-c", AUTOROUND, "SOURCE", "OUTPUT", texts.calibration]


def bundled(texts: Texts) -> Iterator[Case]:
    yield ours(SMOLLM2, "--preset 3bit --format gptq --method gptq", *calibration_flags(texts))
    source, label, command = ours(SMOLLM2, "--preset 3bit --format gptq --method gptq", "--samples", 32)
    yield source, f"{label}, bundled text", command


def mlx_methods(texts: Texts) -> Iterator[Case]:
    """In MLX, where the embedding is packed too."""
    yield ours(SMOLLM2, "--preset 3bit --method gptq", *calibration_flags(texts))


def granite(texts: Texts) -> Iterator[Case]:
    yield ours(GRANITE, "--preset 2.5bpw")
    yield ours(GRANITE, "--preset 2.5bpw --method gptq --measure", *calibration_flags(texts))


def mlx_lm(texts: Texts) -> Iterator[Case]:
    stock = [HUBQUANT.with_name("mlx_lm.convert"), "--hf-path", "SOURCE", "--mlx-path", "OUTPUT", "-q"]
    yield SMOLLM2, "mlx-lm", stock
    yield ours(SMOLLM2, "--preset 4bit")


def python_reference() -> str:
    return "\n".join(topics[name] for name in sorted(topics))


def usual_texts(evaluation: Path) -> list[str]:
    return [evaluation.read_text(encoding="utf-8"), python_reference()]


class Judge:
    def __init__(self, source: Path, texts: Sequence[str], count: int = 4, dtype: torch.dtype = torch.float32) -> None:
        self.source, tokenizer = source, AutoTokenizer.from_pretrained(source)
        self.windows = []
        for text in texts:
            tokens = tokenizer(text[: 7500 * count])["input_ids"][: count * 512]
            if len(tokens) < count * 512:
                raise SystemExit(
                    f"The text that begins {text[:30]!r} has {len(tokens)} tokens, and needs {count * 512}."
                )
            self.windows.append(torch.tensor(tokens).view(count, 512))
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        # A window's predictions take 100 MB, so they wait on the disk.
        self._folder = tempfile.TemporaryDirectory()
        self.expected = [
            [Path(self._folder.name, f"{text}-{n}.npy") for n in range(count)] for text in range(len(texts))
        ]
        for files, windows in zip(self.expected, self.windows, strict=True):
            for file, window in zip(files, windows, strict=True):
                np.save(file, self.predict(model, window[None]).numpy())

    @staticmethod
    @torch.no_grad()
    def predict(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
        return torch.cat([model(each, use_cache=False).logits.float().log_softmax(-1) for each in windows.split(2)])

    def divergences(self, output: Path) -> list[float]:
        from support import judges, torch_judges

        folder = next(output.rglob("config.json")).parent  # AutoRound saves into a subfolder.
        if '"quantization"' in (folder / "config.json").read_text():
            model = judges.dequantized_model(self.source, folder)
        else:
            model = AutoModelForCausalLM.from_pretrained(self.source, dtype=torch.float32)
            assert not model.load_state_dict(torch_judges.dequantized(folder), strict=False).unexpected_keys
        return self.divergences_of(model)

    def divergences_of(self, model: torch.nn.Module) -> list[float]:
        def divergence(file: Path, window: torch.Tensor) -> float:
            p = torch.from_numpy(np.load(file))
            return float((p - self.predict(model, window[None])).mul_(p.exp_()).sum(-1).mean())

        return [fmean(map(divergence, *of_text)) for of_text in zip(self.expected, self.windows, strict=True)]


def main(scratch: Path) -> None:
    known = {suite.__name__: suite for suite in (gptqmodel, autoround, bundled, mlx_methods, mlx_lm, granite)}
    suites, texts = read_arguments(__doc__, known, scratch)
    logging.disable_progress_bar()
    print("| Model | Made by | Size | KL, evaluation text | KL, other text | Time, memory |\n|---|---|--:|--:|--:|--:|")
    os.environ |= {"HUBQUANT_CACHE": str(scratch), "GPTQMODEL_CPU_WORKERS": "2"}
    output, judge = scratch / "output", None
    os.chdir(scratch)  # The peers leave logs where they run.
    for repo, label, command in (case for name in suites for case in known[name](texts)):
        source = download(repo)
        result = run([{"SOURCE": source, "OUTPUT": output}.get(str(word), word) for word in command])
        judge = judge if judge and judge.source == source else Judge(source, usual_texts(texts.evaluation))
        size = sum(file.stat().st_size for file in output.rglob("*.safetensors"))
        kl, other_kl = judge.divergences(output)
        model = "SmolLM2" if repo == SMOLLM2 else "Granite"
        print(f"| {model} | {label} | {size / 1e6:.1f} MB | {kl:.3f} | {other_kl:.3f} | {result} |", flush=True)
        shutil.rmtree(output)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
