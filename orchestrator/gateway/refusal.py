"""The gateway's own errors, in the shape that each protocol's clients read."""

from dataclasses import dataclass, field

from actors.ports import Route
from orchestrator.providers.wire_json import Json, dump

# By status: Anthropic's type, OpenAI's type, and Google's status.
_KINDS = {
    401: ("authentication_error", "authentication_error", "UNAUTHENTICATED"),
    402: ("billing_error", "insufficient_quota", "FAILED_PRECONDITION"),
    403: ("permission_error", "permission_error", "PERMISSION_DENIED"),
    404: ("not_found_error", "invalid_request_error", "NOT_FOUND"),
    413: ("request_too_large", "invalid_request_error", "INVALID_ARGUMENT"),
    429: ("rate_limit_error", "rate_limit_error", "RESOURCE_EXHAUSTED"),
}
_CLIENTS_FAULT = ("invalid_request_error", "invalid_request_error", "INVALID_ARGUMENT")
_OUR_FAULT = ("api_error", "server_error", "UNAVAILABLE")


@dataclass(eq=False)
class Refusal(Exception):
    """The answer to a request that the gateway doesn't pass on, or that its provider didn't answer.

    `reason` is one word for programs, and `message` names the cause and the next step. `ceiling` is set if one refused
    it, and `route` if that has no card. Clients are told to try again only if there is a `retry_after_seconds`.
    """

    status: int
    reason: str
    message: str
    ceiling: str | None = field(default=None, kw_only=True)
    route: Route | None = field(default=None, kw_only=True)
    retry_after_seconds: int | None = field(default=None, kw_only=True)

    def __str__(self) -> str:
        return self.message

    def headers(self) -> dict[str, str]:
        headers = {"content-type": "application/json", "x-orchestrator-reason": self.reason}
        if self.retry_after_seconds is None:
            return headers | {"x-should-retry": "false"}
        return headers | {"x-should-retry": "true", "retry-after": str(self.retry_after_seconds)}

    def body(self, protocol: str) -> bytes:
        anthropic, openai, google = _KINDS.get(self.status, _CLIENTS_FAULT if self.status < 500 else _OUR_FAULT)
        document: Json
        if protocol == "anthropic":
            document = {"type": "error", "error": {"type": anthropic, "message": self.message}}
        elif protocol == "gemini":
            document = {"error": {"code": self.status, "message": self.message, "status": google}}
        else:
            document = {"error": {"message": self.message, "type": openai, "param": None, "code": self.reason}}
        return dump(document)
