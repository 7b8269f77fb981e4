import json
import shutil
from dataclasses import dataclass
from pathlib import Path

HOSTILE = "[bold red]x[/] \x1b[2J\x1b]0;title\x07\x9b31m\u202e\r\n12:00:00 info    forged"
CONTROLS = "\x1b\x07\x9b\u202e\r"


def install_shop(folder):
    shutil.copy(Path(__file__).with_name("shop.py"), folder)
    return "shop"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, status):
        """The one line of error, which is all that was printed."""
        assert (self.status, self.out) == (status, ""), self.err
        [line] = self.err.splitlines()
        assert line.startswith("Error: ")
        return line
