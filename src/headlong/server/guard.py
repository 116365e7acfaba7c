"""Middleware that authenticates each request, and says which tenant it belongs to."""

import base64
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from headlong.server.bodies import error_response
from headlong.server.errors import ApiError
from headlong.server.rates import RateLimit, check_rate
from headlong.server.settings import Settings

# In a request's scope: the number of its key. Without keys, that is 0 for a client on this machine,
# and None for any other.
KEY = "headlong.key"
# A proxy's own address is on loopback, wherever its clients are.
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-real-ip")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class AccessControl:
    def __init__(self, app: ASGIApp, settings: Settings, rate_limit: RateLimit | None) -> None:
        self._app, self._local, self._rate_limit = app, settings.local, rate_limit
        self._origins = set(settings.cors_origins)
        self._keys = [key.encode() for key in settings.keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            try:
                scope[KEY] = self._admit(scope, Headers(scope=scope))
                if self._rate_limit and scope["method"] == "POST":
                    await check_rate(self._rate_limit, scope[KEY])
            except ApiError as error:
                await error_response(error, scope)(scope, receive, send)
                return
        await self._app(scope, receive, send)

    def _admit(self, scope: Scope, headers: Headers) -> int | None:
        # A page of another site can post a form here, but a browser lets it post JSON only if we
        # agree, which we do only for --cors-origin.
        is_json = headers.get("content-type", "").lower().startswith("application/json")
        # A recording does come as a form. A bearer's key needs our agreement too.
        has_key = headers.get("authorization", "").lower().startswith("bearer ")
        invited = has_key or headers.get("origin") in self._origins
        uploads = invited and scope["path"].startswith("/v1/audio/")
        if scope["method"] == "POST" and "origin" in headers and not (is_json or uploads):
            message = "A request from a browser must be application/json, or audio from a page of"
            raise ApiError(403, f"{message} --cors-origin.")
        if not self._keys:
            # By DNS rebinding, such a page can also have its own name resolve to this machine.
            if self._local and not is_loopback(_host(headers)):
                raise ApiError(403, "Without --api-key, the server answers only as localhost.")
            proxied = any(name in headers for name in _PROXY_HEADERS)
            return 0 if self._local and not proxied else None
        # Anthropic's clients send the second, and some of them both.
        given = _key(headers.get("authorization", "")), headers.get("x-api-key", "").encode()
        matches = [any(hmac.compare_digest(one, key) for one in given) for key in self._keys]
        if not any(matches):
            # A browser can send a key only as a password, for which it then asks.
            scheme = (
                'Basic realm="The password is the API key"' if scope["path"] == "/" else "Bearer"
            )
            message = "The API key is missing or wrong. Send it as: Authorization: Bearer KEY"
            raise ApiError(401, message, None, "invalid_api_key", {"WWW-Authenticate": scheme})
        return matches.index(True)


def _host(headers: Headers) -> str:
    try:
        return urlsplit(f"//{headers.get('host', 'localhost')}").hostname or ""
    except ValueError:
        return ""


def _key(authorization: str) -> bytes:
    scheme, _, credentials = authorization.strip().partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
    return credentials.strip().encode() if scheme.lower() == "bearer" else b""
