"""The HTTP API. Cubelet's port proxy checks the caller, so it listens on loopback alone."""

import base64
import json
import os
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from .context import Context, Contexts, Refusal
from .events import Event
from .languages import PRELOAD_PYTHON

PORT = 49999
MAX_BODY_BYTES = 64 << 20
# The variables of `Sandbox.create`, which can come long after the kernels have started.
ENV_HEADER = "Cubelet-Sandbox-Env"
MAX_HEADER_BYTES = 2 << 20

routes = web.RouteTableDef()
contexts = Contexts()


async def body_of(request: web.Request) -> dict[str, Any]:
    try:
        body = json.loads(await request.read() or b"{}")
    except ValueError as error:
        raise Refusal(400, f"the body is not JSON: {error}") from error
    if not isinstance(body, dict):
        raise Refusal(400, "the body is not a JSON object")
    return body


def text_field(body: dict[str, Any], name: str) -> str:
    value = body.get(name)
    if not isinstance(value, str | None):
        raise Refusal(400, f"{name}: it is not a string")
    return value or ""


def variables(given: object) -> dict[str, str]:
    if not isinstance(given, dict):
        raise Refusal(400, "env_vars: it is not an object")
    for name, value in given.items():
        if not isinstance(value, str) or not name or "=" in name or "\0" in name + value:
            raise Refusal(400, f"env_vars: {name!r} is no variable with a string as its value")
    return given


def describe(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": context.language.name, "cwd": context.cwd}


@routes.post("/execute")
async def execute(request: web.Request) -> web.StreamResponse:
    body = await body_of(request)
    code, env = text_field(body, "code"), variables(body.get("env_vars") or {})
    context_id, language = text_field(body, "context_id"), text_field(body, "language")
    if context_id and language:
        raise Refusal(400, "give context_id or language, and not both")
    context = contexts.find(context_id) if context_id else contexts.default(language)

    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await response.prepare(request)

    async def send(event: Event) -> None:
        # All ASCII, since the SDKs split lines at Unicode's breaks too.
        await response.write(json.dumps(event).encode() + b"\n")

    await context.execute(code, env, send)
    await send({"type": "end_of_execution"})
    return response


@routes.post("/contexts")
async def create_context(request: web.Request) -> web.Response:
    body = await body_of(request)
    context = await contexts.create(text_field(body, "language"), text_field(body, "cwd"))
    return web.json_response(describe(context))


@routes.get("/contexts")
async def list_contexts(_: web.Request) -> web.Response:
    return web.json_response([describe(context) for context in contexts])


@routes.post("/contexts/{id}/restart")
async def restart_context(request: web.Request) -> web.Response:
    await contexts.find(request.match_info["id"]).restart()
    return web.Response(status=204)


@routes.delete("/contexts/{id}")
async def remove_context(request: web.Request) -> web.Response:
    await contexts.remove(contexts.find(request.match_info["id"]))
    return web.Response(status=204)


@routes.get("/health")
async def health(_: web.Request) -> web.Response:
    return web.json_response("OK")


@web.middleware
async def prepare(request: web.Request, handler: Any) -> web.StreamResponse:
    try:
        if header := request.headers.get(ENV_HEADER):
            contexts.sandbox_env.update(variables(json.loads(base64.b64decode(header))))
        response: web.StreamResponse = await handler(request)
    except Refusal as refusal:
        return web.Response(status=refusal.status, text=str(refusal))
    except web.HTTPNotFound:
        return web.Response(status=501, text=f"Cubelet does not support {request.path}")
    return response


async def kernels(_: web.Application) -> AsyncIterator[None]:
    """The port opens once Python is ready, which is what the readiness probe looks for."""
    # The libraries take a second to import, which only a start that is saved can afford.
    is_saved = os.environ.pop("CUBELET_WARM_START", None)
    await contexts.default("python").start(PRELOAD_PYTHON if is_saved else "")
    yield
    for context in list(contexts):
        await contexts.remove(context)


def main() -> None:
    app = web.Application(
        middlewares=[prepare],
        client_max_size=MAX_BODY_BYTES,
        handler_args={"max_field_size": MAX_HEADER_BYTES},
    )
    app.add_routes(routes)
    app.cleanup_ctx.append(kernels)
    # A caller who hangs up, as the SDKs do at their time-out, interrupts the code.
    web.run_app(
        app,
        host="127.0.0.1",
        port=PORT,
        handler_cancellation=True,
        shutdown_timeout=1,
        access_log=None,
        print=None,
    )


if __name__ == "__main__":
    main()
