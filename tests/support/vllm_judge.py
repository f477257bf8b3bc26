"""vLLM's own loader, without a GPU. It reads the config, builds the model, chooses kernels and loads the weights.

It runs no kernel, and so it does not repack weights, round activations or compute logits.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

_ENVIRONMENT = Path(sys.prefix, "vllm")
_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}


class Vllm:
    """A child process that judges one output after another, because importing vLLM takes many seconds."""

    def __init__(self, home):
        if not (_ENVIRONMENT / "installed").exists():
            is_required = os.environ.get("CI") or os.environ.get("HUBQUANT_TEST_VLLM")
            (pytest.fail if is_required else pytest.skip)("vLLM is not installed. `make test` installs it.")
        self._log = Path(home, "log")
        with self._log.open("w") as log:
            self._child = subprocess.Popen(
                [_ENVIRONMENT / "bin" / "python", Path(__file__).with_name("vllm_process.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=home,
                env={"PATH": os.environ["PATH"], "HOME": str(home), **_SETTINGS},
            )

    def faults(self, output, source, ranks=1, *, drafter=False, tolerance=0.02):
        """Return what is wrong when vLLM loads the output over this many GPUs. The list is empty if all is right.

        Each parameter must be within `tolerance` of the one that vLLM loads from the float source. The default suits
        sources on the grid (`vllm_sources.py`). Random weights need about 0.2 at 4 bits. vLLM's view of a source is
        cached by its path.
        """
        folders = {"output": str(Path(output).resolve()), "source": str(Path(source).resolve())}
        request = folders | {"ranks": ranks, "drafter": drafter, "tolerance": tolerance}
        print(json.dumps(request), file=self._child.stdin, flush=True)
        line = self._child.stdout.readline()
        assert line, self._log.read_text()[-3000:]
        answer = json.loads(line)
        assert "error" not in answer, f"The output could not be judged: {answer['error']}"
        assert answer["faults"] or answer["packed"] or drafter, "vLLM holds no packed matrix"
        return answer["faults"]

    def close(self):
        self._child.kill()
        self._child.communicate()
