"""A server's configuration, and the limits that hold for every server."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.core.options import DEFAULT_BATCH_SIZE

KEY_VARIABLE = "HEADLONG_API_KEY"
MAX_BODY_BYTES = 2**21
MAX_MESSAGES = 1024
# Of one prompt: n.
MAX_CHOICES = 16
# Of one request: n times its prompts.
MAX_ANSWERS = 1024
MAX_TOP_LOGPROBS = 20
# Of one request at a time: its choices times the beams or the samples of its search.
MAX_PATHS = 16
# A client that sends or reads nothing for so long is disconnected.
CLIENT_TIMEOUT_SECONDS = 60
_MAX_KEYS = 64
# As a browser writes it.
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*A-Z]+")


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str
    keys: Sequence[str] = field(default=(), repr=False)
    # Whether only this machine can reach the server.
    local: bool = True
    batch_size: int = DEFAULT_BATCH_SIZE
    queue_size: int = 128
    token_limit: int = 4096
    cache_tokens: int | None = None
    # For a Whisper: the MiB of a request, and the seconds of its recording.
    upload_limit: int = 25
    duration_limit: int = 3600
    # Requests a minute, for each key.
    rate_limit: int | None = None
    # The origins whose pages may call the server.
    cors_origins: Sequence[str] = ()
    # The seconds that requests get to finish, after a signal to stop.
    shutdown_timeout: int = 50
    # The defaults for every request.
    options: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checks.integer("--batch-size", self.batch_size, low=1)
        checks.integer("--queue-size", self.queue_size)
        checks.integer("--token-limit", self.token_limit, low=1)
        checks.integer("--upload-limit", self.upload_limit, low=1)
        checks.integer("--duration-limit", self.duration_limit, low=1)
        checks.integer("--shutdown-timeout", self.shutdown_timeout)
        if self.cache_tokens is not None:
            checks.integer("--cache-tokens", self.cache_tokens, low=2)
        if self.rate_limit is not None:
            checks.integer("--rate-limit", self.rate_limit, low=1)
        for origin in self.cors_origins:
            if origin == "*" and not self.keys:
                raise HeadlongError("--cors-origin '*' needs --api-key: any site could get in.")
            if origin != "*" and not _ORIGIN.fullmatch(origin):
                raise checks.refuse(
                    "--cors-origin", "like https://example.org, with no path", origin
                )
        checks.integer("The number of API keys", len(self.keys), high=_MAX_KEYS)
        if not all(
            key and key.isascii() and key.isprintable() and " " not in key for key in self.keys
        ):
            raise HeadlongError("An API key must be printable ASCII without spaces, and not empty.")
