"""Finds the arguments with which llama.cpp fetches one given GGUF file of a repo, and no other.

`-hf REPO:TAG` takes the first file in whose name `.` or `-` follows the tag, in any letter case. So `:5bpw` also finds
`m-3.5bpw.gguf`. In b9222 the match may begin anywhere, so `:F16` finds `m-BF16.gguf` too. Later builds want `-` or `.`
or the name's start before it. The rule is that of `find_best_model` in llama.cpp's `common/download.cpp`.
"""

import re
from collections.abc import Iterable

# No tag finds a file with one of these words in its name, because llama.cpp takes it for a companion of the model.
_COMPANION = re.compile(r"mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-")
_COMPANION_IN_ALL_BUILDS = re.compile(r"(mmproj|imatrix|mtp-)[^/]*$")  # b9222 knows only these kinds.
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")


def is_companion(file: str) -> bool:
    """Return whether llama.cpp takes a file with this name for a projector, a drafter or an importance matrix."""
    return bool(_COMPANION.search(file.rpartition("/")[2]))


def fetch_suffix(file: str, label: str, files: Iterable[str]) -> str:
    """Return what must follow `-hf REPO` to fetch `file`, which is one of the repo's `files` and has this label.

    The first of these that finds no other file is used: the label as a tag, the file's name as a tag, or `-hff FILE`.
    """
    # A rival is another file that a tag could find in some build of llama.cpp.
    rivals = [each for each in files if each.endswith(".gguf") and each != file and not _LATER_PART.search(each)]
    rivals = [each for each in rivals if not _COMPANION_IN_ALL_BUILDS.search(each)]
    for tag in () if is_companion(file) else (label, _ENDING.sub("", file)):
        pattern = re.escape(tag).replace(r"\.", ".") + "[.-]"  # llama.cpp reads the tag as a regular expression.
        if not any(re.search(pattern, rival, re.IGNORECASE) for rival in rivals):
            return f":{tag}"
    return f" -hff {file}"
