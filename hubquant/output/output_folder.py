"""Checks that an output folder may be written to, and applies the changes that `reconcile` has chosen."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from hubquant.errors import HubquantError, InputError, Outdated
from hubquant.json_text import dump_object
from hubquant.model.weights import DRAFTER
from hubquant.output.generated_files import write_files
from hubquant.output.integrity import StoredArtifact
from hubquant.output.reconciling.contents import JOURNAL, Contents, folder_contents, manifest_in
from hubquant.output.reconciling.file_rules import Action
from hubquant.output.reconciling.permission import Intent
from hubquant.output.reconciling.reconcile import Reconciliation, Wanted, reconcile, removal
from hubquant.output.reconciling.variants import label_advice, outdated_notes
from hubquant.output.staging import lock_folder
from hubquant.records.files import CARD, CONFIG, MANIFEST, OLD_CARD, REPLACED, is_gguf, is_weight_file
from hubquant.records.manifest import Manifest
from hubquant.records.provenance import is_same_model
from hubquant.text import abbreviate
from hubquant_cards import sizes_in, with_sizes

_MOST_LINKS = 40  # Linux follows at most this many symbolic links in one path.
_INCOMING = ".hubquant-incoming"  # Small files are written here first, so that a full disk leaves the folder as it was.


def check_output(output: Path, sources: Iterable[Path], drafts: Mapping[str, Manifest], force: bool) -> list[str]:
    """Refuse a folder that must not be written to, and return warnings about what will be replaced.

    `sources` are the source's files on this machine. `drafts` describes what is to be written, by artifact folder.
    """
    source_folders = {folder for file in sources for folder in _folders_on_the_way(file)}
    notes: list[str] = []
    for name, draft in drafts.items():
        folder = output / name
        if draft.variant and is_gguf(folder.name) and not folder.is_dir():
            raise InputError(
                f"-o names the folder, and the preset names the file in it. Give one such as {folder.with_suffix('')}."
            )
        if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
            raise InputError(f"{blocker} is a file, so {folder} cannot be a folder. Choose another with -o.")
        if folder.resolve() in source_folders:
            raise InputError(f"{folder} is the source itself, or holds its files. Choose another folder with -o.")
        forecast = reconcile(Wanted(draft, {}), folder_contents(folder), Intent.of(force))
        for old in forecast.displaced:
            place = folder / next(iter(old.shards)) if old.variant else folder
            if old in forecast.lost:
                backup = _backup_folder(output)
                notes.append(f"{place} holds {old.description}. Unless this run gives the same, it moves to {backup}.")
            elif old.variant and not is_same_model(old.source, draft.source):
                notes.append(f"{place} was made from another source, and cannot stay.")
            elif (old.variant or not notes) and (changes := draft.changed_settings(old)):
                notes.append(
                    f"{place} holds a conversion with other settings ({abbreviate(changes)}), which is replaced."
                    + label_advice(old, changes)
                )
    _check_other_artifact(output, drafts, force)
    return notes


def install(output: Path, wanted: Mapping[str, Wanted], force: bool = False) -> list[str]:
    """Put artifacts into their folders, the main model last. Return warnings. The caller holds the folder's lock."""
    steps: dict[str, tuple[Contents, Reconciliation]] = {}
    for name in sorted(wanted, reverse=True):
        existing = folder_contents(output / name, reads_tensors=not wanted[name].is_refresh)
        steps[name] = existing, reconcile(wanted[name], existing, Intent.of(force))
    if DRAFTER not in wanted and not wanted[""].is_refresh:  # An earlier conversion's drafter would not fit this model.
        drafter = folder_contents(output / DRAFTER, reads_tensors=True)
        if drafter.manifest or drafter.interrupted:
            steps = {DRAFTER: (drafter, removal(drafter)), **steps}

    notes = [_back_up(output, steps)] if any(plan.lost for _, plan in steps.values()) else []
    for name, (existing, plan) in steps.items():
        notes += _apply(output / name, existing, plan)
    return notes


def amend(output: StoredArtifact, change: Callable[[Manifest], Manifest]) -> list[str]:
    """Change a finished model's manifest, and its card to match. Return warnings. A failure is a warning too."""
    folder = output.folder.path
    if (folder / MANIFEST).is_symlink():
        return ["The folder is a part of the Hub cache, so its card is left as it is."]
    try:
        with lock_folder(folder):
            made = folder_contents(folder).variant_named(output.manifest.variant)
            if not made or made.tensors != output.manifest.tensors:
                raise Outdated(f"Another run has replaced the model in {folder}.")
            return install(folder, {"": Wanted(change(made), {}, saw_source=False)})
    except (OSError, HubquantError) as error:
        return [f"The figures could not be saved in the folder ({getattr(error, 'strerror', error)})."]


def _apply(folder: Path, existing: Contents, plan: Reconciliation) -> list[str]:
    """Carry out one folder's reconciliation, and return warnings.

    The order of the steps makes a kill safe at any point. The manifest never lists a weight file that is gone, and the
    journal lists the files that the manifest lacks. In a refresh, the journal also records each new header.
    """
    outgoing, incoming, notes = plan.files(Action.REMOVE, Action.REPLACE, Action.SET_ASIDE), folder / _INCOMING, []
    shutil.rmtree(incoming, ignore_errors=True)
    if outgoing or plan.writes or plan.manifest != existing.manifest:
        _write_incoming(incoming, existing, plan)
        notes = _set_aside(folder, plan.files(Action.SET_ASIDE))
        (incoming / JOURNAL).replace(folder / JOURNAL)
        if not plan.manifest or (not plan.is_refresh and any(map(is_weight_file, [*outgoing, *plan.writes]))):
            _withdraw_displaced(folder, existing, plan)
        for file in plan.files(Action.REMOVE):
            (folder / file).unlink()
        # Loaders open the config first, and hubquant opens the manifest first. So these two files are moved last.
        for file in sorted(plan.writes, key=lambda file: file == CONFIG) + [MANIFEST] * bool(plan.manifest):
            content = plan.writes.get(file)
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (content if isinstance(content, Path) else incoming / file).replace(folder / file)
        shutil.rmtree(incoming)
        notes += outdated_notes(plan.manifest, str(folder), plan.coming) if plan.manifest else []
    (folder / JOURNAL).unlink(missing_ok=True)
    if not plan.manifest:
        with suppress(OSError):
            folder.rmdir()
    if plan.not_updated:
        notes.append(
            f"{folder}: {abbreviate(plan.not_updated)} was edited, so it is kept and does not show this run's changes. "
            f"{MANIFEST} has the new figures and settings. To get a fresh file, delete yours and convert again."
        )
    return notes


def _write_incoming(incoming: Path, existing: Contents, plan: Reconciliation) -> None:
    """Write the new small files, the manifest and the journal into a hidden folder."""
    files = {file: data for file, data in plan.writes.items() if isinstance(data, bytes)}
    keeps_tensors = plan.is_refresh or not any(map(is_weight_file, plan.writes))
    if CARD in files and keeps_tensors and (sizes := sizes_in(existing.card())):  # The table is then still valid.
        files[CARD] = with_sizes(files[CARD].decode(), sizes).encode()
    if plan.manifest:
        files[MANIFEST] = plan.manifest.to_bytes()
    manifests = [*(plan.manifest.variants if plan.manifest else ()), *plan.displaced, *existing.interrupted]
    write_files(incoming, files | {JOURNAL: dump_object({"manifests": [each.to_dict() for each in manifests]})})


def _withdraw_displaced(folder: Path, existing: Contents, plan: Reconciliation) -> None:
    """Take the displaced conversions out of the manifest, so that nothing loads a mixture of old and new files."""
    staying = [each for each in existing.variants if each not in plan.displaced]
    if not (existing.manifest and staying):
        (folder / MANIFEST).unlink(missing_ok=True)
        if plan.actions.get(CONFIG) is Action.REPLACE:
            (folder / CONFIG).unlink()
    elif plan.displaced:
        interim = folder / _INCOMING / f"interim-{MANIFEST}"
        interim.write_bytes(existing.manifest.with_variants(staying[0], staying[1:]).to_bytes())
        interim.replace(folder / MANIFEST)


def _set_aside(folder: Path, files: list[str]) -> list[str]:
    """Move the files to `replaced/`, or a card to `README.old.md`. Return notes that say where they are."""
    notes = []
    if CARD in files:
        place = _first_unused(folder / OLD_CARD.format(number or "") for number in count())
        notes.append(f"The earlier card is kept as {(folder / CARD).rename(place)}.")
    if others := [file for file in files if file != CARD]:
        place = _first_unused(folder / f"{REPLACED}{number or ''}" for number in count())
        for file in others:
            (place / file).parent.mkdir(parents=True, exist_ok=True)
            if (folder / file).is_symlink():  # A relative link would point elsewhere from its new place.
                (place / file).symlink_to((folder / file).resolve())
                (folder / file).unlink()
            else:
                (folder / file).rename(place / file)
        notes.append(f"Files that were edited or added are kept in {place}: {abbreviate(others, 8)}.")
    return notes


def _back_up(output: Path, steps: Mapping[str, tuple[Contents, Reconciliation]]) -> str:
    """Back up the displaced model in a folder next to `output`, and return a note that names the backup."""
    draft = output / _INCOMING / "backup"
    shutil.rmtree(draft, ignore_errors=True)
    for name, (existing, plan) in steps.items():
        listed = {file for old in plan.displaced for file in (MANIFEST, *old.files, *old.companion_files)}
        for file in existing.files.keys() & {*listed, *plan.files(Action.SET_ASIDE)}:
            source, copy = output / name / file, draft / name / file
            copy.parent.mkdir(parents=True, exist_ok=True)
            # Small files are copied, not linked, so that a later edit in the output folder cannot change the backup.
            if is_weight_file(file):
                with suppress(OSError):  # Some file systems have no hard links.
                    os.link(source.resolve(), copy)
            if not copy.exists():
                shutil.copyfile(source, copy)
    place = shutil.move(draft, _backup_folder(output))
    shutil.rmtree(draft.parent)
    return f"The earlier model was calibrated or evaluated, so it is kept as {place}."


def _backup_folder(output: Path) -> Path:
    """Return an unused path for a backup: beside the output folder if that is possible, and else inside it."""
    named = output if output.name not in ("", "..") else output.resolve()
    if not os.access(named.parent, os.W_OK) or output.is_mount():  # A container's volume is such a mount.
        named = output / REPLACED
    return _first_unused(named.with_name(f"{named.name}.old{number or ''}") for number in count())


def _check_other_artifact(output: Path, drafts: Mapping[str, Manifest], force: bool) -> None:
    """Refuse the folder if the artifact that this run does not write (drafter or main model) has another source."""
    source = next(iter(drafts.values())).source
    for name in {"", DRAFTER} - drafts.keys():
        if not force and (other := manifest_in(output / name)) and other.source.full_title != source.full_title:
            raise InputError(
                f"{output} holds something else ({Path(name, MANIFEST)}). Choose another folder with -o, or add "
                "--force to replace the model files in it."
            )


def _folders_on_the_way(file: Path) -> Iterator[Path]:
    """Yield the folder of a file, and of each symlink target on the way. Writing to one could destroy the file."""
    for _ in range(_MOST_LINKS):
        yield file.parent.resolve()
        if not file.is_symlink():
            return
        file = file.parent / file.readlink()


def _first_unused(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if not os.path.lexists(path))
