"""Checks a folder against itself: manifest, index, config and shards must tell one story."""

from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hubquant.errors import InputError, VerificationError
from hubquant.formats.base import Format
from hubquant.json_text import parse_object
from hubquant.model.tensors import Tensor
from hubquant.model.weights import DRAFTER
from hubquant.records.checksum import file_checksum
from hubquant.records.files import CONFIG, MANIFEST, is_model_file, is_shard
from hubquant.records.manifest import Manifest, parse_manifest
from hubquant.registry import load_plugins
from hubquant.sources.folder import Folder
from hubquant.sources.shards import read_tensors
from hubquant.sources.store import Store, read_file, stored_checksum
from hubquant.text import matches
from hubquant.verification.side_files import fault_in

_FAULTS_SHOWN = 10
_VOCABULARIES = ("*.model", "*.model.v*", "*.tiktoken", "merges.txt", "vocab.txt")  # People add to them, and never cut.


@dataclass(frozen=True)
class StoredArtifact:
    """A finished artifact."""

    folder: Store
    manifest: Manifest

    @property
    def format(self) -> Format:
        return load_plugins().formats[self.manifest.settings["format"]]

    @property
    def shards(self) -> list[str]:
        return [file for file in self.manifest.files if is_shard(file)]

    @property
    def weight_bytes(self) -> int:
        return sum(self.manifest.files[file] for file in self.shards)

    def read_tensors(self) -> dict[str, Tensor]:
        return read_tensors(self.folder, self.shards, parse=self.format.container.read_header)


def open_outputs(path: Path) -> list[StoredArtifact]:
    """The artifacts in a folder, the main model first."""
    outputs = [
        StoredArtifact(Folder(folder), parse_manifest((folder / MANIFEST).read_bytes(), str(folder / MANIFEST)))
        for folder in (path, path / DRAFTER)
        if (folder / MANIFEST).is_file()
    ]
    if not outputs or ((path / CONFIG).exists() and not (path / MANIFEST).is_file()):
        fault = f"has no {MANIFEST}" if path.is_dir() else "is not a folder"
        raise InputError(f"{path} {fault}. Give a folder that `hubquant convert` has finished.")
    if len({output.manifest.source.title for output in outputs}) > 1:
        raise InputError(f"{path / DRAFTER} is the drafter of another model than {path}. Move it out of that folder.")
    if any(output.manifest.settings.get("format") not in load_plugins().formats for output in outputs):
        raise InputError(
            f"{path} is in a format that this hubquant does not know. Update hubquant, or install that format's plugin."
        )
    return outputs


def check_structure(output: StoredArtifact) -> dict[str, Tensor]:
    """Reads only the shards' headers. Returns the artifact's tensors."""
    folder, manifest = output.folder, output.manifest
    fail_on(output.folder, _file_faults(output))
    try:
        tensors = output.read_tensors()
        index_faults = output.format.container.index_faults(partial(read_file, folder), tensors)
        config = parse_object(read_file(folder, CONFIG), CONFIG)
        declared = output.format.declared(config, tensors)
        differing = {name for name, _ in declared.items() ^ manifest.schemes.items()}
        faults = [f"{CONFIG}, the tensors and the plan disagree about {name}" for name in sorted(differing)]
        # GPTQModel believes its own file, and the other loaders the config.
        if (file := output.format.settings_file) and parse_object(read_file(folder, file), file) != config[
            "quantization_config"
        ]:
            faults.append(f"{file} and {CONFIG} disagree")
    except InputError as error:
        faults = [str(error)]
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        faults = [f"the quantization settings in {CONFIG} are damaged ({error!r})"]
    fail_on(output.folder, faults)

    faults += [f"{name} is missing" for name in manifest.tensors if name not in tensors]
    faults += [f"{name} was not written by the conversion" for name in tensors if name not in manifest.tensors]
    fail_on(output.folder, faults + index_faults)
    return tensors


def check_checksums(
    output: StoredArtifact, tensors: Collection[Tensor], threads: int, advance: Callable[[int], None]
) -> None:
    faults = []
    with ThreadPoolExecutor(threads) as pool:
        try:
            sums = pool.map(lambda tensor: stored_checksum(output.folder, tensor), tensors)
            for tensor, checksum in zip(tensors, sums, strict=True):
                if checksum != output.manifest.tensors[tensor.name]:
                    faults.append(f"{tensor.name} in {tensor.file} is not what was written")
                advance(tensor.nbytes)
        finally:
            pool.shutdown(cancel_futures=True)
    fail_on(output.folder, faults)
    advance(output.weight_bytes - sum(tensor.nbytes for tensor in tensors))


def check_side_files(output: StoredArtifact) -> list[str]:
    """Returns a note on each file that was edited or added. That is no fault, unless it is broken or is the config."""
    folder, manifest = output.folder, output.manifest
    notes, faults = [], []
    unlisted = [file for file in folder.files if file not in (*manifest.files, MANIFEST)]
    added = [file for file in unlisted if is_model_file(file) or ("/" not in file and file.endswith("config.json"))]
    for file in (*manifest.file_checksums, *added):
        data = read_file(folder, file)
        if file in added:
            notes.append(f"{folder.path / file} was added after the conversion. A push leaves it out.")
        elif file_checksum(file, data) != manifest.file_checksums[file]:
            notes.append(f"{folder.path / file} was edited after the conversion.")
        else:
            continue
        if file == CONFIG:
            faults.append(f"{CONFIG} is not what was written")
        elif fault := fault_in(file, data):
            faults.append(fault)
        elif matches(file, *_VOCABULARIES) and len(data) < manifest.files.get(file, 0):
            faults.append(f"{file} is shorter than it was written.")
    fail_on(folder, faults)
    return notes


def fail_on(folder: Store, faults: Iterable[str]) -> None:
    if found := list(faults):
        more = [f"and {len(found) - _FAULTS_SHOWN} more"] if len(found) > _FAULTS_SHOWN else []
        lines = "".join(f"\n  {fault}" for fault in found[:_FAULTS_SHOWN] + more)
        raise VerificationError(f"{folder.path} is not sound. Download or convert it again.{lines}")


def _file_faults(output: StoredArtifact) -> list[str]:
    present: Mapping[str, int] = output.folder.files
    faults = [f"{file} is missing" for file in output.manifest.files if file not in present]
    for file in filter(is_shard, present):
        if file not in output.manifest.files:
            faults.append(f"{file} is not part of the model, and a loader would read it")
        elif present[file] != (size := output.manifest.files[file]):
            change = "truncated" if present[file] < size else "changed"
            faults.append(f"{file} was {change}: it has {present[file]:,} bytes instead of {size:,}")
    return faults
