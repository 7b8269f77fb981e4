"""Decides which of an agent's errors are retried, and carries them from activity to workflow."""

from http import HTTPStatus
from typing import Any

from pydantic_ai._model_request_attempts import AttemptTiming, attempt_timing, mark_attempt_timing
from pydantic_ai.durable_exec import JSON_CODEC, is_non_retryable, model_error_retry_after
from pydantic_ai.durable_exec._model_error_codec import decode_model_error, encode_model_error
from pydantic_ai.durable_exec._toolset import failed_unit_side_effects
from pydantic_ai.durable_exec._utils import (
    mark_resolved_output_mode,
    mark_streamed_before_failing,
    resolved_output_mode,
    streamed_before_failing,
)
from pydantic_ai.exceptions import (
    FallbackExceptionGroup,
    ModelAPIError,
    ModelHTTPError,
    ModelQuotaExceededError,
    ModelRequestRejectedError,
    ModelRequestTimeout,
    RetryModelRequest,
    UnsupportedSettingWarning,
    UserError,
)
from pydantic_ai.messages import ModelResponse

from driftway.model.failures import ActivityError, ApplicationError, message_of
from driftway.model.limits import MODEL_RETRY_AFTER_SECONDS

_FINAL = (
    ModelRequestRejectedError,
    ModelQuotaExceededError,
    ModelRequestTimeout,  # The agent run's own deadline has passed.
    RetryModelRequest,  # A hook's answer, which the agent acts on.
)
_TRANSIENT_CLIENT_ERRORS = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.CONFLICT,
    HTTPStatus.TOO_EARLY,
    HTTPStatus.TOO_MANY_REQUESTS,
)
_KEY = "pydantic_ai"
"""The entry of a failure's `details` that this module writes."""


def for_history(error: Exception, *, agent_retries_models: bool) -> Exception:
    """Return what an activity raises for this error: the error itself, if it needs nothing more."""
    carried = _describe(error)
    if (side_effects := failed_unit_side_effects(error)) is not None:
        carried["side_effects"] = side_effects
    final = _is_final(error) or (agent_retries_models and isinstance(error, ModelAPIError))
    retry_after = _retry_after(error)
    if not carried and not final and retry_after is None:
        return error
    if isinstance(error, ApplicationError):
        # Its own `details` must reach the workflow, so ours go into the chain of causes.
        carrier = ApplicationError("It had sent the agent messages", details={_KEY: carried})
        carrier.__cause__, error.__cause__ = error.__cause__, carrier
        return error
    # The subclass has the original's class names, which `Retry(non_retryable=...)` matches.
    kind: type[ApplicationError] = ApplicationError
    for base in reversed(type(error).__mro__):
        kind = type(base.__name__, (kind,), {})
    stored = kind(
        message_of(error),
        retryable=not final,
        retry_after=retry_after,
        details={_KEY: carried} if carried else None,
    )
    stored.__cause__ = error
    return stored


def _is_final(error: BaseException) -> bool:
    if isinstance(error, FallbackExceptionGroup):
        return all(map(_is_final, error.exceptions))
    if is_non_retryable(error) or isinstance(error, _FINAL):
        return True
    return (
        isinstance(error, ModelHTTPError)
        and 400 <= error.status_code < 500
        and error.status_code not in _TRANSIENT_CLIENT_ERRORS
    )


def _retry_after(error: BaseException) -> float | None:
    if not isinstance(error, FallbackExceptionGroup):
        return model_error_retry_after(error, maximum=MODEL_RETRY_AFTER_SECONDS)
    # One model that recovers is enough, and one that names no time may recover at any.
    delays = [_retry_after(each) for each in error.exceptions if not _is_final(each)]
    return None if None in delays else min((d for d in delays if d is not None), default=None)


def _describe(error: Exception) -> dict[str, Any]:
    """Return JSON for the errors that the agent's own code catches by class."""
    described: dict[str, Any]
    if isinstance(error, RetryModelRequest):
        if not isinstance(error.model, str | None):
            advice = (
                "A model object cannot leave an activity. Add it to Durability(models=...), "
                "and give RetryModelRequest its name."
            )
            raise ApplicationError(advice, type=UserError.__name__, retryable=False)
        return {"retry_with": error.model}
    if isinstance(error, UnsupportedSettingWarning):
        described = {"unsupported_setting": str(error)}
    elif isinstance(error, ModelAPIError) and (encoded := encode_model_error(error)):
        described = {"model_error": encoded}
    else:
        return {}
    return described | {
        "streamed": JSON_CODEC.dump(ModelResponse | None, streamed_before_failing(error)),
        "output_mode": resolved_output_mode(error),
        "timing": JSON_CODEC.dump(AttemptTiming | None, attempt_timing(error)),
    }


def _carried_by(error: BaseException | None) -> dict[str, Any]:
    while error is not None:
        details = error.details if isinstance(error, ApplicationError) else None
        if isinstance(details, dict) and _KEY in details:
            return dict(details[_KEY])
        error = error.__cause__
    return {}


def side_effects_of(error: Exception) -> Any:
    """Return the JSON of the messages and events that an activity sent before it failed."""
    return _carried_by(error).get("side_effects")


def rebuilt(failed: ActivityError) -> Exception | None:
    """Return the library's own error for a failed activity, if `for_history` described one."""
    carried = _carried_by(failed)
    if "retry_with" in carried:
        return RetryModelRequest(carried["retry_with"])
    error: Exception | None = None
    if "unsupported_setting" in carried:
        error = UnsupportedSettingWarning(carried["unsupported_setting"])
    elif "model_error" in carried:
        error = decode_model_error(carried["model_error"])
    if error is None:
        return None
    if streamed := carried["streamed"]:
        mark_streamed_before_failing(error, JSON_CODEC.load(ModelResponse, streamed))
    if output_mode := carried["output_mode"]:
        mark_resolved_output_mode(error, output_mode)
    if timing := carried["timing"]:
        mark_attempt_timing(error, JSON_CODEC.load(AttemptTiming, timing))
    return error
