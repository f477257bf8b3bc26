"""Publishing a finished folder. The Hub's client is slow to import, so only a push imports it."""

from pathlib import Path

from hubquant.execution.checking import NO_SOURCE, check_outputs
from hubquant.execution.preparing import Location
from hubquant.execution.pushing import push_finished
from hubquant.execution.report import model_name
from hubquant.ladders.making import link_siblings
from hubquant.progress import Progress
from hubquant.records.files import CARD
from hubquant.records.reports import Published
from hubquant.records.variants import foreign_files
from hubquant.sources.store import read_file
from hubquant.text import some
from hubquant.verification.integrity import open_outputs
from hubquant_cards import sizes_in


def push(
    folder: Location,
    *,
    repo: str | None = None,
    private: bool | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> list[Published]:
    """Verify a converted folder and publish it, to the repos that `convert(push=True)` would have made."""
    from hubquant.publishing.targets import Destination

    path, progress = Path(folder).expanduser(), progress or Progress()
    outputs, folder = open_outputs(path), path if path.is_dir() else path.parent
    for note in check_outputs(outputs, lambda _: None, None, progress).notes:
        if note != NO_SOURCE:
            progress.warn(note)
    if path.is_dir() and (left_out := foreign_files(outputs[0].folder.files, [each.manifest for each in outputs])):
        progress.warn(f"A push leaves out what hubquant did not make: {some(left_out)}. `hf upload` can add it.")
    published = push_finished(outputs, folder, Destination(repo, private, force), progress)
    if not (manifest := outputs[0].manifest).is_drafter:
        is_rung = bool(sizes_in(read_file(outputs[0].folder, CARD).decode(errors="replace")))
        link_siblings(
            manifest.card.get("name") or model_name(manifest.source), [], published[-1:], progress, is_ladder=is_rung
        )
    return published
