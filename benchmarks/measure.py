"""What all benchmarks share: the models, and how a whole process is timed."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HUBQUANT = Path(sys.executable).with_name("hubquant")
SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
OUTPUT = Path("output")  # Every command that is measured writes this folder.
Command = Sequence[object]

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))  # The benchmarks use the tests' `support` package.

# A child's peak starts at its parent's size, so a small process stands between the benchmark and the command.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - started, usage.ru_maxrss, usage.ru_utime + usage.ru_stime)
sys.exit(status)
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    cpu_seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_bytes / 1e6:.0f} MB"


def run(command: Command) -> Run:
    done = subprocess.run([sys.executable, "-c", _LAUNCHER, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-4000:]}")
    seconds, peak, cpu_seconds = done.stdout.split()
    return Run(float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024), float(cpu_seconds))


def download(repo: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repo, allow_patterns=["*.json", "model*.safetensors", "merges.txt", "README.md"]))


def convert(source: Path, *flags: object) -> Command:
    return [HUBQUANT, "convert", source, "-o", OUTPUT, *flags]
