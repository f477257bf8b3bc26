"""Gets a source's description from the cache, or from a child process that derives and checks the description.

Deriving imports mlx-lm, torch and transformers. In the main process, these imports would add seconds to every
conversion, and would take most of its memory.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from hubquant.cache import load_cached, save_cached
from hubquant.errors import HubquantError, UnsupportedError
from hubquant.model.architecture import Architecture
from hubquant.model.entries import Checkpoint, Shape
from hubquant.plugin_tools.deriving.description import DerivedArchitecture, Description
from hubquant.progress import Progress
from hubquant.text import install_command

_CACHE = "proofs-3"  # Raise the number when shrunken_check.py gets stricter, to invalidate cached results.
_LIBRARIES = ("hubquant", "mlx", "mlx-lm", "mlx-vlm", "torch", "transformers", "auto-round", "compressed-tensors")
_OTHER_TASKS = re.compile(r"ForMaskedLM|ForPreTraining|Classification|ForQuestionAnswering|ForCTC|ForObjectDetection")

# The descriptions that this process is checking, by `DerivationRequest.key`. The check converts a shrunken copy. That
# conversion finds its description here, and so does not start another child process.
being_checked: dict[str, Description] = {}


@dataclass(frozen=True)
class DerivationRequest:
    """The input of the child process: a format, and the source's config and tensor shapes."""

    format: str
    config: dict[str, Any]
    shapes: dict[str, Shape]

    @property
    def key(self) -> str:
        """A hash of the format, the config and the shapes."""
        return xxhash.xxh3_128_hexdigest(json.dumps([self.format, self.config, self.shapes], sort_keys=True).encode())


@dataclass(frozen=True)
class DerivationResult:
    """The result of a `DerivationRequest`: a checked `description`, or else the error message in `refusal`."""

    description: Description | None = None
    refusal: str = ""


def check_known(config: Mapping[str, Any]) -> None:
    """Refuse a source that is not a language model, or whose family the libraries lack. This imports no library."""
    model_type = config["model_type"]
    if config.get("is_encoder_decoder") or _OTHER_TASKS.search(str(config.get("architectures"))):
        raise not_a_language_model(model_type)
    for extra, modules in (("calibrate", ("torch", "transformers")), ("mlx", ("mlx_lm",))):
        if not all(map(find_spec, modules)):
            raise UnsupportedError(
                f"No plugin describes the model_type {model_type!r}. To derive it from {modules[-1]}, run: "
                f"{install_command(extra)}"
            )
    if not _is_known_to_libraries(model_type):
        raise UnsupportedError(
            f"config.json has the unknown model_type {model_type!r}: no plugin describes it, and no installed mlx-lm, "
            "mlx-vlm or transformers knows it. Update or install them, or install a plugin for that architecture."
        )


def not_a_language_model(model_type: str) -> UnsupportedError:
    """Return the error that refuses an encoder or another kind of model."""
    return UnsupportedError(
        f"The source ({model_type}) is not a decoder-only language model, and hubquant converts only those."
    )


def derive(checkpoint: Checkpoint, shapes: Mapping[str, Shape], progress: Progress) -> Architecture:
    """Return the derived architecture for a source, or raise `UnsupportedError`. Both outcomes are cached."""
    request = DerivationRequest(checkpoint.format, dict(checkpoint.config), dict(shapes))
    if request.key in being_checked:
        return DerivedArchitecture(being_checked[request.key])
    try:
        result = msgspec.convert(load_cached(_CACHE, _cache_key(request)), DerivationResult)
    except msgspec.ValidationError:
        progress.say(
            f"No plugin describes {checkpoint.config['model_type']}: deriving it, and checking a shrunken copy"
        )
        result = _derive_in_subprocess(request)
        save_cached(_CACHE, _cache_key(request), asdict(result))
    if not result.description:
        raise UnsupportedError(result.refusal)
    return DerivedArchitecture(result.description)


def _cache_key(request: DerivationRequest) -> object:
    """Return the request's hash together with the versions of the libraries that the result depends on."""
    versions = []
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{library} {version(library)}")
    return request.key, versions


def _derive_in_subprocess(request: DerivationRequest) -> DerivationResult:
    """Derive and check a description in a child process, which runs worker.py. Return the result."""
    with tempfile.TemporaryDirectory(prefix="hubquant-derive-") as folder:
        Path(folder, "request.json").write_text(json.dumps(asdict(request)))
        command = [sys.executable, "-P", "-m", "hubquant.plugin_tools.deriving.worker"]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2] or "it was killed, perhaps for lack of memory"
            raise HubquantError(f"The process that derives {request.config['model_type']} failed ({cause}). Try again.")
        return msgspec.convert(json.loads(Path(folder, "result.json").read_bytes()), DerivationResult)


def _is_known_to_libraries(model_type: str) -> bool:
    """Return whether an MLX library has a module of this name, or any library's table of model types lists the name."""
    *mlx_libraries, transformers = (
        Path(str(spec.origin)).parent for name in ("mlx_lm", "mlx_vlm", "transformers") if (spec := find_spec(name))
    )
    if model_type in {path.stem for library in mlx_libraries for path in (library / "models").iterdir()}:
        return True
    tables = (*(library / "utils.py" for library in mlx_libraries), *transformers.glob("models/auto/*auto*.py"))
    return any(f'"{model_type}"' in path.read_text(encoding="utf-8") for path in tables)
