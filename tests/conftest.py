"""Every test talks to a Hub on loopback. The client reads its settings at import, so they are made first."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from support.hub import WRITE_TOKEN, Hub
from support.patches import set_retry_waits

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of all imported modules, so earlier tests would change its examples.
# No setting turns that off, so requirements-dev.txt pins a version that has this private function.
providers._get_local_constants = lambda: providers._local_constants

# Parallel workers inherit the settings below from the process that starts them.
USER_ENVIRONMENT = json.loads(os.environ.setdefault("HUBQUANT_USER_ENVIRONMENT", json.dumps(dict(os.environ))))
_HOME = Path(tempfile.mkdtemp(prefix="hubquant-tests-"))
_HUB = Hub(_HOME / "server")
assert "huggingface_hub.constants" not in sys.modules, "the client would talk to the real Hub"
os.environ.pop("HF_HUB_OFFLINE", None)
os.environ.update(
    HF_ENDPOINT=_HUB.url,
    HF_TOKEN=WRITE_TOKEN,
    HF_HOME=str(_HOME / "client"),
    HF_HUB_CACHE=str(_HOME / "client" / "hub"),
    HUBQUANT_CACHE=str(_HOME / "measurements"),
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # `make test` puts llama.cpp there.
    OMP_NUM_THREADS="1",
    OMP_WAIT_POLICY="passive",  # torch's threads would spin on the cores that other workers need.
    # The judges would spend minutes compiling for models that run in milliseconds.
    MLX_DISABLE_COMPILE="1",
    TORCHDYNAMO_DISABLE="1",
)
if not os.environ.get("HUBQUANT_TEST_CUDA"):  # A GPU would be the default device, and only test_cuda.py expects that.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_unconfigure():
    _HUB.close()
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _seeded():
    """Seed the global generators of the libraries that the collected tests have imported."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
    if mx := sys.modules.get("mlx.core"):
        mx.random.seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Give `--method rtn --no-eval` to each test that is not about the defaults, because those run the model.

    A fixture would come too late for the fixtures that a whole module shares.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("defaults"):
            patch.setattr("hubquant.pipeline.checked_options.DEFAULT_METHOD", "rtn")
            patch.setattr("hubquant.pipeline.evaluation_request.DEFAULT_EVALUATION", None)
        return (yield)


@pytest.fixture
def without_the_model(monkeypatch):
    """Fail the test if anything builds a model to run it."""
    monkeypatch.setattr("hubquant.pipeline.calibrating.open_session", lambda *_: pytest.fail("A model was opened."))


@pytest.fixture
def hub(monkeypatch):
    """An empty Hub and an empty cache, with retries that do not wait."""
    _HUB.reset()
    shutil.rmtree(os.environ["HF_HUB_CACHE"], ignore_errors=True)
    shutil.rmtree(Path(os.environ["HUBQUANT_CACHE"], "work"), ignore_errors=True)
    set_retry_waits(monkeypatch, 0, 0, 0)
    return _HUB


@pytest.fixture
def tiny(tmp_path):
    """Writes a tiny checkpoint of a kind, and returns its folder."""
    from support.tiny import write_tiny

    return lambda kind="llama", name="tiny", **settings: write_tiny(tmp_path / name, kind, **settings)


@pytest.fixture(scope="module")
def loaders(tmp_path_factory):
    """A process for each format, because GPTQModel and AutoRound replace the same classes of transformers."""
    from support.torch_judges import Loaders  # This imports torch, which most tests do without.

    started = {format: Loaders(tmp_path_factory.mktemp("loaders") / "log") for format in ("gptq", "auto-round")}
    yield started
    for each in started.values():
        each.close()


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    """vLLM's loader, in a process of its own."""
    from support.vllm_judge import Vllm

    with contextlib.closing(Vllm(tmp_path_factory.mktemp("vllm"))) as judge:
        yield judge


@pytest.fixture(scope="session")
def real_model():
    """Returns a real model's folder in the user's own cache. Only this download leaves loopback."""

    def download(repo, *only, required=True):
        patterns = list(only) or ["*.json", "model*.safetensors", "merges.txt", "README.md"]
        script = f"import huggingface_hub as h; print(h.snapshot_download({repo!r}, allow_patterns={patterns}))"
        done = subprocess.run([sys.executable, "-c", script], env=USER_ENVIRONMENT, capture_output=True, text=True)
        if done.returncode:
            stop = pytest.fail if required and os.environ.get("CI") else pytest.skip
            stop(f"{repo} could not be downloaded: {done.stderr.strip().splitlines()[-1]}")
        return Path(done.stdout.strip())

    return download


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *words, status=2):
        """Assert that the command failed with one message, which holds all the words."""
        assert self.status == status, self.err
        assert self.err.count("error: ") == 1, self.err
        assert "Traceback" not in self.err, self.err
        message = self.err.partition("error: ")[2]
        assert [word for word in words if word not in message] == [], message


@pytest.fixture
def cli(monkeypatch):
    """Runs the command line in this process."""
    from hubquant.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hubquant", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as exit:
            main()
        return Outcome(exit.value.code or 0, out.getvalue(), err.getvalue())

    return run
