"""What the tests of a mirror's runs share: the smallest source, and a run on a machine that has never run before."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

import hubquant
from support.tiny import write_tiny

STATE = "me/hubquant-mirror-state"
MARK = "model.norm.weight"  # No preset quantizes it, so a copy shows which version it was made from.
WATCH = '[[watch]]\nauthor = "org"\n'
PRIVATE = 'orphans = "private"\n'
A, B = "me/a-4bit-mlx", "me/b-4bit-mlx"


class Sources:
    """Makes the files of a tiny source in any version."""

    def __init__(self, folder):
        write_tiny(folder, "llama", dtype="float16", num_hidden_layers=1)
        self._files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}

    def __call__(self, version=1, license="mit", task="text-generation", nan=False, text=""):
        tensors = load(self._files["model.safetensors"])
        tensors[MARK] = np.full_like(tensors[MARK], version)
        if nan:
            tensors["model.layers.0.mlp.down_proj.weight"][-1, -1] = np.nan
        card = f"---\nlicense: {license}\npipeline_tag: {task}\n---\n{text}\n"
        return self._files | {"model.safetensors": save(tensors), "README.md": card.encode()}


def version_of(files):
    return int(load(files["model.safetensors"])[MARK][0])


def wipe_disk():
    for variable in ("HF_HUB_CACHE", "HUBQUANT_CACHE"):
        shutil.rmtree(os.environ[variable], ignore_errors=True)


def set_clock(monkeypatch, seconds):
    """Make the mirror's state take this for the time."""
    monkeypatch.setattr("hubquant.mirroring.state.time", type("Clock", (), {"time": staticmethod(lambda: seconds)}))


def model(name, keys=""):
    return f'[[model]]\nsource = "org/{name}"\n{keys}\n'


def report_of(entries, path="mirror.toml", **flags):
    wipe_disk()
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f'namespace = "me"\n{entries}')
    return hubquant.mirror(path, threads=1, **flags)


def mirror(entries=WATCH, path="mirror.toml", **flags):
    """Return each copy's status and reason as one text."""
    return {result.title: f"{result.status}: {result.reason}" for result in report_of(entries, path, **flags).results}


def statuses(entries=WATCH, path="mirror.toml", **flags):
    return {title: text.partition(":")[0] for title, text in mirror(entries, path, **flags).items()}


def public(hub):
    return sorted(name for name, repo in hub.repos.items() if name.startswith("me/") and not repo.private)


def history(hub):
    days = (data for name, data in sorted(hub.files(STATE).items()) if name.startswith("history/"))
    return [json.loads(line) for data in days for line in data.splitlines()]
