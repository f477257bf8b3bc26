"""Installs plugins for one test."""

import sys
from pathlib import Path


def install_module(site, monkeypatch, name, code):
    """As a package `name` of version 1.0, in the folder `site`."""
    record = Path(site) / f"{name}-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[hubquant]\n{name} = {name}\n")
    (record.parent / f"{name}.py").write_text(code)
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.setitem(sys.modules, name, None)  # So that the module is forgotten after the test.
    del sys.modules[name]
