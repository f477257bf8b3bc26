"""What can go wrong in a run: at the Hub, and in the process itself."""

import errno
import multiprocessing
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path

import hubquant
from hubquant.pipeline.writing.shard_writer import ShardFile


@dataclass
class HubFault:
    """It strikes at one of the first `within` requests that match."""

    requests: str
    within: int
    strike: Callable

    def applies(self, method, path):
        return re.search(self.requests, f"{method} {path}")


def _failing(status, after=False):
    return lambda hub, method, path, times: hub.fail(method, re.escape(path), status, times, after)


HUB_FAULTS = {
    "cut reply": HubFault(r"GET .*\.safetensors$", 3, lambda hub, _, path, times: hub.cut(re.escape(path), times)),
    "429": HubFault("", 60, _failing(429)),
    "5xx": HubFault("", 60, _failing(503)),
    "dropped connection": HubFault("", 60, _failing(None)),
    "forgotten upload": HubFault("/commit/", 2, lambda hub, *_: hub.forget_uploads()),
    "shard commit lands and times out": HubFault("/commit/", 2, _failing(504, after=True)),
    "main commit lands and times out": HubFault("/commit/main", 2, _failing(None, after=True)),
}
LOCAL_FAULTS = {
    "kill": lambda rng: rng.randrange(60),
    "late kill": lambda rng: rng.randrange(60, 200),
    "full disk": lambda rng: rng.randrange(1_600_000),
}


def attempt(source, output, options, faults):
    """The body of a process. It ends with 0, with 1 for an error of ours, with ENOSPC, or by SIGKILL."""
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(seconds / 1000)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The client logs each retry.
    if kills := [step for name, step in faults.items() if "kill" in name]:
        _die_at(min(kills), str(output))
    if "full disk" in faults:
        _fill_disk_after(faults["full disk"])
    try:
        hubquant.convert(source, output=output, **options)
    except hubquant.HubquantError:
        os._exit(1)
    except BaseException as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            os._exit(errno.ENOSPC)
        print(repr(error), flush=True)
        os._exit(99)
    os._exit(0)


@cache
def processes():
    """Forks of a process that has done the importing."""
    context = multiprocessing.get_context("forkserver")
    commands = ["hubquant.pipeline.commands.convert", "hubquant.mirroring.run"]
    context.set_forkserver_preload(
        [*commands, "hubquant.calibration.session", "transformers.modeling_utils", "httpcore2"]
    )
    return context


def run_until_killed(command, arguments, options, step, folder):
    """Runs one of hubquant's functions in a process that SIGKILL ends at that step. Returns whether it was killed."""
    process = processes().Process(target=_run_doomed, args=(command, arguments, options, step, folder))
    process.start()
    process.join(120)
    assert process.exitcode in (0, -signal.SIGKILL), "it hung, or failed with an error that is not ours"
    return bool(process.exitcode)


def _run_doomed(command, arguments, options, step, folder):
    _die_at(step, folder)
    with suppress(hubquant.HubquantError):
        getattr(hubquant, command)(*arguments, **options)
    os._exit(0)


def _die_at(step, folder):
    """A step is a request, or a change to a file of the output."""
    import httpx2

    steps, send = count(), httpx2.Client.send

    def tick():
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.link") or (event == "open" and "w" in str(arguments[1]))
        if changes and folder in str(arguments[0]):
            tick()

    httpx2.Client.send = lambda *arguments, **keywords: (send(*arguments, **keywords), tick())[0]
    sys.addaudithook(audit)


def _fill_disk_after(room):
    """As on a real disk, the write that fills it leaves a part behind."""
    pwrite, write_bytes = os.pwrite, Path.write_bytes

    def fitting(data):
        nonlocal room
        part = data[: max(room, 0)]
        room -= len(part)
        return part

    def limited_pwrite(file, data, offset):
        if not (part := fitting(data)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(file, part, offset)

    def limited_write_bytes(path, data):
        if write_bytes(path, fitting(data)) < len(data):
            raise OSError(errno.ENOSPC, "No space left on device")

    os.pwrite, Path.write_bytes = limited_pwrite, limited_write_bytes


class _Begun(list):
    room = None


def count_shards(monkeypatch, room=None):
    """Returns a list of the shards that are begun. Its `room` is how many the disk takes before it is full."""
    names, begin = _Begun(), ShardFile.__init__
    names.room = room

    def counted(file, task, threads):
        if len(names) == names.room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        names.append(task.shard.file)
        begin(file, task, threads)

    monkeypatch.setattr(ShardFile, "__init__", counted)
    return names
