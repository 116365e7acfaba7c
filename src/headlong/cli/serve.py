"""`headlong serve`: an OpenAI-compatible server."""

import os
from importlib.util import find_spec
from typing import Annotated, Any

import typer

import headlong
from headlong.cli.flags import ModelName, split_flags, with_flags_but
from headlong.cli.inputs import BatchSize
from headlong.cli.terminal import report
from headlong.core import checks
from headlong.core.errors import HeadlongError, missing_extra
from headlong.server.settings import KEY_VARIABLE, Settings

_NEEDED = ("fastapi", "prometheus_client", "uvicorn")


@with_flags_but(("prediction", "raw", "logprobs", "num_return_sequences", "document", "sketch"))
def serve(
    model: ModelName,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(help=f"May be repeated. Or set {KEY_VARIABLE}, with commas between keys."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What clients call the model; by default, MODEL.")
    ] = None,
    batch_size: BatchSize = Settings.batch_size,
    queue_size: Annotated[
        int, typer.Option(help="Answers that may wait beyond those. More get 429.")
    ] = Settings.queue_size,
    token_limit: Annotated[
        int, typer.Option(help="The most tokens of an answer.")
    ] = Settings.token_limit,
    cache_tokens: Annotated[
        int | None,
        typer.Option(help="Tokens that running requests may hold; by default, half of the memory."),
    ] = None,
    shutdown_timeout: Annotated[
        int, typer.Option(help="The seconds that requests get to finish after SIGTERM or Ctrl-C.")
    ] = Settings.shutdown_timeout,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Deploy on this Ray cluster; local starts one."),
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(help="With --ray; by default, one for each machine.")
    ] = None,
    **flags: Any,
) -> None:
    """Serve a model through OpenAI's API. The options of a request set its defaults."""
    if not all(map(find_spec, _NEEDED)):
        raise missing_extra("serve", "The server")
    from headlong.server import process
    from headlong.server.app import build_app
    from headlong.server.guard import is_loopback

    loading, options = split_flags(flags)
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

    from headlong.cluster.connection import connected, plan_crew

    with connected(ray):
        from headlong.cluster.serving import serve_on_ray

        serve_on_ray(plan_crew(model, loading, replicas), settings, host, port, announce)
