"""What the fleet serves and has served: health, models, text tasks, usage and webhooks."""

import asyncio
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import TypedDict

from lmworker.errors import Error, NotFound
from lmworker.gateway.context import Gateway
from lmworker.gateway.http import CancellableResponse, as_json, read_query
from lmworker.gateway.route import JobBody, Routes
from lmworker.journal import usage, webhooks
from lmworker.protocol.results import Capabilities, Reply
from lmworker.protocol.task_table import CAPABILITIES, TEXT_TASKS, Task
from lmworker.protocol.tenants import Usage
from lmworker.protocol.webhooks import Webhook
from lmworker.transport.steps import ping

routes = Routes()


class Health(TypedDict):
    status: str


class Model(TypedDict):
    """It has the fields of OpenAI's and of Anthropic's. When a model was made is not known."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    queue: str
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: bool


class ForModel(TypedDict, total=False):
    model: str
    """A name, a model or a queue. By default, the gateway's own queue."""


class UsageQuery(TypedDict, total=False):
    tenant: str
    since: str
    until: str
    format: Literal["json", "csv"]


class WebhooksQuery(TypedDict, total=False):
    tenant: str
    status: Literal["pending", "given_up"]


class WebhookList(TypedDict):
    object: Literal["list"]
    data: list[Webhook]


@routes("GET /health", reply=Health, needs_key=False)
async def health(gateway: Gateway, request: Request) -> Response:
    """Whether Redis answers."""
    try:
        await gateway.run(ping(), timeout=0)
    except Error:
        return as_json({"status": "Redis is away"}, 503)
    return as_json({"status": "ok"})


@routes("GET /openapi.json", reply=dict[str, Any], needs_key=False)
async def get_openapi(gateway: Gateway, request: Request) -> Response:
    """This document."""
    return as_json(await asyncio.to_thread(request.app.openapi))


@routes("GET /v1/models", reply=ModelList)
async def list_models(gateway: Gateway, request: Request) -> Response:
    """List the model names, and any other models that have a worker."""
    await gateway.keys.caller(request)
    cards = [_card(*pair) for pair in sorted((await gateway.router.models()).items())]
    return as_json({"object": "list", "data": cards, "has_more": False})


@routes("GET /v1/models/{name:path}", reply=Model)
async def get_model(gateway: Gateway, request: Request, name: str) -> Response:
    """Describe one model, named by itself or by its queue."""
    await gateway.keys.caller(request)
    target = await gateway.router.find(name)
    if target.adapter:  # only a worker knows whether this caller may use it
        raise NotFound("adapters are not listed", field="model", hint="name the model alone")
    return as_json(_card(name, target.queue))


@routes("GET /v1/capabilities", query=ForModel, reply=Capabilities)
async def get_capabilities(gateway: Gateway, request: Request) -> Response:
    """What a model's workers serve."""
    await gateway.keys.caller(request)
    return _calling(gateway, CAPABILITIES, {"model": request.query_params.get("model")})


@routes("GET /v1/usage", query=UsageQuery, reply=Usage, other_reply="text/csv")
async def get_usage(gateway: Gateway, request: Request) -> Response:
    """What the caller's tenant has used, as JSON or CSV."""
    caller = await gateway.keys.caller(request)
    wanted = read_query(request, UsageQuery)
    tenant = caller.tenant_for(wanted.get("tenant"))
    reading = usage.read(gateway.settings, tenant, wanted.get("since"), wanted.get("until"))
    used = await gateway.run(reading)
    if wanted.get("format") == "csv":
        return Response(usage.as_csv(used), media_type="text/csv")
    return as_json(used.model_dump(mode="json"))


@routes("GET /v1/webhooks", query=WebhooksQuery, reply=WebhookList)
async def list_webhooks(gateway: Gateway, request: Request) -> Response:
    """The caller's webhooks that are still tried or were given up, newest first."""
    caller = await gateway.keys.caller(request)
    wanted = read_query(request, WebhooksQuery)
    tenant = caller.tenant_for(wanted.get("tenant"))
    listing = webhooks.undelivered(gateway.settings, tenant, wanted.get("status"), caller.may_list)
    found = [webhook.model_dump(mode="json") for webhook in await gateway.run(listing)]
    return as_json({"object": "list", "data": found})


def _add_route_for(task: Task[Reply]) -> None:
    async def run_task(gateway: Gateway, request: Request) -> Response:
        await gateway.keys.caller(request)
        return _calling(gateway, task, await gateway.body(request, dict))

    run_task.__doc__ = task.summary
    names = task.request.__annotations__
    body = JobBody(f"{task.name.title()}Request", ForModel, names, task=task.request)
    routes(f"POST /v1/{task.name}", name=task.name, body=body, reply=task.result)(run_task)


for _task in TEXT_TASKS:
    if _task is not CAPABILITIES:
        _add_route_for(_task)


def _calling(gateway: Gateway, task: Task[Reply], fields: dict[str, Any]) -> Response:
    async def respond() -> Response:
        target = await gateway.router.find(fields.pop("model", None))
        return as_json(await gateway.router.call(target, task, fields))

    return CancellableResponse(respond)


def _card(name: str, queue: str) -> Model:
    return Model(
        id=name,
        object="model",
        created=0,
        owned_by="lmworker",
        queue=queue,
        type="model",
        display_name=name,
        created_at="1970-01-01T00:00:00Z",
        lifecycle="active",
    )
