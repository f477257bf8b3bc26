"""The main job."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from hubquant.errors import InputError
from hubquant.execution.execute import execute
from hubquant.execution.preparing import Location, prepare
from hubquant.execution.sinks import FolderSink, Sink
from hubquant.planning.choices import Options
from hubquant.progress import Progress
from hubquant.records.reports import Conversion
from hubquant.registry import after_conversion
from hubquant.writing.resources import Resources


def convert(
    source: Location,
    *,
    output: Location | None = None,
    revision: str | None = None,
    adapter: Location | None = None,
    push: bool = False,
    repo: str | None = None,
    private: bool | None = None,
    eval: bool | Location = False,
    force: bool = False,
    backend: str = "auto",
    device: str | None = None,
    threads: int | None = None,
    max_memory: str | int | None = None,
    max_disk: str | int | None = None,
    stream: bool = False,
    ray: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Conversion:
    """Quantize a model, verify the result, write its card and, with `push`, publish it. Goes on where it stopped."""
    started, progress = time.monotonic(), progress or Progress()
    if not push and (repo is not None or private is not None):
        raise InputError("--repo, --private and --public apply to a push. Add --push, or leave them out.")
    resources = Resources(backend, device, threads, max_memory, max_disk, stream, ray)
    planned = prepare(source, revision, options, progress, adapter)
    folder = Path(planned.report.name if output is None else output).expanduser()
    sink: Sink = FolderSink(folder, force=force)
    if push:  # These import the Hub's client, which is slow.
        from hubquant.execution.hub_sink import HubSink
        from hubquant.publishing.targets import Destination

        is_relayed = not eval and (max_disk is not None or ray is not None)
        sink = (HubSink if is_relayed else FolderSink)(folder, Destination(repo, private, force), force)
    (outcome,) = execute([(planned, sink)], resources, progress, eval)
    if isinstance(outcome, Exception):
        raise outcome
    result = replace(outcome, seconds=time.monotonic() - started)
    after_conversion(result, progress)
    return result
