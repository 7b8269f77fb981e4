from contextlib import contextmanager
from html.parser import HTMLParser

import httpx

from driftway.console import Access, Console
from driftway.model.config.settings import load_settings

MARKUP = "<img src=x onerror=alert(1)>\"'</pre></title><b id=planted>&amp;"
TOKEN = "correct-horse-battery-staple"


class Page(HTMLParser):
    """A response's text, as a browser would show it, and its elements."""

    def __init__(self, response, status=200):
        super().__init__()
        assert response.status_code == status, response.text
        self.text, self.elements = "", []
        self.feed(response.text)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, data):
        self.text += data

    def all(self, tag, **wanted):
        return [e for e in self.elements if {"tag": tag, **wanted}.items() <= e.items()]

    def link(self, rel):
        return next((a["href"] for a in self.all("a", rel=rel)), None)


@contextmanager
def serving(space, **access):
    """An HTTP client that sends what the console's own pages would."""
    settings = load_settings(**space.options)
    console = Console(settings, Access(**{"or_link": False} | access), port=0)
    with console.in_background() as url:
        # Loading the certificates, which plain HTTP has no use for, is slow.
        options = {"headers": {"origin": url}, "trust_env": False, "verify": False}
        with httpx.Client(base_url=url, timeout=30, **options) as web:
            yield web
