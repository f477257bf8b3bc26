"""Runs a function on the machines of a Ray cluster. Ray does the scheduling, and retries when a machine dies."""

import logging
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from threading import current_thread, main_thread
from types import ModuleType
from typing import Any, TypeVar

from hubquant.current_call import Call, Token, current_call, running, set_variable
from hubquant.errors import HubquantError, InputError
from hubquant.progress import Progress
from hubquant.text import install_command

T = TypeVar("T")
R = TypeVar("R")
# Prefixes of the environment variables that workers inherit: the Hub client's, and those that limit Xet's memory.
_INHERITED_VARIABLES = (
    "HF_ENDPOINT",
    "HF_HUB_DISABLE_XET",
    *(f"HF_XET_{group}_" for group in ("DATA", "CLIENT", "SHARD", "RECONSTRUCTION")),
)


@contextmanager
def _connect(address: str) -> Iterator[ModuleType]:
    """Join the cluster, and yield the `ray` module. A program that has joined a cluster already stays in that one."""
    try:
        import ray
    except ImportError as error:
        raise InputError(f"--ray needs Ray. Run: {install_command('ray')}") from error
    if ray.is_initialized():
        yield ray
        return
    with _restoring_process_settings():
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(f"--ray {address}: no cluster could be joined ({error}). Check `ray status`.") from error
        try:
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def _restoring_process_settings() -> Iterator[None]:
    """Restore the handler of SIGTERM and the choice of a debugger, which `ray.init` sets and `ray.shutdown` leaves."""
    handler, debugger = signal.getsignal(signal.SIGTERM), os.environ.get("PYTHONBREAKPOINT")
    try:
        yield
    finally:
        if handler is not None and current_thread() is main_thread():
            signal.signal(signal.SIGTERM, handler)
        set_variable("PYTHONBREAKPOINT", debugger)


def spread(address: str, function: Callable[[T], R], items: Iterable[T], progress: Progress) -> Iterator[R]:
    """Call the function on each item somewhere in the cluster, and yield the results as they finish.

    A machine takes one item at a time, because each call uses all of the machine's cores and disk.
    """
    from hubquant.checkpoints.hub_calls import token

    with _connect(address) as ray:
        cores = [node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        progress.say(f"Working on {len(cores)} machine{'s' * (len(cores) != 1)} of the Ray cluster")
        variables = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED_VARIABLES)}
        task = ray.remote(num_cpus=min(cores, default=1), runtime_env={"env_vars": variables})(_run_on_worker)
        # The token is not sent with the environment variables, because Ray displays those.
        shared = ray.put((function, version("hubquant"), token() or current_call().token))
        waiting = [task.remote(shared, item) for item in items]
        failure = None
        try:
            while waiting:
                (done,), waiting = ray.wait(waiting)
                try:
                    yield ray.get(done)
                except ray.exceptions.RayError as error:
                    if isinstance(cause := getattr(error, "cause", None), HubquantError | OSError):
                        raise cause from error
                    failure = cause or error  # A worker may keep dying, and the others may still finish.
            if failure:
                raise HubquantError(
                    f"The Ray cluster failed ({failure}). Check that each machine has this version of hubquant, "
                    "and run the command again."
                ) from failure
        finally:
            for pending in waiting:
                ray.cancel(pending)


def _run_on_worker(shared: tuple[Callable[[Any], Any], str, Token], item: Any) -> Any:
    function, expected, token = shared
    if (installed := version("hubquant")) != expected:
        raise InputError(f"A machine of the cluster has hubquant {installed}. Install {expected} on all of them.")
    with running(Call(token)):
        return function(item)
