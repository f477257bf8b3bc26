"""Where a conversion's output goes: into a folder, through a folder to the Hub, or shard by shard to the Hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hubquant.model.weights import DRAFTER
from hubquant.output.integrity import open_outputs
from hubquant.output.output_folder import check_output, install
from hubquant.output.reconciling.reconcile import Wanted
from hubquant.pipeline.downloading import files_holding
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.writing.resources import Resources
from hubquant.progress import Progress

if TYPE_CHECKING:
    from hubquant.output.publishing.targets import Destination


@dataclass(frozen=True)
class Sink:
    """A folder in which the model is made and stays. With a `destination`, the model is also pushed from there."""

    folder: Path
    destination: "Destination | None" = None
    force: bool = False
    spares_calibration: bool = True  # An uncalibrated run leaves another command's stopped calibration in the folder.

    is_relayed = False  # True if each shard is uploaded and deleted as soon as it is whole.

    def check(self, planned: PlannedConversion, backend: str, progress: Progress) -> None:
        """Refuse a folder that holds the source or another model, and warn of what will be replaced."""
        store = planned.source.store
        weight_files = files_holding(planned.source, planned.source.tensors)
        top_files = {file for file in store.files if "/" not in file}
        source_paths = filter(None, map(store.local_path, weight_files | top_files))
        for note in check_output(self.folder, source_paths, planned.manifests(backend), self.force):
            if not self.is_relayed:
                progress.warn(note)

    def install_from(self, finished: Path, progress: Progress) -> None:
        """Move a complete and verified model from the folder `finished` into the sink's folder."""
        artifacts = {
            DRAFTER if output.manifest.is_drafter else "": Wanted.from_folder(output)
            for output in open_outputs(finished)
        }
        for note in install(self.folder, artifacts, self.force):
            progress.warn(note)


class HubSink(Sink):
    """A repo that gets each shard on a side branch as soon as it is whole. One commit then publishes them."""

    is_relayed = True


def choose_sink(folder: Path, destination: "Destination | None", force: bool, resources: Resources) -> Sink:
    """Return the sink for these options. A push with `--max-disk` or `--ray` keeps no local copy."""
    if destination and (resources.max_disk is not None or resources.ray is not None):
        return HubSink(folder, destination, force)
    return Sink(folder, destination, force)
