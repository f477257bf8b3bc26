"""Checks a folder against itself: manifest, index, config and shards must tell one story."""

from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from hubquant.errors import InputError, VerificationError
from hubquant.formats import FORMATS, Format
from hubquant.sources.folder import Folder
from hubquant.sources.shards import find_shards, read_tensors
from hubquant.sources.store import Store, read_file, stored_checksum
from hubquant.values.checksum import file_checksum
from hubquant.values.files import CONFIG, DRAFTER, INDEX, MANIFEST, is_model_file, is_shard
from hubquant.values.json_text import parse_object
from hubquant.values.manifest import Manifest, parse_manifest
from hubquant.values.plan import Tensor
from hubquant.values.text import matches
from hubquant.verification.side_files import fault_in

_FAULTS_SHOWN = 10
_VOCABULARIES = ("*.model", "*.model.v*", "*.tiktoken", "merges.txt", "vocab.txt")  # People add to them, and never cut.


@dataclass(frozen=True)
class Output:
    """A finished artifact."""

    folder: Store
    manifest: Manifest

    @property
    def format(self) -> Format:
        return FORMATS[self.manifest.settings["format"]]

    @property
    def shards(self) -> list[str]:
        return [file for file in self.manifest.files if is_shard(file)]

    @property
    def weight_bytes(self) -> int:
        return sum(self.manifest.files[file] for file in self.shards)


def open_outputs(path: Path) -> list[Output]:
    """The artifacts in a folder, the main model first."""
    outputs = [
        Output(Folder(folder), parse_manifest((folder / MANIFEST).read_bytes(), str(folder / MANIFEST)))
        for folder in (path, path / DRAFTER)
        if (folder / MANIFEST).is_file()
    ]
    if not outputs or ((path / CONFIG).exists() and not (path / MANIFEST).is_file()):
        fault = f"has no {MANIFEST}" if path.is_dir() else "is not a folder"
        raise InputError(f"{path} {fault}. Give a folder that `hubquant convert` has finished.")
    if len({output.manifest.source.title for output in outputs}) > 1:
        raise InputError(f"{path / DRAFTER} is the drafter of another model than {path}. Move it out of that folder.")
    if any(output.manifest.settings.get("format") not in FORMATS for output in outputs):
        raise InputError(f"{path} is in a format that this hubquant does not know. Update hubquant.")
    return outputs


def check_structure(output: Output) -> dict[str, Tensor]:
    """Reads only the shards' headers. Returns the artifact's tensors."""
    folder, manifest = output.folder, output.manifest
    fail_on(output.folder, _file_faults(output))
    try:
        tensors = read_tensors(folder, output.shards)
        _, weight_map = find_shards(folder)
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
    places = {name: tensor.file for name, tensor in tensors.items()}
    faults += [f"{INDEX} is wrong about {n}" for n in sorted({n for n, _ in places.items() ^ weight_map.items()})]
    fail_on(output.folder, faults)
    return tensors


def check_checksums(output: Output, tensors: Collection[Tensor], threads: int, advance: Callable[[int], None]) -> None:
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


def check_side_files(output: Output) -> list[str]:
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


def _file_faults(output: Output) -> list[str]:
    present: Mapping[str, int] = output.folder.files
    faults = [f"{file} is missing" for file in output.manifest.files if file not in present]
    for file in filter(is_shard, present):
        if file not in output.manifest.files:
            faults.append(f"{file} is not part of the model, and a loader would read it")
        elif present[file] != (size := output.manifest.files[file]):
            change = "truncated" if present[file] < size else "changed"
            faults.append(f"{file} was {change}: it has {present[file]:,} bytes instead of {size:,}")
    return faults
