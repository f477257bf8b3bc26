"""Keeps credentials out of everything that hubquant prints or raises."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

HIDDEN = "***"
_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_ID_TOKEN")
_CREDENTIALS = re.compile(
    r"hf_[A-Za-z0-9]{30,}"  # Any Hub token, such as one that was typed in the place of a name.
    r"|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"  # The user and password in the address of a mirror or a proxy.
    r"|(?:(?<=Signature=)|(?<=Credential=)|(?<=Token=)|(?<=[?&]token=))[^&\s'\"]+"  # What signs a storage address.
)


def redact(text: str) -> str:
    for secret in _secrets():
        text = text.replace(secret, HIDDEN)
    return _CREDENTIALS.sub(HIDDEN, text)


def _secrets() -> list[str]:
    """The runs of plain characters in the user's tokens, because a stray character may be printed as an escape."""
    tokens = [os.environ.get(name, "") for name in _TOKEN_VARIABLES]
    # The Hub's client is slow to import, and until it is imported nothing has read its token file.
    if path := getattr(sys.modules.get("huggingface_hub.constants"), "HF_TOKEN_PATH", None):
        with suppress(OSError):
            tokens.append(Path(path).read_text("latin-1"))
    return re.findall(r"[\w.-]{8,}", " ".join(tokens), re.ASCII)
