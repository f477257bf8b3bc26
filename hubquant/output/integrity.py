"""Checks an output against itself: the manifest, the index, the config and the weight files must agree."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from hubquant.checkpoints.file_store import FileStore, header_bytes, read_file, tensor_checksum
from hubquant.checkpoints.folder import Folder
from hubquant.checkpoints.source import read_tensors
from hubquant.errors import InputError, VerificationError
from hubquant.formats.format import Format
from hubquant.json_text import parse_object
from hubquant.model.tensors import Tensor
from hubquant.model.weights import DRAFTER
from hubquant.output.side_file_checks import fault_in
from hubquant.records.checksum import file_checksum
from hubquant.records.files import CONFIG, IMATRIX_FILE, MANIFEST, is_gguf, is_model_file, is_shard, is_weight_file
from hubquant.records.manifest import Manifest, parse_manifest
from hubquant.registry import load_plugins
from hubquant.text import matches

_FAULTS_SHOWN = 10
# People extend these files but never shorten them, so a shorter file is a truncated one.
_VOCABULARIES = ("*.model", "*.model.v*", "*.tiktoken", "merges.txt", "vocab.txt")


@dataclass(frozen=True)
class StoredArtifact:
    """A finished artifact: the main model, the drafter, or one variant of a GGUF folder."""

    folder: FileStore
    manifest: Manifest

    @property
    def format(self) -> Format:
        return load_plugins().formats[self.manifest.settings.format]

    @property
    def shards(self) -> list[str]:
        return [file for file in self.manifest.files if is_weight_file(file)]

    @property
    def weight_bytes(self) -> int:
        return sum(self.manifest.files[file] for file in self.shards)

    @property
    def companions(self) -> dict[str, "StoredArtifact"]:
        """The files that this variant shares with the others, such as the vision projector, by part."""
        records = self.manifest.companions.items()
        return {part: StoredArtifact(self.folder, self.manifest.of_companion(record)) for part, record in records}

    def read_tensors(self) -> dict[str, Tensor]:
        return read_tensors(self.folder, self.shards, parse=self.format.container.read_header)


def open_outputs(path: Path) -> list[StoredArtifact]:
    """Open the artifacts in a folder, the main model first.

    For a GGUF folder, return the variants whose files are present. For one GGUF file, return only its variant.
    """
    if is_gguf(path.name) and not path.is_dir():
        if not path.exists():
            raise InputError(f"{path} does not exist. Download or convert it again, or give another file.")
        beside = open_outputs(path.parent)
        if named := [each for each in beside if path.name in each.manifest.files]:
            return named
        if path.name in beside[0].manifest.companion_files:
            raise InputError(
                f"{path} is no model by itself, and goes with each preset. Give its folder or a preset's file."
            )
        raise InputError(f"{path} is not among the files in the {MANIFEST} beside it. Give one that hubquant made.")
    outputs = [
        each for folder in (path, path / DRAFTER) if (folder / MANIFEST).is_file() for each in _open_manifest(folder)
    ]
    if not outputs or ((path / CONFIG).exists() and not (path / MANIFEST).is_file()):
        fault = f"has no {MANIFEST}" if path.is_dir() else "is not a folder"
        raise InputError(f"{path} {fault}. Give a folder that `hubquant convert` has finished.")
    if len({output.manifest.source.title for output in outputs}) > 1:
        raise InputError(f"{path / DRAFTER} is the drafter of another model than {path}. Move it out of that folder.")
    if any(output.manifest.settings.format not in load_plugins().formats for output in outputs):
        raise InputError(
            f"{path} is in a format that this hubquant does not know. Update hubquant, or install that format's plugin."
        )
    return outputs


def _open_manifest(path: Path) -> list[StoredArtifact]:
    """Open the artifacts of one manifest. A variant may be missing, because people download only the one they want."""
    folder, manifest = Folder(path), parse_manifest((path / MANIFEST).read_bytes(), str(path / MANIFEST))
    if IMATRIX_FILE not in folder.files:  # A model runs without the importance matrix.
        manifest = manifest.without_file(IMATRIX_FILE)
    present = {part: companion for part, companion in manifest.companions.items() if companion.file in folder.files}
    manifest = replace(manifest, companions=present)  # A model can read text without its companions.
    outputs = [StoredArtifact(folder, each) for each in (manifest.variants if manifest.variant else [manifest])]
    return [each for each in outputs if not folder.files.keys().isdisjoint(each.shards)] or outputs[:1]


def check_structure(output: StoredArtifact) -> dict[str, Tensor]:
    """Check that all files are there and that their headers fit the manifest. Return the artifact's tensors."""
    folder, manifest, container = output.folder, output.manifest, output.format.container
    raise_for_faults(output.folder, _file_faults(output))
    try:
        tensors = output.read_tensors()
        index_faults = container.index_faults(partial(read_file, folder), tensors)
        faults = [] if container.holds_config else _config_faults(output, tensors)
        faults += _header_faults(output, tensors)
    except InputError as error:
        faults = [str(error)]
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        faults = [f"the quantization settings in {CONFIG} are damaged ({error!r})"]
    raise_for_faults(output.folder, faults)

    faults += [f"{name} is missing" for name in manifest.tensors if name not in tensors]
    faults += [f"{name} was not written by the conversion" for name in tensors if name not in manifest.tensors]
    raise_for_faults(output.folder, faults + index_faults)
    return tensors


def _config_faults(output: StoredArtifact, tensors: Mapping[str, Tensor]) -> list[str]:
    config, file = parse_object(read_file(output.folder, CONFIG), CONFIG), output.format.settings_file
    differing = {name for name, _ in output.format.declared(config, tensors).items() ^ output.manifest.schemes.items()}
    faults = [f"{CONFIG}, the tensors and the plan disagree about {name}" for name in sorted(differing)]
    # GPTQModel reads its own settings file, while other loaders read the config. So the two must agree.
    if file and parse_object(read_file(output.folder, file), file) != config["quantization_config"]:
        faults.append(f"{file} and {CONFIG} disagree")
    return faults


def _header_faults(output: StoredArtifact, tensors: Mapping[str, Tensor]) -> list[str]:
    container, checksums = output.format.container, output.manifest.header_checksums
    tensors_by_file = defaultdict(list)
    for tensor in tensors.values():
        tensors_by_file[tensor.file].append(tensor)
    faults = []
    for file in output.shards:
        header = header_bytes(output.folder, file, tensors_by_file[file])
        if container.holds_config and file_checksum(file, header) != checksums.get(file):
            faults.append(f"the header of {file}, which holds the settings and the tokenizer, is not what was written")
        faults += container.metadata_faults(file, header)
    return faults


def check_checksums(
    output: StoredArtifact, tensors: Collection[Tensor], threads: int, advance: Callable[[int], None]
) -> None:
    """Read every tensor, and compare its checksum with the manifest's."""
    faults = []
    with ThreadPoolExecutor(threads) as pool:
        try:
            sums = pool.map(lambda tensor: tensor_checksum(output.folder, tensor), tensors)
            for tensor, checksum in zip(tensors, sums, strict=True):
                if checksum != output.manifest.tensors[tensor.name]:
                    faults.append(f"{tensor.name} in {tensor.file} is not what was written")
                advance(tensor.nbytes)
        finally:
            pool.shutdown(cancel_futures=True)
    raise_for_faults(output.folder, faults)
    advance(output.weight_bytes - sum(tensor.nbytes for tensor in tensors))


def check_side_files(output: StoredArtifact) -> list[str]:
    """Return a note on each edited or added small file. Fail if one is broken, or if the config was changed."""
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
    raise_for_faults(folder, faults)
    return notes


def raise_for_faults(folder: FileStore, faults: Iterable[str]) -> None:
    """Raise a VerificationError that lists the first faults, if there are any."""
    if found := list(faults):
        more = [f"and {len(found) - _FAULTS_SHOWN} more"] if len(found) > _FAULTS_SHOWN else []
        lines = "".join(f"\n  {fault}" for fault in found[:_FAULTS_SHOWN] + more)
        raise VerificationError(f"{folder.path} is not sound. Download or convert it again.{lines}")


def _file_faults(output: StoredArtifact) -> list[str]:
    """List the files that are missing, and the weight files that are extra or have the wrong size."""
    present: Mapping[str, int] = output.folder.files
    faults = [f"{file} is missing" for file in output.manifest.files if file not in present]
    # A shared folder also has other variants' files, which a loader of this variant ignores.
    loaded = output.shards if output.manifest.variant else filter(is_shard, present)
    for file in (file for file in loaded if file in present):
        if file not in output.manifest.files:
            faults.append(f"{file} is not part of the model, and a loader would read it")
        elif present[file] != (size := output.manifest.files[file]):
            change = "truncated" if present[file] < size else "changed"
            faults.append(f"{file} was {change}: it has {present[file]:,} bytes instead of {size:,}")
    return faults
