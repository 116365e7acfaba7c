"""`headlong serve`: a server for OpenAI's and Anthropic's APIs."""

import os
from importlib.util import find_spec
from typing import Annotated, Any

import typer

import headlong
from headlong.cli import flags
from headlong.cli.terminal import report
from headlong.core import checks
from headlong.core.errors import HeadlongError, missing_extra
from headlong.core.options import NO_SERVE
from headlong.server.settings import KEY_VARIABLE, Settings

_ACCESS, _WHISPER = "Access", "For a Whisper"


@flags.with_shared(NO_SERVE)
def serve(
    model: flags.ModelName,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port; 0 picks a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            help=f"A key for clients. May be repeated. Or set {KEY_VARIABLE}=A,B.",
            rich_help_panel=_ACCESS,
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The model's name in the API; by default, MODEL.")
    ] = None,
    batch_size: flags.BatchSize = Settings.batch_size,
    queue_size: Annotated[
        int, typer.Option(help="Requests that may wait for the batch. More get HTTP 429.")
    ] = Settings.queue_size,
    token_limit: Annotated[
        int, typer.Option(help="The longest answer, and a chat's default length.")
    ] = Settings.token_limit,
    cache_tokens: Annotated[
        int | None,
        typer.Option(help="KV cache tokens for running requests; by default, half the memory."),
    ] = None,
    upload_limit: Annotated[
        int, typer.Option(help="The largest request, in MiB.", rich_help_panel=_WHISPER)
    ] = Settings.upload_limit,
    duration_limit: Annotated[
        int, typer.Option(help="The longest recording, in seconds.", rich_help_panel=_WHISPER)
    ] = Settings.duration_limit,
    rate_limit: Annotated[
        int | None,
        typer.Option(
            help="Requests a minute for each key. More get HTTP 429.", rich_help_panel=_ACCESS
        ),
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(
            help="An origin whose web pages may call the server. May be repeated.",
            rich_help_panel=_ACCESS,
        ),
    ] = None,
    shutdown_timeout: Annotated[
        int, typer.Option(help="The seconds that requests get to finish after SIGTERM or Ctrl-C.")
    ] = Settings.shutdown_timeout,
    ray: flags.Ray = None,
    replicas: Annotated[
        int | None, typer.Option(help="Replicas under --ray; by default, one for each machine.")
    ] = None,
    **shared: Any,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. Generation flags set the defaults for requests."""
    if not all(map(find_spec, ("fastapi", "prometheus_client", "python_multipart", "uvicorn"))):
        raise missing_extra("serve", "The server")
    from headlong.server import process
    from headlong.server.app import build_app
    from headlong.server.guard import is_loopback

    loading, options = flags.split(shared)
    if replicas is not None and ray is None:
        raise HeadlongError("--replicas needs --ray.")
    if replicas is not None:
        checks.integer("--replicas", replicas, low=1)
    # A variable that is set and empty is a key that went missing, and must not open the server.
    variable = os.environ.get(KEY_VARIABLE)
    keys = api_key or ([] if variable is None else [key.strip() for key in variable.split(",")])
    settings = Settings(
        name=name or model,
        keys=list(dict.fromkeys(keys)),
        local=is_loopback(host),
        batch_size=batch_size,
        queue_size=queue_size,
        token_limit=token_limit,
        cache_tokens=cache_tokens,
        upload_limit=upload_limit,
        duration_limit=duration_limit,
        rate_limit=rate_limit,
        cors_origins=cors_origin or (),
        shutdown_timeout=shutdown_timeout,
        options=options,
    )
    if not settings.local and not keys:
        report(f"Warning: Whoever can reach {host} can use this server. See --api-key.")

    with process.bind(host, checks.integer("--port", port, high=65535)) as listener:
        port = listener.getsockname()[1]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"

        def announce() -> None:
            report(f"Serving {settings.name} at {address}/v1, with a page at {address}/")

        if ray is None:
            app = build_app(headlong.load(model, **loading), settings)
            process.run(app, listener, announce, shutdown_timeout)
            return

    from headlong.cluster.connection import connected, plan_workers

    with connected(ray):
        from headlong.cluster.serving import serve_on_ray

        serve_on_ray(plan_workers(model, loading, replicas), settings, host, port, announce)
