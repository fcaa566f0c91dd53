"""The OpenAPI 3.1 description of the endpoints."""

from functools import cache
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue

from orchestrator.server.bodies import Body, Query
from orchestrator.server.following import EVENT_ID
from orchestrator.server.operations import OPERATIONS, Operation
from orchestrator.server.refusals import Failure
from orchestrator.server.views import Health, StreamEvent

Json = dict[str, Any]

_ALWAYS = (401, 429, 500, 503)
_WITH_BODY = (400, 408, 413, 415, 422)
_RETRY_AFTER = {"Retry-After": {"description": "Seconds to wait.", "schema": {"type": "integer"}}}


class _AsSent(GenerateJsonSchema):
    """The maker of schemas for JSON as it is sent: dollars are numbers, and every field is there."""

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": "number"}

    def field_is_required(self, field: Any, total: bool) -> bool:
        return self.mode == "serialization" or super().field_is_required(field, total)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def normalize_name(self, name: str) -> str:
        return super().normalize_name("Item" if name == "Item[Any]" else name)  # Generated clients have that name.


def describe(root_path: str) -> Json:
    return _description() | {"servers": [{"url": root_path or "/"}]}


@cache
def _description() -> Json:
    schemas, definitions = _schemas()
    health = {"200": _json("It takes work.", schemas[Health]), "503": _json("It does not.", schemas[Failure])}
    paths: Json = {"/health": {"get": {"operationId": "get_health", "security": [], "responses": health}}}
    for operation in OPERATIONS:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _operation(operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "orchestrator", "version": version("actor-orchestrator")},
        "security": [{"bearer": []}],
        "paths": paths,
        "components": {
            "schemas": definitions | {"Event": schemas[StreamEvent]},
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer", "description": "Or as the host of a mounted app says."}
            },
        },
    }


def _schemas() -> tuple[dict[Any, Json], Json]:
    kinds: dict[Any, JsonSchemaMode] = dict.fromkeys((Failure, Health, StreamEvent), "serialization")
    for operation in OPERATIONS:
        kinds |= dict.fromkeys(filter(None, operation.gives.values()), "serialization")
        if operation.takes and issubclass(operation.takes, Body):
            kinds[operation.takes] = "validation"
    schemas, definitions = TypeAdapter.json_schemas(
        [(kind, mode, TypeAdapter(kind)) for kind, mode in kinds.items()],
        ref_template="#/components/schemas/{model}",
        schema_generator=_AsSent,
    )
    return {kind: schema for (kind, _), schema in schemas.items()}, definitions["$defs"]


def _operation(operation: Operation, schemas: dict[Any, Json]) -> Json:
    entry: Json = {"operationId": operation.handle.__name__, "description": operation.handle.__doc__ or ""}
    parameters: list[Json] = []
    refuses = {*_ALWAYS, *operation.refuses}
    responses = {
        status: _json(HTTPStatus(status).phrase, schemas.get(kind)) for status, kind in operation.gives.items()
    }
    if "{id}" in operation.path:
        parameters.append({"name": "id", "in": "path", "required": True, "schema": {"type": "string"}})
    if operation.takes and issubclass(operation.takes, Query):
        fields = operation.takes.model_json_schema(schema_generator=_AsSent)["properties"]
        parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
        refuses.add(422)
    elif operation.takes:
        entry["requestBody"] = {"required": True, **_json("", schemas[operation.takes])}
        refuses.update(_WITH_BODY)
    if operation.streams:
        parameters.append({"name": "Last-Event-ID", "in": "header", "schema": {"type": "string", "pattern": EVENT_ID}})
        responses[200]["description"] = "Each server-sent event is named by its `type`, and its data is an Event."
        responses[200].setdefault("content", {})["text/event-stream"] = {}
    if operation.streams_chat:
        responses[200] = {"description": "The AI SDK's UI message stream.", "content": {"text/event-stream": {}}}
    for status in refuses:
        responses[status] = _json(HTTPStatus(status).phrase, schemas[Failure])
        if status in (429, 503):
            responses[status]["headers"] = _RETRY_AFTER
    return entry | {
        "parameters": parameters,
        "responses": {str(status): responses[status] for status in sorted(responses)},
    }


def _json(description: str, schema: Json | None) -> Json:
    return {"description": description} | ({"content": {"application/json": {"schema": schema}}} if schema else {})
