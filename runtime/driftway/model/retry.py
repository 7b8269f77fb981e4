"""An activity's retry policy and timeouts, as users write them and as history stores them."""

import hashlib
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import force_setattr

from driftway.model.errors import UsageError
from driftway.model.names import Duration, check_duration, check_name


class Retry(Struct, frozen=True, kw_only=True):
    """The retry policy of an activity.

    Attempt `n + 1` starts `initial_delay * backoff ** (n - 1)` after attempt `n` failed. The delay
    is capped at `max_delay`: by default five minutes, or `initial_delay` if that is longer.
    `max_attempts=None` retries forever. An error is not retried if its class, or one of its base
    classes, is in `non_retryable`. `jitter` is the largest share of each delay, from 0 to 1, that
    may be cut from it, so that calls which failed together do not all retry together.

    ```python
    @activity(retry=Retry(max_attempts=10, initial_delay=2, non_retryable=[KeyError]))
    async def charge(order: Order) -> Receipt:
        return await gateway.charge(order)
    ```
    """

    max_attempts: int | None = 5
    initial_delay: Duration = 0.5
    backoff: float = 2.0
    max_delay: Duration | None = None
    non_retryable: Sequence[type[BaseException] | str] = ()
    jitter: float = 0.0

    def __post_init__(self) -> None:
        attempts = self.max_attempts
        if attempts is not None and (type(attempts) is not int or attempts < 1):
            raise UsageError(f"max_attempts is {attempts!r}. Use 1 or more, or None for no limit.")
        if not isinstance(self.backoff, int | float) or not 1 <= self.backoff <= 1000:
            raise UsageError(f"backoff is {self.backoff!r}. Use a factor from 1 to 1,000.")
        if not isinstance(self.jitter, int | float) or not 0 <= self.jitter <= 1:
            raise UsageError(f"jitter is {self.jitter!r}. Use a share of the delay, from 0 to 1.")
        kinds: object = self.non_retryable
        if isinstance(kinds, str | type) or not isinstance(kinds, Iterable):
            kinds = (kinds,)
        force_setattr(self, "non_retryable", tuple(kinds))
        self.policy()

    def policy(self) -> "ActivityPolicy":
        """Return these options in the form that history stores."""
        first = check_duration(self.initial_delay, "initial_delay", allow_zero=True)
        if self.max_delay is None:
            longest = max(first, DEFAULT_POLICY.max_delay)
        else:
            longest = check_duration(self.max_delay, "max_delay", allow_zero=True)
        return ActivityPolicy(
            max_attempts=self.max_attempts,
            initial_delay=first,
            backoff=float(self.backoff),
            max_delay=longest,
            non_retryable=tuple(map(_error_name, self.non_retryable)),
            jitter=float(self.jitter),
        )


def _error_name(kind: object) -> str:
    if isinstance(kind, str):
        return check_name(kind, "name in non_retryable")
    if isinstance(kind, type) and issubclass(kind, BaseException):
        return kind.__name__
    raise UsageError(f"non_retryable has {kind!r}. List exception classes, or their names.")


class ActivityPolicy(Struct, frozen=True, omit_defaults=True, gc=False):
    """An activity's options as history stores them. The defaults are part of the stored format."""

    max_attempts: int | None = 5
    initial_delay: float = 0.5
    backoff: float = 2.0
    max_delay: float = 300.0
    non_retryable: tuple[str, ...] = ()
    timeout: float | None = None
    total_timeout: float | None = None
    heartbeat_timeout: float | None = None
    limit_key: str | None = None
    jitter: float = 0.0
    priority: int | None = None
    """None for the run's priority."""

    def delay_after(self, attempt: int, seed: str = "") -> float | None:
        """Return the seconds until the next attempt, or None if `attempt` was the last.

        The jitter is a function of `seed`, which names the call, so a test can repeat its delays.
        """
        if self.max_attempts is not None and attempt >= self.max_attempts:
            return None
        try:
            delay = min(self.initial_delay * float(self.backoff) ** (attempt - 1), self.max_delay)
        except OverflowError:
            delay = self.max_delay if self.initial_delay else 0.0
        if self.jitter:
            digest = hashlib.sha256(f"{seed}:{attempt}".encode()).digest()
            delay *= 1 - self.jitter * int.from_bytes(digest[:4]) / 2**32
        return delay


DEFAULT_POLICY = ActivityPolicy()
