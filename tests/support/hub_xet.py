"""The loopback Hub's Xet storage, for the real hf_xet to upload to and download from.

A client cuts files into chunks and sends them in blocks, the xorbs. It then sends a shard (Xet's word, not a file of
weights), which lists the runs of chunks that make up each file. The hub rebuilds each file from those. Xet's own hashes
are only names here: it is the SHA-256 in the commit that proves the content.

Requests for an upload grant or for a known chunk get a 404, upon which the client sends its xorbs here itself.
"""

import io
import struct
import tempfile
import time
from dataclasses import dataclass

from support.hub_routes import API, Reply, check_room, content, dispatch, find_route, readable, span_of, writable
from support.hub_store import HubError, store

ACCESS_TOKENS = {"read": "xet_loopback_read", "write": "xet_loopback_write"}
RECORD = 48  # A shard consists of records of this size.
LAST_HASH = b"\xff" * 32  # It ends a shard's list of files.
HAS_VERIFICATION, HAS_SHA256 = 1 << 31, 1 << 30
CHUNK_HEADER = 8
PLAIN, LZ4, GROUPED_LZ4 = 0, 1, 2


@dataclass(frozen=True)
class Term:
    """A run of chunks in one xorb. `size` is that of their unpacked bytes."""

    xorb: str
    size: int
    start: int
    end: int


def client_environment(hub, cache):
    """The variables that turn Xet on, and keep it on this hub.

    `cache` must be new after each reset, because the client does not send a chunk that it remembers having sent.
    """
    return {
        "HF_HUB_DISABLE_XET": "0",
        "HF_XET_CACHE": str(cache),
        "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": f"{hub.url}/xet",  # Otherwise localhost:8080, if no reply names one.
        "HF_XET_TELEMETRY_ENABLED": "0",
        "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",
    }


def dispatch_with_xet(hub, method, path, request):
    if route := find_route(ROUTES, method, path):
        return route(hub, request)
    return dispatch(hub, method, path, request)


def access_token(hub, request, repo_id, scope, revision):
    if scope == "write":
        check_room(hub, writable(hub, request, repo_id))
    else:
        readable(hub, request, repo_id)
    endpoint, token, expiry = f"{hub.url}/xet", ACCESS_TOKENS[scope], int(time.time()) + 3600
    headers = {"X-Xet-Cas-Url": endpoint, "X-Xet-Access-Token": token, "X-Xet-Token-Expiration": expiry}
    return Reply({"casUrl": endpoint, "accessToken": token, "exp": expiry}, headers=headers)


def _check_token(request, scope):
    if request.token not in ACCESS_TOKENS.values():
        raise HubError(401, "Xet takes its own token, and not the Hub's")
    if scope == "write" and request.token != ACCESS_TOKENS["write"]:
        raise HubError(403, "The token can only read")


def not_offered(hub, request):
    raise HubError(404, "Not found")


def upload_xorb(hub, request, name):
    _check_token(request, "write")
    is_new = name not in hub.xorbs
    hub.xorbs[name] = request.body, _chunk_offsets(request.body)
    return Reply({"was_inserted": is_new})


def _chunk_offsets(blob):
    """Where each chunk's header begins, and where the last chunk ends."""
    offsets = [0]
    with blob.path.open("rb") as file:
        while offsets[-1] < blob.size:
            file.seek(offsets[-1])
            packed_size, _, _ = _chunk_header(file)
            offsets.append(offsets[-1] + CHUNK_HEADER + packed_size)
    return offsets


def _chunk_header(file):
    """The chunk's packed size, its compression and its unpacked size."""
    header = file.read(CHUNK_HEADER)
    return int.from_bytes(header[1:4], "little"), header[4], int.from_bytes(header[5:8], "little")


def upload_shard(hub, request):
    _check_token(request, "write")
    for name, terms in _listed_files(request.body):
        blob = _rebuild(hub, terms)
        hub.lfs[blob.sha256] = blob
        hub.xet_names[blob.sha256] = name
        hub.xet_files[name] = terms
    return Reply({"type": "result"})


def _listed_files(shard):
    records = io.BytesIO(shard)
    records.seek(RECORD)  # The shard's own header.
    while True:
        digest, flags, count = struct.unpack("<32sII8x", records.read(RECORD))
        if digest == LAST_HASH:
            return
        terms = []
        for _ in range(count):
            xorb, size, start, end = struct.unpack("<32s4xIII", records.read(RECORD))
            terms.append(Term(_name(xorb), size, start, end))
        if flags & HAS_VERIFICATION:
            records.read(RECORD * count)
        if flags & HAS_SHA256:
            records.read(RECORD)
        yield _name(digest), terms


def _name(digest):
    """Xet writes a hash as four little-endian numbers."""
    return "".join(f"{number:016x}" for number in struct.unpack("<4Q", digest))


def _rebuild(hub, terms):
    with tempfile.TemporaryFile() as whole:
        for term in terms:
            if term.xorb not in hub.xorbs:
                raise HubError(400, f"The shard names the xorb {term.xorb}, which was not uploaded")
            blob, offsets = hub.xorbs[term.xorb]
            with blob.path.open("rb") as file:
                file.seek(offsets[term.start])
                for _ in range(term.start, term.end):
                    whole.write(_read_chunk(file))
        whole.seek(0)
        return store(hub.storage, whole, sum(term.size for term in terms))


def _read_chunk(file):
    import pyarrow  # For its LZ4. Most tests never get here, and need not wait for the import.

    packed_size, compression, size = _chunk_header(file)
    packed = file.read(packed_size)
    if compression == PLAIN:
        return packed
    unpacked = pyarrow.decompress(packed, size, codec="lz4", asbytes=True)
    if compression == LZ4:
        return unpacked
    assert compression == GROUPED_LZ4
    return _ungroup(unpacked)


def _ungroup(grouped):
    """The first bytes of all 4-byte words were put first, then all second bytes, and so on."""
    chunk, start = bytearray(len(grouped)), 0
    for position in range(4):
        count = len(range(position, len(grouped), 4))
        chunk[position::4] = grouped[start : start + count]
        start += count
    return chunk


def reconstruction(hub, request, name):
    """The terms that hold a range of a file, and where to fetch each."""
    _check_token(request, "read")
    size = sum(term.size for term in hub.xet_files[name])
    wanted = span_of(request.range, size) if request.range else range(size)
    reply, position = {"offset_into_first_range": 0, "terms": [], "xorbs": {}}, 0
    for term in hub.xet_files[name]:
        start, position = position, position + term.size
        if position <= wanted.start or start >= wanted.stop:
            continue
        if not reply["terms"]:
            reply["offset_into_first_range"] = wanted.start - start
        _, offsets = hub.xorbs[term.xorb]
        chunks = {"start": term.start, "end": term.end}
        stored = {"start": offsets[term.start], "end": offsets[term.end] - 1}
        fetch = {"url": f"{hub.url}/xet/storage/{term.xorb}", "ranges": [{"chunks": chunks, "bytes": stored}]}
        reply["terms"].append({"hash": term.xorb, "unpacked_length": term.size, "range": chunks})
        reply["xorbs"].setdefault(term.xorb, []).append(fetch)
    return Reply(reply)


def download_xorb(hub, request, name):
    blob, _ = hub.xorbs[name]
    return content(hub, request, blob, {})


HASH = r"([0-9a-f]{64})"
ROUTES = (
    ("GET", rf"{API}/xet-(read|write)-token/([^/]+)", access_token),
    ("GET", r"/xet/v1/chunks/.+", not_offered),
    ("POST", r"/xet/v1/xorb-grants/.+", not_offered),
    ("POST", rf"/xet/v1/xorbs/default/{HASH}", upload_xorb),
    ("POST", r"/xet/v2/shards", upload_shard),
    ("GET", rf"/xet/v2/reconstructions/{HASH}", reconstruction),
    ("GET", rf"/xet/storage/{HASH}", download_xorb),
)
