"""`--ray` spreads a conversion over a cluster, here two nodes on loopback."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import hubquant
from support.gguf_judges import first_file
from support.hub import WRITE_TOKEN
from support.imatrices import made_up_entries, write_gguf
from support.outputs import weight_files
from support.tiny import rewrite

pytestmark = pytest.mark.slow

# Ray would otherwise look for this machine's outward address, and listen there.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
CLUSTER = """
import os, sys
from ray._private.node import Node
from ray.cluster_utils import Cluster
# Even with statistics and the dashboard off, this server would ask the clouds' metadata addresses where it runs.
assert Node.start_api_server
Node.start_api_server = lambda *_, **__: None
small = dict(num_cpus=1, object_store_memory=80 << 20, node_ip_address="127.0.0.1")
cluster = Cluster()
for cache in sys.argv[1:]:
    os.environ["HF_HUB_CACHE"] = os.environ["TMPDIR"] = cache
    cluster.add_node(**small, include_dashboard=False)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    """Its address, and each node's own folder. The nodes have no token: it has to come from the command."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as root, pytest.MonkeyPatch.context() as patch:
        nodes = [Path(tempfile.mkdtemp(dir=root)) for _ in range(2)]  # Socket paths must be short.
        for name, value in (QUIET | {"RAY_TMPDIR": root, "HOME": root}).items():  # Ray keeps its own token at home.
            patch.setenv(name, value)
        environment = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLUSTER, *nodes], env=environment, **pipes) as process:
            yield next(line.split()[1] for line in process.stdout if line.startswith("address")), nodes
            process.stdin.close()


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "hubquant", *map(str, arguments)], capture_output=True, text=True)


def published(hub, repo):
    return {name: data for name, data in hub.files(repo).items() if name.endswith(".safetensors")}


def test_both_nodes_make_shards_with_no_shared_disk_and_the_bytes_are_the_local_ones(hub, tiny, cluster):
    (address, nodes), busy = cluster, set()
    hub.add_repo("org/model", source := tiny("qwen3_moe", shards=2))

    def hold_uploads_until_both_nodes_work(method, _):
        """Otherwise the node that starts first could make every shard."""
        while method == "PUT" and busy != set(nodes) and time.monotonic() < deadline:
            busy.update(node for node in nodes if list(node.glob("hubquant-*")))
            time.sleep(0.02)

    hub.before, deadline = hold_uploads_until_both_nodes_work, time.monotonic() + 110
    done = command("convert", "org/model", "--push", "--ray", address, "--shard-size", "30kB", "-o", "out", "--json")
    assert done.returncode == 0, done.stderr
    assert published(hub, "me/model-4bit-mlx") == weight_files(hubquant.convert(source, shard_size="30kB").output)
    assert busy == set(nodes)
    assert len(hub.repos["me/model-4bit-mlx"].commits) == 2
    assert not json.loads(done.stdout)["kept"]
    assert not Path("out").exists()
    assert not [file for node in nodes for file in node.rglob("*.safetensors")]


def test_a_shared_disk_serves_without_a_push_and_a_nodes_error_is_the_usual_one(tiny, cluster):
    source = tiny()
    done = command("convert", "tiny", "--ray", cluster[0], "--shard-size", "100kB", "-o", "out")
    assert done.returncode == 0, done.stderr
    assert weight_files("out") == weight_files(hubquant.convert(source, shard_size="100kB").output)
    rewrite(source, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    done = command("convert", source, "--ray", cluster[0], "-o", "damaged")
    assert done.returncode == 2, done.stderr
    assert "error: model.norm.weight holds NaN" in done.stderr, done.stderr


def test_a_calls_token_reaches_the_nodes_and_rays_settings_are_undone(hub, tiny, cluster, monkeypatch):
    hub.add_repo("me/model", tiny(), private=True)
    script = """
import os, signal, sys, hubquant, ray
def state():
    return dict(os.environ), signal.getsignal(signal.SIGTERM)
before = state()
hubquant.convert("me/model", push=True, ray=sys.argv[1], token=sys.argv[2], method="rtn", eval=False)
assert state() == before, (before[0].items() ^ state()[0].items(), state()[1])
"""
    monkeypatch.delenv("HF_TOKEN")
    done = subprocess.run([sys.executable, "-c", script, cluster[0], WRITE_TOKEN], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert published(hub, "me/model-4bit-mlx")


def test_a_given_importance_matrix_is_spread(tiny, cluster):
    source = tiny()
    write_gguf("x.gguf", made_up_entries(first_file(hubquant.convert(source, format="gguf"))))
    done = command("convert", source, "--imatrix", "x.gguf", "--ray", cluster[0], "--shard-size", "100kB", "-o", "out")
    assert done.returncode == 0, done.stderr
    assert weight_files("out") == weight_files(hubquant.convert(source, shard_size="100kB", imatrix="x.gguf").output)


@pytest.mark.defaults
def test_a_mirrors_models_are_spread(hub, tiny, cluster):
    sources = {name: tiny(name=name, seed=seed) for seed, name in enumerate(("one", "two"))}
    for name, source in sources.items():
        (source / "README.md").write_text("---\nlicense: mit\n---\n")
        hub.add_repo(f"org/{name}", source)
    entries = (f'[[model]]\nsource = "org/{name}"\npresets = ["4bit"]\n' for name in sources)
    Path("mirror.toml").write_text('namespace = "me"\n' + "".join(entries))
    done = command("mirror", "mirror.toml", "--ray", cluster[0])
    assert done.returncode == 0, done.stderr
    assert "2 machines" in done.stderr, done.stderr
    for name, source in sources.items():
        assert published(hub, f"me/{name}-4bit-mlx") == weight_files(hubquant.convert(source).output)


def test_calibration_is_not_spread(tiny, cli):
    cli("convert", tiny(), "--ray", "127.0.0.1:1", "--method", "gptq").refused("--ray cannot help")
