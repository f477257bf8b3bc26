"""What the tests of a mirror's memory share: the smallest source, and a machine that has never run before."""

import os
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from support.tiny import write_tiny

STATE = "me/hubquant-mirror-state"
MARK = "model.norm.weight"  # No preset quantizes it, so a copy shows which version it was made from.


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
