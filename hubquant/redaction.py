"""Keeps credentials out of everything that hubquant prints or raises.

`checkpoints/scrubbing.py` keeps them out of the files that hubquant publishes.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from hubquant.current_call import current_call

HIDDEN = "***"
_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_ID_TOKEN")
# These patterns are also searched for in a model's files. They are strict, because a false match would alter a file.
CREDENTIAL = re.compile(
    r"hf_(?!(?i:x{30}))[A-Za-z0-9]{30,}|hf_(?:oauth|jwt)_[\w.-]{30,}|api_org_[A-Za-z0-9]{30,}"  # The Hub's tokens.
    r"|gh[opsur]_[A-Za-z0-9]{36,}|github_pat_\w{50,}|glpat-[\w-]{20,}|wandb_v1_\w{40,}|xox[abprs]-\d[\w-]{20,}"
    r"|\bsk-(?:[A-Za-z0-9]{32,}|(?:proj|ant|or|svcacct)-[\w-]{60,})|\bA[KS]IA[A-Z0-9]{16}\b|\bAIza[\w-]{35}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=:,\\-]*"
    r"|(?<=://)[^/\s:@\"']+:(?![$<{*])[^/\s@\"']+(?=@)"  # The user and password in an address.
    r"|(?:(?<=[?&-]Signature=)|(?<=-Credential=)|(?<=-Token=)|(?<=[?&]token=)|(?<=[?&]sig=))[\w%+/=.~-]{16,}",
    re.ASCII,
)
# In a message a false match does no harm, so anything in the place of a password or a signature is hidden.
_IN_URL = re.compile(
    r"(?<=://)[^/\s:@]+:[^/\s@]+(?=@)|(?:(?<=Signature=)|(?<=Credential=)|(?<=Token=)|(?<=[?&]token=))[^&\s'\"]+"
)


def redact(text: str) -> str:
    """Replace the user's Hub tokens, and anything else that looks like a credential, with asterisks."""
    for secret in _token_fragments():
        text = text.replace(secret, HIDDEN)
    return CREDENTIAL.sub(HIDDEN, _IN_URL.sub(HIDDEN, text))


def _token_fragments() -> list[str]:
    """Return the runs of plain characters in the user's Hub tokens.

    A whole token might not match, because a stray character in it may be printed as an escape.
    """
    tokens = [current_call().token or "", *(os.environ.get(name, "") for name in _TOKEN_VARIABLES)]
    # Do not import the Hub's client, which is slow. If it is not imported yet, nothing has read its token file.
    if path := getattr(sys.modules.get("huggingface_hub.constants"), "HF_TOKEN_PATH", None):
        with suppress(OSError):
            tokens.append(Path(path).read_text("latin-1"))  # Latin-1 accepts any bytes.
    return re.findall(r"[\w.-]{8,}", " ".join(tokens), re.ASCII)
