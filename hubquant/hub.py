"""What reading from and writing to the Hub share: one retry policy, and errors in plain words."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import httpx2
from huggingface_hub import errors, get_token
from huggingface_hub.utils import get_session, parse_ratelimit_headers

from hubquant.errors import HubquantError, InputError

T = TypeVar("T")
RETRY_WAITS = (0.5, 1.0, 2.0, 4.0, 8.0)
TIMEOUT = 60.0  # The client has none by default.
LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"
_TRANSIENT = (408, 409, 412, 429, *range(500, 600))  # 409 and 412: another commit came in the way of ours.
_RATE_WINDOW = 300.0


def token() -> str | None:
    """The user's token. One that no request could carry is refused, without a traceback that would show it."""
    try:
        found = get_token()
        if found is None or (found.isascii() and found.isprintable()):
            return found
    except UnicodeError:
        pass
    raise InputError(
        "Your Hugging Face token has an invalid character, such as a BOM, a zero-width space or a smart quote. "
        "Copy it again as plain text, into HF_TOKEN or `hf auth login`."
    ) from None


def call(action: Callable[[], T], repo: str) -> T:
    """Run `action`, again while it fails in a way that may pass. It must be safe to repeat."""
    waits = iter(RETRY_WAITS)
    if get_session().timeout.read is None:
        get_session().timeout = httpx2.Timeout(2 * TIMEOUT)  # The Hub itself gives a commit one TIMEOUT.
    while True:
        try:
            return action()
        except (OSError, RuntimeError, ValueError, httpx2.HTTPError) as error:
            token()  # A bad token fails in several ways, and each of them quotes it.
            response = _response(error)
            lost = any(isinstance(cause, httpx2.TransportError | ConnectionError) for cause in _causes(error))
            if isinstance(error, errors.OfflineModeIsEnabled):
                raise InputError(f"HF_HUB_OFFLINE is set, so {repo} cannot be reached. Unset it.") from error
            if response is None and not lost:
                raise
            wait = next(waits, None)
            if wait is None or (response is not None and response.status_code not in _TRANSIENT):
                raise _explain(error, repo) from error
            if response is not None and response.status_code == 429:
                time.sleep(_rationed_wait(response, wait))
            else:
                time.sleep(wait * random.uniform(0.5, 1.5))  # Or machines that have collided would do so again.


def _rationed_wait(response: httpx2.Response, wait: float) -> float:
    """Until the limit's window ends. If the reply does not say when, the retries together last for one window."""
    limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
    if limit or after.isdecimal():
        wait += limit.reset_in_seconds if limit else int(after)
    else:
        wait *= _RATE_WINDOW / max(sum(RETRY_WAITS), 1)
    if wait > max(RETRY_WAITS):
        logging.getLogger("hubquant").warning("The Hub's request limit is reached. Waiting %.0f s.", wait)
    return wait


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The client wraps some failures, an upload's in a RuntimeError and a download's in a ValueError."""
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> httpx2.Response | None:
    replies = (cause for cause in _causes(error) if isinstance(cause, errors.HfHubHTTPError | httpx2.HTTPStatusError))
    return next((reply.response for reply in replies), None)


def _explain(error: BaseException, repo: str) -> HubquantError:
    response = _response(error)
    if response is None:
        return HubquantError(f"The Hub could not be reached for {repo} ({error}). Check the network and try again.")
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{repo} is gated. Ask for access at https://huggingface.co/{repo}. {LOG_IN}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{repo} has no such revision. Give --revision one of its branches, tags or commits.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return InputError(
            f"{repo} was not found on the Hub: it is missing, or private. Check the name. {LOG_IN} if it is private."
        )
    said = getattr(error, "server_message", None) or response.reason_phrase
    answer = f"The Hub answered {response.status_code} ({said}) for {repo}."
    if response.status_code in (401, 403):
        return InputError(f"{answer} {LOG_IN}, with a token that has access to it (write access, to push).")
    return HubquantError(f"{answer} Try again later." if response.status_code in _TRANSIENT else answer)
