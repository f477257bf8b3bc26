"""Calls the Hub with one retry policy, and turns the many errors of its client into plain messages."""

import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from json import JSONDecodeError
from typing import TypeVar

import httpx2
from huggingface_hub import HfApi, constants, errors, get_token
from huggingface_hub.utils import (
    build_hf_headers,
    disable_progress_bars,
    get_session,
    hf_raise_for_status,
    parse_ratelimit_headers,
)
from huggingface_hub.utils.tqdm import progress_bar_states

from hubquant.current_call import current_call, restore_later
from hubquant.errors import HubquantError, HubRefusedError, InputError
from hubquant.redaction import redact
from hubquant.text import printable

T = TypeVar("T")
RETRY_WAITS = (0.5, 1.0, 2.0, 4.0, 8.0)
TIMEOUT = 60.0  # The client has no timeout by default.
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_RATE_WINDOW = 5 * _SECONDS["minute"]
_COMMIT_WINDOW = _SECONDS["hour"]
_LONGEST_WAIT = 2 * _SECONDS["hour"]  # Wait for the hourly quota of commits, but not the daily quota of new repos.
_STATED_WAIT = re.compile(r"retry this action in \D*(\d+) (second|minute|hour|day)")
_JITTER = random.SystemRandom()  # Jitter keeps two machines from colliding again, even if their programs set one seed.
_last_reply: ContextVar[httpx2.Response | None] = ContextVar("last_reply", default=None)

LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"
_TRANSIENT_STATUSES = (408, 409, 412, 429, *range(500, 600))  # 409 and 412 mean that another commit came first.
_STORAGE_FULL = re.compile(r"storage (limit|space|quota|patterns)", re.IGNORECASE)
# hf_xet has no error types for these failures, so its messages must be searched. It raises ConnectionError for any
# failed upload, and RuntimeError for any failed download.
_XET_STATUS = re.compile(r"HTTP status (?:client|server) error \((\d{3})[^)]*\)(?:, domain: (http\S+))?")
_XET_TRANSFER = re.compile(r"Request (middleware )?error|CAS Client Error|Invalid response")
_XET_DISK = re.compile(r"I/?O error: .*\(os error (\d+)\)", re.IGNORECASE)


def api() -> HfApi:
    """Return the Hub's client, with the current call's token. Every request must use this or `headers`."""
    return HfApi(token=current_call().token)


def headers() -> dict[str, str]:
    """Return the headers for a request that `api` cannot make."""
    return build_hf_headers(token=current_call().token)


def token() -> str | None:
    """Return the current call's Hub token, or else the user's saved one, or None.

    A token that cannot go into an HTTP header raises InputError, without a traceback that would show the token.
    """
    if (given := current_call().token) is not None:
        return given or None
    try:
        user_token = get_token()
        if user_token is None or (user_token.isascii() and user_token.isprintable()):
            return user_token
    except UnicodeError:
        pass
    raise InputError(
        "Your Hugging Face token has an invalid character, such as a BOM, a zero-width space or a smart quote. "
        "Copy it again as plain text, into HF_TOKEN or `hf auth login`."
    ) from None


def call(action: Callable[[], T], repo: str) -> T:
    """Run a request to the Hub, and retry it after transient failures. `action` must be safe to repeat.

    A failure that remains is raised as a HubquantError that names `repo` and the remedy.
    """
    waits = iter(RETRY_WAITS)
    while True:
        _prepare_session()  # On every try, because the client replaces its session when it cannot connect.
        try:
            return action()
        except (OSError, RuntimeError, ValueError, httpx2.HTTPError) as error:
            token()  # Report a malformed token first, because the client's errors would quote it.
            if isinstance(error, errors.OfflineModeIsEnabled):
                raise InputError(f"HF_HUB_OFFLINE is set, so {repo} cannot be reached. Unset it.") from error
            failure = _find_failed_request(error, _last_reply.get())
            if failure is None:
                if cause := _xet_disk_error(error):
                    raise cause from error
                raise
            wait = next(waits, None)
            if wait is None or not failure.is_transient:
                raise _explain(failure, repo) from failure.error
            if failure.response is None or failure.response.status_code != 429:
                time.sleep(wait * _JITTER.uniform(0.5, 1.5))
                continue
            wait = _rate_limit_wait(failure.response, failure.reason, wait)
            if wait > _LONGEST_WAIT:
                raise _explain(failure, repo) from failure.error
            _announce_wait(wait, failure.reason)
            time.sleep(wait)


@contextmanager
def without_bars() -> Iterator[None]:
    """Turn the client's progress bars off inside the block, unless HF_HUB_DISABLE_PROGRESS_BARS is set."""
    if constants.HF_HUB_DISABLE_PROGRESS_BARS is not None:
        yield
        return
    states = dict(progress_bar_states)

    def restore() -> None:  # The client's switch forgets what was chosen for single groups of bars.
        progress_bar_states.clear()
        progress_bar_states.update(states)

    restore_later("the client's bars", restore)
    with disable_progress_bars():
        yield


def _prepare_session() -> None:
    """Give the client's HTTP session a timeout, and make the session record its last reply."""
    session = get_session()
    if session.timeout.read is None:
        restore_later((session, "timeout"), partial(setattr, session, "timeout", session.timeout))
        session.timeout = httpx2.Timeout(2 * TIMEOUT)  # The Hub may work on a commit for a whole TIMEOUT.
    if _remember_reply not in session.event_hooks["response"]:
        restore_later((session, "hook"), partial(session.event_hooks["response"].remove, _remember_reply))
        session.event_hooks["response"].append(_remember_reply)
    _last_reply.set(None)


def _remember_reply(reply: httpx2.Response) -> None:
    """Record a reply. If the client fails to parse the reply, its error lacks the status that decides a retry."""
    _last_reply.set(reply)


def _rate_limit_wait(response: httpx2.Response, reason: str, wait: float) -> float:
    """Return the seconds to wait after a 429 reply.

    If the reply does not say when the limit resets, the waits of all retries add up to one rate-limit window.
    """
    resets = []
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:  # The header comes with every reply, also when another quota is the cause.
        resets.append(limit.reset_in_seconds)
    if (after := response.headers.get("Retry-After", "")).isdecimal():
        resets.append(int(after))
    elif stated := _STATED_WAIT.search(reason):
        resets.append(int(stated[1]) * _SECONDS[stated[2]])
    if resets:
        return wait + max(resets)
    is_commit = response.request.method == "POST" and "/commit/" in response.url.path
    window = _COMMIT_WINDOW if is_commit else _RATE_WINDOW
    return wait * window / max(sum(RETRY_WAITS), 1)


def _announce_wait(wait: float, reason: str) -> None:
    if wait <= max(RETRY_WAITS):
        return
    length = f"{wait:.0f} s" if wait <= _RATE_WINDOW else f"{wait / 60:.0f} minutes"
    detail = f" ({printable(redact(reason))})" if reason else ""
    current_call().warn(f"The Hub's request limit is reached{detail}. Waiting {length}.")


class StorageFullError(HubRefusedError):
    """The account's storage quota is used up, so every further upload of weights would fail too."""


@dataclass(frozen=True)
class _FailedRequest:
    """A request that failed. It has no `response` if the connection was lost."""

    error: BaseException
    response: httpx2.Response | None = None
    from_xet: bool = False

    @property
    def is_transient(self) -> bool:
        if self.response is None or self.response.is_success:
            return True
        if self.from_xet and self.response.status_code == 401:  # Xet has a short-lived token of its own.
            return True
        return self.response.status_code in _TRANSIENT_STATUSES

    @property
    def reason(self) -> str:
        """The server's error message on one line, or "" if it sent none."""
        message = getattr(self.error, "server_message", None) or ""
        return " ".join(message.split())


def _find_failed_request(error: Exception, last_reply: httpx2.Response | None) -> _FailedRequest | None:
    """Return the failed request behind an error of the client, or None if the error has another cause."""
    causes = list(_causes(error))
    for cause in reversed(causes):  # The innermost error has the server's message.
        if isinstance(cause, errors.HfHubHTTPError):
            return _FailedRequest(cause, cause.response)
    for cause in causes:
        if isinstance(cause, httpx2.HTTPStatusError):
            return _FailedRequest(cause, cause.response)
    # The client parses some replies before it looks at their status, and a gateway answers in HTML.
    if isinstance(error, JSONDecodeError | UnicodeDecodeError) and last_reply is not None:
        return _FailedRequest(error, last_reply)
    if status := _XET_STATUS.search(str(error)):
        return _xet_refusal(error, int(status[1]), status[2] or "")
    if any(isinstance(cause, httpx2.TransportError | ConnectionError) for cause in causes):
        return _FailedRequest(error)
    return _FailedRequest(error) if _XET_TRANSFER.search(str(error)) else None


def _xet_disk_error(error: Exception) -> OSError | None:
    """Return the OSError behind an error of hf_xet, or None unless hf_xet failed to read or write a file."""
    match = _XET_DISK.search(str(error))
    return OSError(int(match[1]), os.strerror(int(match[1]))) if match else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its chain of causes. The client wraps some failures in RuntimeError or ValueError."""
    while error is not None:
        yield error
        error = error.__cause__


def _xet_refusal(error: Exception, status: int, url: str) -> _FailedRequest:
    """Describe a request of hf_xet that was refused with `status`.

    hf_xet drops the reply's reason and headers. If the Hub refused to issue a Xet token, the request is repeated to
    learn the reason.
    """
    if url.startswith(f"{constants.ENDPOINT}/api/") and status < 500:
        try:
            hf_raise_for_status(get_session().get(url, headers=headers()))
        except errors.HfHubHTTPError as refusal:
            return _FailedRequest(refusal, refusal.response)
        except httpx2.HTTPError:
            pass  # The error is then explained by its status alone.
    return _FailedRequest(error, httpx2.Response(status, request=httpx2.Request("GET", url)), from_xet=True)


def _explain(failure: _FailedRequest, repo: str) -> HubquantError:
    """Return the error to show the user for a failed request."""
    error, response = failure.error, failure.response
    if response is None:
        return HubquantError(f"The Hub could not be reached for {repo} ({error}). Check the network and try again.")
    if response.is_success:
        return HubquantError(
            f"The answer for {repo} is not the Hub's: it may be the web page of a proxy or of a network's login. "
            "Check the network and HF_ENDPOINT, and try again."
        )
    if isinstance(error, errors.GatedRepoError):
        return HubRefusedError(f"{repo} is gated. Ask for access at https://huggingface.co/{repo}. {LOG_IN}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return HubRefusedError(f"{repo} has no such revision. Give --revision one of its branches, tags or commits.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return HubRefusedError(
            f"{repo} was not found on the Hub: it is missing, or private. Check the name. {LOG_IN} if it is private."
        )
    return _explain_status(failure, response, repo)


def _explain_status(failure: _FailedRequest, response: httpx2.Response, repo: str) -> HubquantError:
    """Return the error for a refusal that only its HTTP status and its message explain."""
    status = response.status_code
    server = "The Hub's Xet storage" if failure.from_xet else "The Hub"
    answer = f"{server} answered {status} ({failure.reason or response.reason_phrase}) for {repo}."
    if status in _TRANSIENT_STATUSES:
        return HubquantError(f"{answer} Try again later.")
    if _STORAGE_FULL.search(failure.reason):
        return StorageFullError(
            f"{answer} The account's storage quota is used up. Delete repos or squash their history, since replaced "
            "weights still count, or get more storage. Private and public repos have separate quotas."
        )
    if isinstance(failure.error, errors.EgressLimitError):
        return HubquantError(f"{answer} The account's download allowance is used up. Wait for it to renew, or upgrade.")
    if isinstance(failure.error, errors.DisabledRepoError):
        return HubRefusedError(f"{answer} The Hub has disabled the repo, so no token can open it. Use another.")
    if failure.from_xet:
        return HubquantError(
            f"{answer} Check that the account has storage left, and that no proxy blocks Xet. "
            "To transfer without Xet, set HF_HUB_DISABLE_XET=1."
        )
    if status == 403 and _is_from_proxy_or_storage(response):
        return HubquantError(
            f"{answer} The refusal came from a proxy, a firewall or a storage host, and not from the Hub's check of "
            "your token. Check the network and try again."
        )
    if status in (401, 403):
        return HubRefusedError(f"{answer} {LOG_IN}, with a token that has access to it (write access, to push).")
    return HubquantError(answer)


def _is_from_proxy_or_storage(response: httpx2.Response) -> bool:
    """Return whether a reply is a proxy's HTML or a storage host's XML. The Hub's errors come in a header or JSON."""
    if "X-Error-Message" in response.headers:
        return False
    return response.headers.get("Content-Type", "").startswith(("text/html", "text/xml", "application/xml"))
