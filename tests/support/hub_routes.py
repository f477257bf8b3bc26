"""The routes of the loopback Hub. Each takes the hub, the request and the groups of its pattern."""

import base64
import json
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.message import Message
from functools import lru_cache, partial
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlencode

from support import hub_collections
from support.hub_cards import card_errors, card_metadata
from support.hub_store import Blob, HubError, Repo, etag, is_lfs, store_bytes, tree_entries

WRITE_TOKEN = "hf_loopback_write"
READ_TOKEN = "hf_loopback_read"
ROLES = {WRITE_TOKEN: "write", READ_TOKEN: "read"}
USER, ORG = "me", "team"
PAGE = 100  # Models in one page of a listing.
GITATTRIBUTES = b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n"
PRIVATE_STORAGE_FULL = "Private repository storage limit reached, please upgrade your plan"
PUBLIC_STORAGE_FULL = "You have exceeded your public storage space"
COMMIT_QUOTA = (
    "You have exceeded the rate limit for repository commits (128 per hour). You can retry this action in about 1 hour."
)
# It comes with every reply, also with a 429 that has another cause.
REQUESTS_LEFT = {"RateLimit": '"api";r=977;t=188', "RateLimit-Policy": '"fixed window";"api";q=1000;w=300'}


@dataclass
class Request:
    headers: Message  # its names ignore case
    query: dict
    body: bytes | Blob  # an LFS upload or a xorb is already on disk

    @property
    def token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ") or None

    @property
    def range(self):
        return self.headers.get("Range")

    def json(self):
        return json.loads(self.body)

    def flag(self, name):
        return self.query.get(name, [""])[0].lower() in ("1", "true")


@dataclass
class Reply:
    json: object = None
    status: int = 200
    headers: dict = field(default_factory=dict)
    file: Path | None = None
    span: range | None = None
    cut: bool = False
    html: str | None = None


def dispatch(hub, method, path, request):
    if request.token is not None and request.token not in ROLES:
        raise HubError(401, "Invalid credentials in Authorization header")
    if route := find_route(ROUTES, method, path):
        return route(hub, request)
    raise HubError(404, f"No route for {method} {path}")


def find_route(routes, method, path):
    """The route for a request, as a function of the hub and the request, or None."""
    for route_method, pattern, route in routes:
        if method == route_method and (match := re.fullmatch(pattern, path)):
            groups = [group and unquote(group) for group in match.groups()]
            return lambda hub, request, route=route, groups=groups: route(hub, request, *groups)
    return None


def dispatch_elsewhere(hub, method, path, request):
    """The second server asks for no token: its addresses come from the hub's redirects."""
    repo_id, _, name = map(unquote, re.fullmatch(RESOLVE, path).groups())
    return content(hub, request, hub.repos[repo_id].at(request.query["commit"][0]).files[name], {})


def _owns(request, repo_id):
    return request.token is not None and repo_id.split("/")[0] in (USER, ORG)


def _role(request):
    if request.token is None:
        raise HubError(401, "Invalid username or password.")
    return ROLES[request.token]


def _check_write(request, repo_id):
    if _role(request) != "write" or not _owns(request, repo_id):
        raise HubError(403, f"You don't have the rights to write to {repo_id}")


def _visible(hub, request, repo_id):
    repo = hub.repos.get(repo_id)
    if repo is None or (repo.private and not _owns(request, repo_id)):
        raise HubError(404 if request.token else 401, "Repository not found", "RepoNotFound")
    return repo


def readable(hub, request, repo_id):
    repo = _visible(hub, request, repo_id)
    if repo.gated and not (request.token and repo.granted):
        raise HubError(403 if request.token else 401, f"Access to model {repo_id} is restricted", "GatedRepo")
    return repo


def writable(hub, request, repo_id):
    repo = _visible(hub, request, repo_id)
    _check_write(request, repo_id)
    return repo


def check_room(hub, repo):
    """Which routes the real Hub refuses when the storage is full is not documented. Here, all that add large files."""
    if hub.storage_is_full and repo.private:
        raise HubError(403, PRIVATE_STORAGE_FULL)
    if hub.storage_is_full:
        raise HubError(403, PUBLIC_STORAGE_FULL)


def whoami(hub, request):
    auth = {"type": "access_token", "accessToken": {"displayName": "tests", "role": _role(request)}}
    orgs = [{"type": "org", "name": ORG, "roleInOrg": "write"}]
    return Reply({"type": "user", "name": USER, "isPro": hub.is_pro, "orgs": orgs, "auth": auth})


def auth_check(hub, request, repo_id, write):
    (writable if write else readable)(hub, request, repo_id)
    return Reply({})


def create_repo(hub, request):
    body = request.json()
    repo_id = f"{body.get('organization') or USER}/{body['name']}"
    _check_write(request, repo_id)
    kind = body.get("type") or "model"
    url = f"{hub.url}/{'datasets/' * (kind == 'dataset')}{repo_id}"
    if repo_id in hub.repos:
        return Reply({"error": "You already created this model repo", "url": url}, 409)
    default = "private" if repo_id.split("/")[0] in hub.private_by_default else "public"
    repo = hub.repos[repo_id] = Repo(repo_id, private=body.get("visibility", default) == "private", kind=kind)
    repo.commit({".gitattributes": store_bytes(hub.storage, GITATTRIBUTES)}, "initial commit")
    return Reply({"url": url, "name": repo_id})


def settings(hub, request, repo_id):
    repo, body = writable(hub, request, repo_id), request.json()
    if "visibility" in body:
        repo.private = body["visibility"] == "private"
    repo.gated = body.get("gated", repo.gated)
    return Reply(body)


def create_branch(hub, request, repo_id, branch):
    repo = writable(hub, request, repo_id)
    if branch in repo.branches:
        raise HubError(409, f"Reference already exists: {branch}")
    repo.branches[branch] = list(repo.history(request.json().get("startingPoint", "main")))
    return Reply({})


def delete_branch(hub, request, repo_id, branch):
    repo = writable(hub, request, repo_id)
    if branch == "main":
        raise HubError(403, "The main branch cannot be deleted")
    if repo.branches.pop(branch, None) is None:
        raise HubError(404, f"Invalid branch: {branch}", "RevisionNotFound")
    return Reply({})


def create_tag(hub, request, repo_id, revision):
    repo, tag = writable(hub, request, repo_id), request.json()["tag"]
    if tag in repo.tags:
        raise HubError(409, f"Tag reference exists already: {tag}")
    repo.tags[tag] = repo.at(revision).sha
    return Reply({})


def refs(hub, request, repo_id):
    heads = {name: commits[-1].sha for name, commits in _visible(hub, request, repo_id).branches.items()}
    branches = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha} for name, sha in heads.items()]
    return Reply({"branches": branches, "converts": [], "tags": []})


def list_models(hub, request):
    """Newest first."""
    prefix = "".join(f"{author}/" for author in request.query.get("author", []))
    ids = [id for id, repo in hub.repos.items() if id.startswith(prefix) and (_owns(request, id) or not repo.private)]
    ids = [id for id in reversed(ids) if hub.repos[id].kind == "model"]
    page = int(request.query.get("page", [0])[0])
    query = urlencode(request.query | {"page": page + 1}, doseq=True)
    headers = {"Link": f'<{hub.url}/api/models?{query}>; rel="next"'} if len(ids) > (page + 1) * PAGE else {}
    return Reply([model_info(hub, request, id, None).json for id in ids[page * PAGE :][:PAGE]], headers=headers)


def overview(hub, request, author):
    if author not in (USER, ORG, *hub.authors) and not any(id.startswith(f"{author}/") for id in hub.repos):
        raise HubError(404, "This user does not exist")
    return Reply({"name": author, "user": author})


def list_commits(hub, request, repo_id, revision):
    fixed = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
    history = _visible(hub, request, repo_id).history(revision)
    return Reply([{"id": commit.sha, "title": commit.message, **fixed} for commit in reversed(history)])


def model_info(hub, request, repo_id, revision):
    repo = _visible(hub, request, repo_id)
    commit = repo.at(revision or "main")
    siblings = [_sibling(entry, request.flag("blobs")) for entry in tree_entries(commit) if entry["type"] == "file"]
    info = {"id": repo_id, "sha": commit.sha, "private": repo.private, "gated": repo.gated, "siblings": siblings}
    card = commit.files["README.md"].path.read_text("utf-8", "replace") if "README.md" in commit.files else ""
    if metadata := _valid_metadata(card):
        info["cardData"] = metadata
        info |= {key: metadata[key] for key in ("pipeline_tag", "library_name", "tags") if key in metadata}
    if fields := request.query.get("expand"):
        licenses = [stated] if isinstance(stated := metadata.get("license", []), str) else stated
        info["tags"] = [*info.get("tags", []), *(f"license:{name}" for name in licenses)]
        info["createdAt"] = f"{datetime.fromtimestamp(repo.created, UTC):%Y-%m-%dT%H:%M:%S}.000Z"
        info["downloads"] = repo.downloads
        info = {key: value for key, value in info.items() if key in ("id", *fields)}
    return Reply(info)


@lru_cache(4096)
def _valid_metadata(card):
    return {} if card_errors(card) else card_metadata(card) or {}


def _sibling(entry, with_sizes):
    sibling = {"rfilename": entry["path"]}
    if with_sizes:
        sibling |= {"size": entry["size"], "blobId": entry["oid"]}
        if lfs := entry.get("lfs"):
            sibling["lfs"] = {"sha256": lfs["oid"], "size": lfs["size"], "pointerSize": lfs["pointerSize"]}
    return sibling


def tree(hub, request, repo_id, revision, folder):
    prefix = f"{folder}/" if folder else ""
    entries = [e for e in tree_entries(_visible(hub, request, repo_id).at(revision)) if e["path"].startswith(prefix)]
    if folder and not entries:
        raise HubError(404, f"{folder} does not exist on {revision}", "EntryNotFound")
    return Reply([e for e in entries if request.flag("recursive") or "/" not in e["path"].removeprefix(prefix)])


def paths_info(hub, request, repo_id, revision):
    paths = parse_qs(request.body.decode()).get("paths", [])
    return Reply([e for e in tree_entries(_visible(hub, request, repo_id).at(revision)) if e["path"] in paths])


def resolve(hub, request, repo_id, revision, path, is_head=False):
    commit = readable(hub, request, repo_id).at(revision)
    headers = {"X-Repo-Commit": commit.sha}
    if path not in commit.files:
        raise HubError(404, "Entry not found", "EntryNotFound", headers)
    blob = commit.files[path]
    headers |= {"ETag": f'"{etag(path, blob)}"', "Accept-Ranges": "bytes"}
    if blob.sha256 in hub.xet_names:
        headers["X-Xet-Hash"] = hub.xet_names[blob.sha256]
        headers["X-Xet-Refresh-Route"] = f"{hub.url}/api/models/{repo_id}/xet-read-token/{commit.sha}"
    if hub.redirect and not is_head and is_lfs(path, blob.size):
        location = f"{hub.elsewhere_url}/{repo_id}/resolve/{quote(revision, '')}/{quote(path)}?commit={commit.sha}"
        return Reply(status=302, headers=headers | {"Location": location})
    return content(hub, request, blob, headers)


def content(hub, request, blob, headers):
    if request.range is None or hub.ignore_ranges:
        return Reply(headers=headers, file=blob.path, span=range(blob.size))
    span = span_of(request.range, blob.size)
    headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{blob.size}"
    return Reply(status=206, headers=headers, file=blob.path, span=span)


def span_of(header, size):
    span = None
    if match := re.fullmatch(r"bytes=(\d+)-(\d*)", header):
        span = range(int(match[1]), min(int(match[2] or size) + 1, size))
    elif match := re.fullmatch(r"bytes=-(\d+)", header):
        span = range(max(size - int(match[1]), 0), size)
    if not span:
        raise HubError(416, "Range not satisfiable", headers={"Content-Range": f"bytes */{size}"})
    return span


def preupload(hub, request, repo_id, revision):
    present = writable(hub, request, repo_id).at(revision).files
    files = []
    for file in request.json()["files"]:
        path, mode = file["path"], "lfs" if is_lfs(file["path"], file["size"]) else "regular"
        known = {"oid": etag(path, present[path])} if path in present else {}
        files.append({"path": path, "uploadMode": mode, "shouldIgnore": False, **known})
    return Reply({"files": files})


def lfs_batch(hub, request, repo_id):
    check_room(hub, writable(hub, request, repo_id))
    objects = request.json()["objects"]
    for item in objects:
        if item["oid"] not in hub.lfs:
            item["actions"] = {"upload": {"href": f"{hub.url}/lfs/{item['oid']}"}}
    return Reply({"transfer": "basic", "objects": objects})


def lfs_put(hub, request, oid):
    if request.body.sha256 != oid:
        raise HubError(400, f"The content's SHA-256 is {request.body.sha256}, not {oid}")
    hub.lfs[oid] = request.body
    return Reply({})


def validate_yaml(hub, request):
    errors = card_errors(request.json()["content"])
    return Reply({"errors": [{"message": error} for error in errors], "warnings": []}, 400 if errors else 200)


def commit(hub, request, repo_id, branch):
    repo = writable(hub, request, repo_id)
    if branch not in repo.branches:
        raise HubError(404, f"Invalid branch: {branch}", "RevisionNotFound")
    if hub.commits_left == 0:
        raise HubError(429, COMMIT_QUOTA, headers=REQUESTS_LEFT)
    header, *operations = map(json.loads, request.body.splitlines())
    head = repo.at(branch)
    if not head.sha.startswith(header["value"].get("parentCommit", "")):
        raise HubError(412, "A commit has happened since. Please refresh and try again.")
    files = dict(head.files)
    for operation in operations:
        _apply(hub, files, operation["key"], operation["value"])
    sha = repo.commit(files, header["value"]["summary"], branch)
    if hub.commits_left is not None:
        hub.commits_left -= 1
    return Reply({"success": True, "commitOid": sha, "commitUrl": f"{hub.url}/{repo_id}/commit/{sha}"})


def _apply(hub, files, kind, value):
    path = value["path"]
    if kind == "file":
        files[path] = store_bytes(hub.storage, base64.b64decode(value["content"]))
    elif kind == "lfsFile":
        blob = hub.lfs.get(value["oid"])
        if blob is None or value.get("size", blob.size) != blob.size:
            raise HubError(400, f"The LFS pointer of {path} points to a file that does not exist")
        files[path] = blob
    else:
        folder = path.rstrip("/") + "/"
        doomed = [name for name in files if (name.startswith(folder) if kind == "deletedFolder" else name == path)]
        if not doomed:
            raise HubError(404, f"A file with this name doesn't exist: {path}", "EntryNotFound")
        for name in doomed:
            del files[name]


def list_collections(hub, request):
    own = [each for each in hub.collections.values() if each["owner"]["name"] in request.query["owner"]]
    return Reply([hub_collections.described(each, hub_collections.LISTED_ITEMS) for each in own])


def create_collection(hub, request):
    _check_write(request, f"{request.json()['namespace']}/")
    collection, is_new = hub_collections.create(hub, request.json())
    return Reply(hub_collections.described(collection) | {"position": 0}, 200 if is_new else 409)


def get_collection(hub, request, slug):
    return Reply(hub_collections.described(hub.collections[slug]) | {"position": 0})


def add_to_collection(hub, request, slug):
    _check_write(request, slug)
    if (repo_id := _visible(hub, request, request.json()["item"]["id"]).id) in hub.collections[slug]["items"]:
        raise HubError(409, "The item is already in the collection")
    hub.collections[slug]["items"].append(repo_id)
    return get_collection(hub, request, slug)


REPO = r"([^/]+/[^/]+)"
API = rf"/api/(?:models|datasets)/{REPO}"
RESOLVE = rf"(?:/datasets)?/{REPO}/resolve/([^/]+)/(.+)"
ROUTES = (
    ("GET", r"/api/models", list_models),
    ("GET", r"/api/(?:users|organizations)/([^/]+)/overview", overview),
    ("GET", rf"{API}/commits/([^/]+)", list_commits),
    ("GET", r"/api/collections", list_collections),
    ("POST", r"/api/collections", create_collection),
    ("GET", rf"/api/collections/{REPO}", get_collection),
    ("POST", rf"/api/collections/{REPO}/items", add_to_collection),
    ("GET", r"/api/whoami-v2", whoami),
    ("POST", r"/api/repos/create", create_repo),
    ("POST", r"/api/validate-yaml", validate_yaml),
    ("GET", rf"{API}(?:/revision/([^/]+))?", model_info),
    ("GET", rf"{API}/auth-check(/write)?", auth_check),
    ("GET", rf"{API}/tree/([^/]+)(?:/(.*))?", tree),
    ("PUT", rf"{API}/settings", settings),
    ("POST", rf"{API}/branch/([^/]+)", create_branch),
    ("DELETE", rf"{API}/branch/([^/]+)", delete_branch),
    ("POST", rf"{API}/tag/([^/]+)", create_tag),
    ("GET", rf"{API}/refs", refs),
    ("POST", rf"{API}/paths-info/([^/]+)", paths_info),
    ("POST", rf"{API}/preupload/([^/]+)", preupload),
    ("POST", rf"{API}/commit/([^/]+)", commit),
    ("POST", rf"/{REPO}\.git/info/lfs/objects/batch", lfs_batch),
    ("PUT", r"/lfs/([0-9a-f]{64})", lfs_put),
    ("GET", RESOLVE, resolve),
    ("HEAD", RESOLVE, partial(resolve, is_head=True)),
)
