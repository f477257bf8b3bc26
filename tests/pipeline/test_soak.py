"""Conversions under seeded faults. Each must end, after reruns, with the right bytes, and main is never half written.

HUBQUANT_SOAK=200 runs that many seeds in the place of a few.
"""

import os
import random
from collections import Counter
from pathlib import Path

import pytest

import hubquant
from support.faults import HUB_FAULTS, LOCAL_FAULTS, attempt, processes
from support.outputs import read_json, weight_files
from support.tiny import write_tiny

pytestmark = pytest.mark.slow

REPOS = ("me/model-4bit-mlx", "me/model-4bit-mlx-mtp")
SHARD_SIZE = "300kB"
MODES = (
    {"push": True, "max_disk": "700kB"},
    {"push": True, "max_disk": "700kB", "forgetful": True},  # Each rerun is on another machine.
    {"push": True, "stream": True},
    {"push": True},
    {"push": True, "max_disk": "30MB", "stream": True, "forgetful": True, "method": "auto", "eval": None},
)
MET = Counter()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    source = write_tiny(folder / "model", "qwen3_5", shards=2)
    outputs = {
        method: hubquant.convert(source, output=folder / method, shard_size=SHARD_SIZE, method=method, threads=1).output
        for method in ("rtn", "auto")
    }
    yield source, {method: weight_files(output) for method, output in outputs.items()}
    print(f"\nFaults that struck: {dict(sorted(MET.items()))}")


@pytest.mark.parametrize("seed", range(int(os.environ.get("HUBQUANT_SOAK", 10))))
def test_reruns_end_with_the_right_bytes_and_main_is_never_half_written(hub, model, seed):
    (source, expected), rng = model, random.Random(seed)
    hub.add_repo("org/model", source)
    options = {"method": "rtn", "eval": False, "shard_size": SHARD_SIZE, **MODES[seed % len(MODES)]}
    # A calibration's last bits depend on the number of threads.
    options["threads"], expected = (
        rng.randint(1, 3) if options["method"] == "rtn" else 1,
        expected[options["method"]],
    )
    forgetful, faulty = options.pop("forgetful", False), rng.randint(1, 3)

    for number in range(faulty + 1):
        names = rng.sample([*HUB_FAULTS, *LOCAL_FAULTS], 2) if number < faulty else []
        struck = inject(hub, [name for name in names if name in HUB_FAULTS], rng)
        local = {name: LOCAL_FAULTS[name](rng) for name in names if name in LOCAL_FAULTS}
        output = Path(f"machine-{number * forgetful}").absolute()
        process = processes().Process(target=attempt, args=("org/model", output, options, local))
        process.start()
        process.join(120)
        hub.before = None
        hub._faults.clear()
        hub._cuts.clear()
        assert process.exitcode in (0, 1, -9, 28), "it hung, or failed with an error that is not ours"
        MET.update([*struck, *{-9: ["kill"], 28: ["full disk"]}.get(process.exitcode, [])])
        if not process.exitcode:
            break

    assert process.exitcode == 0
    for repo, prefix in zip(REPOS, ("", "mtp/"), strict=True):
        created, *published = hub.repos[repo].commits
        assert list(created.files) == [".gitattributes"]
        assert len(published) == 1
        files = hub.files(repo)
        assert {prefix + name: data for name, data in files.items() if name.endswith(".safetensors")} == {
            name: data for name, data in expected.items() if name.startswith("mtp/") == bool(prefix)
        }
        for name, data in files.items():
            Path("fetched", prefix).mkdir(parents=True, exist_ok=True)
            Path("fetched", prefix, name).write_bytes(data)
    assert ("evaluation" in read_json("fetched/hubquant.json")["measurements"]) == (options["eval"] is None)
    assert hubquant.verify("fetched", source=source).compared
    assert weight_files(output) == ({} if "max_disk" in options else expected)


def inject(hub, names, rng):
    """Arms each fault at some request of its kind. Returns the list in which it notes those that strike."""
    pending, struck = {name: rng.randrange(HUB_FAULTS[name].within) for name in names}, []
    times = rng.choice([1, 2, 50])  # More than any retrying outlasts.

    def before(method, path):
        for name in list(pending):
            if HUB_FAULTS[name].applies(method, path):
                pending[name] -= 1
                if pending[name] == -1:
                    HUB_FAULTS[name].strike(hub, method, path, times)
                    struck.append(name)

    hub.before = before
    return struck
