"""Lets a request in only if it comes from the app's own pages, in a browser that was given its link."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

UPLOAD_BYTES = 1_000_000_000
_ENVELOPE_BYTES = 10_000  # of a form around its file
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")  # on any port, since an SSH tunnel may use another
_HEADERS = {
    # NiceGUI compiles its templates in the browser. Nothing is loaded from anywhere else.
    "Content-Security-Policy": (
        "default-src 'self' 'unsafe-inline' 'unsafe-eval' data:; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """This ASGI middleware swaps the link's token for a cookie."""

    def __init__(self, app: ASGIApp, port: int) -> None:
        self.app, self.token = app, secrets.token_urlsafe(24)
        self._cookie = f"llmtune-{port}"  # a browser keeps cookies by host, whatever the port

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        request = HTTPConnection(scope)
        has_link = self._is_token(request.query_params.get("token"))
        if refusal := self._refusal(request, has_link):
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close"})
            return await PlainTextResponse(*refusal)(scope, receive, send)

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                if has_link:
                    headers.append(
                        "Set-Cookie", f"{self._cookie}={self.token}; Path=/; HttpOnly; SameSite=Strict"
                    )
            await send(message)

        return await self.app(scope, receive, with_headers)

    def _refusal(self, request: HTTPConnection, has_link: bool) -> tuple[str, int] | None:
        headers = request.headers
        if not _is_loopback(host := headers.get("host", "")):
            return "llmtune answers only to 127.0.0.1 and localhost.", 403
        # A page on another port counts as the same site, and so gets the cookie sent.
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not has_link
        if is_foreign or headers.get("origin", f"http://{host}") != f"http://{host}":
            return "llmtune takes no requests from other sites.", 403
        if not (has_link or self._is_token(request.cookies.get(self._cookie))):
            return "Open the link that `llmtune ui` has printed. Each start of the app has a new one.", 403
        if "transfer-encoding" in headers:
            return "An upload must state its length.", 411
        if int(headers.get("content-length", 0)) > UPLOAD_BYTES + _ENVELOPE_BYTES:
            return f"An upload may have at most {UPLOAD_BYTES / 1e9:g} GB.", 413
        return None

    def _is_token(self, candidate: str | None) -> bool:
        return secrets.compare_digest((candidate or "").encode(errors="replace"), self.token.encode())


def _is_loopback(host: str) -> bool:
    try:
        return urlsplit(f"//{host}").hostname in _LOOPBACK_NAMES and "@" not in host
    except ValueError:
        return False
