"""From hub to hub on loopback, through a small disk and a slow link; and the requests that real models take."""

import os
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from measure import HUBQUANT, run
from synthetic import write_llama

RATE, MAX_DISK = 400 * 10**6 // 8, 400 * 10**6
CHOICES = ("--shard-size", "100MB", "--method", "rtn", "--no-eval")
DOWNLOAD = "import huggingface_hub as hub; hub.snapshot_download('org/model')"


def disk_used(folder: Path) -> int:
    total = 0
    for root, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += Path(root, name).lstat().st_size
    return total


def hub_to_hub(scratch: Path) -> None:
    from support.hub import WRITE_TOKEN, Hub

    size = write_llama(source := scratch / "source", layers=36)
    hub = Hub(scratch / "hub")
    hub.add_repo("org/model", source)
    hub.rate, machine = RATE, scratch / "machine"
    machine.mkdir()
    os.environ.pop("HF_HUB_CACHE", None)
    os.environ.update(HF_ENDPOINT=hub.url, HF_TOKEN=WRITE_TOKEN, HF_HUB_DISABLE_XET="1")
    os.environ.update(HF_HOME=str(machine), TMPDIR=str(machine))
    os.sync()

    used, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            used.append(disk_used(machine))

    threading.Thread(target=watch).start()
    relayed = run([HUBQUANT, "convert", "org/model", *CHOICES, "-o", machine / "out", "--push", "--max-disk", MAX_DISK])
    done.set()
    hashes = {name: blob.sha256 for name, blob in hub.repos.pop("me/model-4bit-mlx").at("main").files.items()}
    hub.lfs.clear()  # Or the upload below would have nothing to send.

    stages = {
        "download": run([sys.executable, "-c", DOWNLOAD]),
        "convert": run([HUBQUANT, "convert", "org/model", *CHOICES, "-o", scratch / "local"]),
        "upload": run([HUBQUANT, "push", scratch / "local", "--no-eval"]),
    }
    pushed = hub.repos["me/model-4bit-mlx"].at("main").files
    assert hashes == {name: blob.sha256 for name, blob in pushed.items()}, "the two ways published different files"
    hub.close()
    slowest = max(each.seconds for each in stages.values())
    print(
        f"{size / 1e9:.2f} GB at {RATE * 8 / 1e6:.0f} Mbit/s. Alone: "
        + "; ".join(f"{n} {r}" for n, r in stages.items())
    )
    print(
        f"Hub to hub: {relayed}, {max(used) / 1e6:.0f} MB of disk, {relayed.seconds / slowest:.2f} x the slowest stage"
    )


def requests(scratch: Path) -> None:
    from support.request_count import LAYOUTS, count_requests

    for model in ("Qwen3.5-122B-A10B", "DeepSeek-V4.1-Flash"):
        for layout in LAYOUTS:
            for preset, room in (("2.5bpw", 45), ("4bit", 45), ("4bit", 11)):
                folder = Path(tempfile.mkdtemp(dir=scratch))
                count = count_requests(folder, model, layout, room * 10**9, preset=preset)
                print(f"{model}, {layout}, {preset}, {room} GB or the floor: {count}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if "requests" not in sys.argv:
            hub_to_hub(Path(folder))
        if "time" not in sys.argv:
            requests(Path(folder))
