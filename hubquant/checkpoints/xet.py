"""Keeps Xet, the Hub client's default way to move large files, within `--max-memory`.

By default Xet takes over a gigabyte. It is configured through environment variables, which it reads once, when the
client starts the process's one Xet session. A later run that has less memory to spare cannot shrink that session, so
such a run transfers without Xet.
"""

import os
import sys
from math import inf

from hubquant.current_call import current_call, restore_later, set_variable
from hubquant.text import format_size

_MB = 10**6
# Upper bounds on an upload's memory in hf_xet 1.8, which holds two 64 MiB blocks per file and one per connection.
_BASE, _PER_FILE, _PER_CONNECTION = 170 * _MB, 200 * _MB, 80 * _MB
LEAST_MEMORY = _BASE + _PER_FILE + _PER_CONNECTION
_MEMORY_FOR_ANOTHER_FILE = 1500 * _MB  # The network is usually the limit, so memory goes to connections first.
_AMPLE_MEMORY = 80_000 * _MB  # Xet's high-performance mode has buffers of 64 GB.
_MAX_FILES, _MAX_CONNECTIONS, _MAX_BUFFER, _MAX_INDEX = 8, 64, 2000 * _MB, 1 << 26  # Xet's defaults.
_MAX_FILE_WITHOUT_XET = 50_000 * _MB
_DISABLE = "HF_HUB_DISABLE_XET"
_user_settings: dict[str, str | None] = {}  # The values that our settings replaced in the environment.
_session_memory: float = inf  # The memory that the Xet session may take, once the client has started it.


def limit_xet(spare: int | None, largest_file: int) -> None:
    """Limit transfers to `spare` bytes of memory until the next call. With None, restore the user's own settings."""
    global _session_memory
    _restore_user_settings()
    if not _has_session():
        _session_memory = inf
    if spare is None or spare >= _AMPLE_MEMORY or _is_disabled():
        return
    needed = _session_memory if _has_session() else max(spare, LEAST_MEMORY)
    if needed > spare and largest_file <= _MAX_FILE_WITHOUT_XET:
        _override({_DISABLE: "1"})  # Git LFS and plain downloads stream, and take almost no memory.
        _set_client_disabled(True)
        return
    if needed > spare:
        _warn_of_excess(needed - spare, largest_file)
    if needed < inf:
        _session_memory = needed
        _override(_settings_for(int(needed)))


def _has_session() -> bool:
    """Return whether the client has started its Xet session. The client imports hf_xet only to do that."""
    return "hf_xet" in sys.modules


def _warn_of_excess(excess: float, largest_file: int) -> None:
    if _has_session():
        amount, remedy = "", "An earlier transfer started Xet with more memory. Convert this model in a new process."
    else:
        amount, remedy = f" by up to {format_size(excess)}", "Raise the limit."
    current_call().warn(
        f"A push would exceed --max-memory{amount}, because a shard of {format_size(largest_file)} needs Xet. {remedy}"
    )


def _settings_for(spare: int) -> dict[str, str]:
    """Return the environment variables that keep Xet within `spare` bytes, which must be at least LEAST_MEMORY."""
    files = min(1 + spare // _MEMORY_FOR_ANOTHER_FILE, _MAX_FILES)
    connections = min((spare - _BASE - files * _PER_FILE) // _PER_CONNECTION, _MAX_CONNECTIONS)
    buffer = min(spare // 2, _MAX_BUFFER)  # A download takes about a third more than its buffer.
    numbers = {
        "HF_XET_DATA_MAX_CONCURRENT_FILE_INGESTION": files,
        "HF_XET_CLIENT_AC_MIN_UPLOAD_CONCURRENCY": 1,
        "HF_XET_CLIENT_AC_INITIAL_UPLOAD_CONCURRENCY": min(connections, 2),
        "HF_XET_CLIENT_AC_MAX_UPLOAD_CONCURRENCY": connections,
        # The index of chunks that were sent before grows with every push, by a few dozen bytes per chunk.
        "HF_XET_SHARD_CHUNK_INDEX_TABLE_MAX_SIZE": min(spare // 1000, _MAX_INDEX),
        "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_SIZE": buffer,
        "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_PERFILE_SIZE": 0,
        "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_LIMIT": buffer,
    }
    return {name: str(number) for name, number in numbers.items()}


def _override(settings: dict[str, str]) -> None:
    restore_later("xet", lambda: limit_xet(None, 0))
    _user_settings.update({name: os.environ.get(name) for name in settings})
    os.environ.update(settings)


def _restore_user_settings() -> None:
    if _DISABLE in _user_settings:
        _set_client_disabled(False)
    for name, value in _user_settings.items():
        set_variable(name, value)
    _user_settings.clear()


def _is_disabled() -> bool:
    """Return whether the user has turned Xet off."""
    if constants := sys.modules.get("huggingface_hub.constants"):
        return bool(constants.HF_HUB_DISABLE_XET)
    return os.environ.get(_DISABLE, "").upper() in ("1", "ON", "YES", "TRUE")


def _set_client_disabled(disabled: bool) -> None:
    """Turn Xet off or on in a client that is already imported. The client reads the environment only on import."""
    if constants := sys.modules.get("huggingface_hub.constants"):
        vars(constants)[_DISABLE] = disabled
