"""Who is making the current request. `Guard` sets it, and actions and templates read it."""

from contextvars import ContextVar
from typing import NamedTuple

from driftway.console.access import Session
from driftway.model.operators import operator_of


class Visitor(NamedTuple):
    name: str
    """From the trusted proxy's header, or else from the sign-in. It may be empty."""
    session: Session | None

    @property
    def shown_name(self) -> str:
        """Their name or, if they gave none, that of the user who started the console."""
        return operator_of(self.name)

    @property
    def operator(self) -> str:
        """The name under which their actions are logged."""
        return f"{self.shown_name} (console)"


VISITOR: ContextVar[Visitor] = ContextVar("visitor")
