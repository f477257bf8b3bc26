"""The loopback Hub's collections."""

from support.hub_store import HubError

LONGEST_TITLE, LISTED_ITEMS = 60, 4


def described(collection, most=None):
    items = [{"_id": id, "id": id, "type": "model", "position": n} for n, id in enumerate(collection["items"][:most])]
    return collection | {"items": items, "lastUpdated": "2026-01-01T00:00:00.000Z", "theme": "blue", "upvotes": 0}


def create(hub, body):
    """The collection, and whether it is new."""
    if len(body["title"]) > LONGEST_TITLE:
        raise HubError(400, "The title is too long")
    slug = f"{body['namespace']}/{''.join(filter(str.isalnum, body['title'].lower()))}-0123"
    new = {"slug": slug, "title": body["title"], "owner": {"name": body["namespace"]}, "private": body["private"]}
    is_new = slug not in hub.collections
    return hub.collections.setdefault(slug, new | {"items": []}), is_new
