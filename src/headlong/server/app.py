"""The routes."""

import base64
import hashlib
import re
import time
import warnings
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from headlong.api.model import Model, runner_of
from headlong.core.errors import HeadlongWarning
from headlong.server.bodies import error_response, json_response
from headlong.server.capacity import BoundedService
from headlong.server.completions import ChatReply, TextReply
from headlong.server.errors import ApiError
from headlong.server.exchange import Exchange
from headlong.server.fields import check_model
from headlong.server.guard import AccessControl
from headlong.server.infill import InfillReply
from headlong.server.messages import MessagesReply
from headlong.server.rates import RateLimit, local_rate_limit
from headlong.server.replies import Reply
from headlong.server.responses import ResponsesReply
from headlong.server.service import Service
from headlong.server.settings import Settings
from headlong.server.speech import SpeechExchange, SpeechService
from headlong.server.tokens import answer, count_tokens, detokenize, tokenize

_COMPLETIONS: dict[str, type[Reply]] = {
    "/v1/chat/completions": ChatReply,
    "/v1/completions": TextReply,
    "/v1/responses": ResponsesReply,
    "/v1/messages": MessagesReply,
    "/infill": InfillReply,
}
_TOKENS = {
    "/tokenize": tokenize,
    "/detokenize": detokenize,
    "/v1/messages/count_tokens": count_tokens,
}
_SPEECH = {"/v1/audio/transcriptions": "transcribe", "/v1/audio/translations": "translate"}
_FOR_AUDIO = "This server's model takes only audio. Post a recording to /v1/audio/transcriptions."
_Route = Callable[[Request], Awaitable[Response]]


def build_app(model: Model, settings: Settings, rate_limit: RateLimit | None = None) -> FastAPI:
    """The app takes the model over: nothing else may use it. Replicas share a `rate_limit`."""
    hears = runner_of(model).builder.defaults.speech is not None
    service: BoundedService
    if hears:
        own = _speech_routes(service := SpeechService(model, settings))
    else:
        own = _text_routes(service := Service(model, settings))
    # From here on, a warning would be about a request, and may quote its prompt. What its
    # client should know is in the reply.
    warnings.simplefilter("ignore", HeadlongWarning)
    card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "headlong",
    }
    page = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    policy = {"Content-Security-Policy": _policy(page)}
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    rate_limit = rate_limit or local_rate_limit(settings.rate_limit)
    app.add_middleware(AccessControl, settings=settings, rate_limit=rate_limit)
    if settings.cors_origins:
        # Added last, it runs first: a browser's preflight has no key, and errors need its headers.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Headlong-Warning", "Retry-After"],
        )
    for path in (*_COMPLETIONS, *_TOKENS, *_SPEECH):
        app.router.add_route(path, own.get(path, partial(_not_here, hears)), ["POST"], path)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        check_model(name, settings)
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    # It reads files, so FastAPI is to call it in a thread.
    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def home() -> Response:
        if hears:
            return Response(_FOR_AUDIO, media_type="text/plain")
        return Response(page, 200, policy, "text/html")

    @app.exception_handler(ApiError)
    async def refused(request: Request, error: ApiError) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:100]}"
        return error_response(
            ApiError(error.status_code, message, headers=error.headers), request.scope
        )

    return app


def _text_routes(service: Service) -> dict[str, _Route]:
    return {
        **{path: partial(_exchange, service, protocol) for path, protocol in _COMPLETIONS.items()},
        **{path: partial(answer, service, work) for path, work in _TOKENS.items()},
    }


def _speech_routes(service: SpeechService) -> dict[str, _Route]:
    return {path: partial(_speech_exchange, service, task) for path, task in _SPEECH.items()}


async def _not_here(hears: bool, request: Request) -> Response:
    raise ApiError(400, _FOR_AUDIO if hears else "This server's model takes no audio.", "model")


async def _speech_exchange(service: SpeechService, task: str, request: Request) -> Response:
    return SpeechExchange(service, task)


async def _exchange(service: Service, protocol: type[Reply], request: Request) -> Response:
    return Exchange(service, protocol)


def _policy(page: str) -> str:
    """The page may run its own script, and talk to this server."""
    (script,) = re.findall("<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; frame-ancestors 'none'"
    )
