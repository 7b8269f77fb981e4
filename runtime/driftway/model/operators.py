"""The name under which an operator's changes are logged."""

import getpass
import os
import socket

from driftway.model.names import check_name


def operator_of(given: str | None) -> str:
    """Return the name to log a change under: `given`, else DW_OPERATOR, else user@host."""
    if name := (given or os.environ.get("DW_OPERATOR", "")).strip():
        return check_name(name, "operator")
    try:
        user = getpass.getuser()
    except (OSError, KeyError):  # A container's user may have no name.
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"
