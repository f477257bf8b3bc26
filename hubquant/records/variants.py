"""How a variant stands to what its folder or repo holds: other variants, and other tools' files.

`old` is the manifest of that place, and `present` has the sizes of its files.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from hubquant.records.files import is_gguf, is_set_aside
from hubquant.records.manifest import Manifest, by_name
from hubquant.text import some


def beside(new: Manifest, old: Manifest | None, present: Mapping[str, int]) -> Manifest:
    """The manifest of the place once it holds `new`. Its card is then outdated."""
    displaced = new.displaces(old)
    gone = {each.variant for each in displaced}
    others = [each.as_sibling for each in (old.variants if old else ()) if each.variant not in gone]
    siblings = by_name(each for each in others if _is_present(each, present))
    foreign = foreign_files(sorted(present), [new, *displaced, *siblings])
    return replace(new, siblings=siblings, other_files={file: present[file] for file in foreign})


def foreign_files(files: Iterable[str], ours: Collection[Manifest]) -> list[str]:
    """The GGUF files that none of these manifests lists."""
    known = {file for each in ours for file in each.files}
    return [file for file in files if is_gguf(file) and file not in known and not is_set_aside(file)]


def overwritten(new: Manifest, old: Manifest | None, present: Mapping[str, int]) -> list[str]:
    """The files of others that have the names of this variant's."""
    recorded = {entry for each in (old.variants if old else ()) for entry in each.files.items()}
    own = new.shards if new.variant else {}
    return [file for file in own if file in present and (file, present[file]) not in recorded]


def is_recorded(new: Manifest, old: Manifest) -> bool:
    """Whether the place has this very variant already."""
    same = old.variant_named(new.variant)
    return same is not None and same.as_sibling == new.as_sibling


def of_other_versions(latest: Manifest) -> list[str]:
    """The siblings that were made from other weights, settings or tokenizer files than the latest variant was."""
    return [
        each.variant
        for each in latest.siblings
        if not latest.has_weights_of(each) or each.source_tokenizer != latest.source_tokenizer
    ]


def version_notes(latest: Manifest) -> list[str]:
    if not (others := of_other_versions(latest)):
        return []
    return [
        f"Another version of the source than that of {latest.variant} gave {some(others, 8)}, and the card says so. "
        "Convert those presets again, or delete their files."
    ]


def _is_present(sibling: Manifest, present: Mapping[str, int]) -> bool:
    """Whether some of its files are there, none with another size. Parts of a split file are still ours."""
    found = {file: present[file] for file in sibling.files if file in present}
    return bool(found) and found.items() <= sibling.files.items()
