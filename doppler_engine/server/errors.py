"""Refusals and failures, in OpenAI's shape."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from doppler_engine.errors import DopplerError, RunError

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class StoppedError(RunError):
    """The request was sound, but the service ended first."""


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, StoppedError):
            return cls(503, "shutting_down", str(error))
        if isinstance(error, DopplerError):
            return cls(500, "engine_failed", str(error))
        log.error("a request failed: %s", "".join(traceback.format_exception(error)))
        return cls(500, "internal_error", "the server failed; its log says why")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, _HEADERS.get(self.status))


def invalid(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, f"{param}: {problem}", param)


def encoded(content: Any) -> str:
    """As ASCII, since a refusal may quote text that is not valid Unicode."""
    return json.dumps(content, allow_nan=False, separators=(",", ":"))


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encoded(content), status, headers, "application/json")
