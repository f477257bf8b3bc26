"""What reading from and writing to the Hub share: one retry policy, and errors in plain words."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import httpx2
from huggingface_hub import errors
from huggingface_hub.utils import parse_ratelimit_headers

from hubquant.errors import HubquantError, InputError

T = TypeVar("T")
RETRY_WAITS = (0.5, 1.0, 2.0, 4.0, 8.0)
TIMEOUT = 60.0  # The client has none by default.
LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"
_TRANSIENT = (408, 412, 429, 500, 502, 503, 504)  # 412: another commit came between our look and our commit.


def call(action: Callable[[], T], repo: str) -> T:
    """Run `action`, again while it fails in a way that may pass. It must be safe to repeat."""
    waits = iter(RETRY_WAITS)
    while True:
        try:
            return action()
        except (OSError, RuntimeError, httpx2.HTTPError) as error:
            response = _response(error)
            lost = any(isinstance(cause, httpx2.TransportError | ConnectionError) for cause in _causes(error))
            if isinstance(error, errors.OfflineModeIsEnabled):
                raise InputError(f"HF_HUB_OFFLINE is set, so {repo} cannot be reached. Unset it.") from error
            if response is None and not lost:
                raise
            wait = next(waits, None)
            if wait is None or (response is not None and response.status_code not in _TRANSIENT):
                raise _explain(error, repo) from error
            limit = parse_ratelimit_headers(response.headers) if response and response.status_code == 429 else None
            time.sleep(wait + (limit.reset_in_seconds if limit else 0))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The client wraps some failures, such as a failed upload in a RuntimeError."""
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
