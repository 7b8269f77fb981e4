"""The console's own addresses."""

from urllib.parse import quote, urlencode

from starlette.requests import Request


def link(path: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, quote_via=quote)}" if given else path


def run_link(id: str, /, **query: object) -> str:
    # Browsers resolve . and .. even when they are encoded. A space stops that, and ids are trimmed.
    return link("/runs/" + quote(f"{id} " if id in (".", "..") else id, safe=""), **query)


def here(request: Request) -> str:
    """The path and query as they were sent. `request.url` would split an id at its ? or #."""
    path, query = request.scope["raw_path"], request.scope["query_string"]
    address: bytes = path + b"?" + query if query else path
    return address.decode("latin-1")
