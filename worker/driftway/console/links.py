"""Build the URLs of the console's pages."""

from urllib.parse import quote, urlencode

from starlette.requests import Request


def link(path: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, quote_via=quote)}" if given else path


def run_link(id: str, /, **query: object) -> str:
    # Browsers resolve the segments . and .. even when percent-encoded. A trailing space prevents
    # that, and is trimmed from the id on arrival.
    return link("/runs/" + quote(f"{id} " if id in (".", "..") else id, safe=""), **query)


def here(request: Request) -> str:
    """Return the path and query as sent. `request.url` would split an id that contains ? or #."""
    path, query = request.scope["raw_path"], request.scope["query_string"]
    address: bytes = path + b"?" + query if query else path
    return address.decode("latin-1")
