"""Serves the pages behind the guard, in the frame that they share."""

import contextlib
import os
import socket
import threading
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from nicegui import app, ui
from starlette.datastructures import QueryParams
from starlette.responses import FileResponse, PlainTextResponse, Response

from llmtune.apps.ui import workers
from llmtune.apps.ui.guard import Guard
from llmtune.apps.ui.pages import chat, compare, data, export, new_run, run_page, runs
from llmtune.apps.ui.widgets import box, button, empty, link, text
from llmtune.apps.ui.workspace import Workspace
from llmtune.core.servers import LOOPBACK
from llmtune.errors import UsageError

Page = Callable[[Workspace, QueryParams], object]

_PORT = 7860
_PAGES: dict[str, tuple[str, Page]] = {
    "/": ("Runs", runs.draw),
    "/data": ("Data", data.DataPage),
    "/new": ("New run", new_run.NewRunPage),
    "/compare": ("Compare", compare.draw),
    "/chat": ("Chat", chat.draw),
    "/export": ("Export", export.draw),
}
# The token is in a cookie by now, and should not stay in the address bar.
_FORGET_TOKEN = """<script>{
const url = new URL(location); url.searchParams.delete("token"); history.replaceState(null, "", url);
}</script>"""
_SWITCH_THEME = """() => {
const dark = !Quasar.Dark.isActive; Quasar.Dark.set(dark);
document.cookie = `llmtune-dark=${dark}; Path=/; Max-Age=31536000; SameSite=Strict`;
}"""
_ICON = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32"><rect width="32" height="32" rx="7"
fill="#4f56d9"/><path d="M7 8c2 13 7 15 18 16" fill="none" stroke="#fff" stroke-width="3.5"/></svg>"""


def run(folder: Path, port: int | None) -> None:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    workspace, listener = Workspace(folder), _listen(port)
    os.chdir(workspace.root)  # so names mean the same in the app, its workers and the commands that it shows
    os.environ["PYTHONSAFEPATH"] = "1"  # or a file such as random.py there would stand in for a library

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/?token={guard.token}"
        print(f"llmtune is open on {workspace.root}:\n  {url}\nCtrl-C closes it. Runs go on.", flush=True)
        threading.Thread(target=workspace.runs, daemon=True).start()  # which are then quick to list
        yield
        workers.close_all()

    site = FastAPI(lifespan=lifespan, openapi_url=None)
    guard = Guard(site, listener.getsockname()[1])
    _add_routes(workspace)
    ui.run_with(
        site,
        favicon=_ICON,
        language="en-US",
        tailwind=False,
        reconnect_timeout=30,
        binding_refresh_interval=None,
        gzip_middleware_factory=None,
    )
    workers.warm_up()
    config = uvicorn.Config(
        guard, log_level="warning", ws="wsproto", proxy_headers=False, timeout_graceful_shutdown=2
    )
    uvicorn.Server(config).run([listener])


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, _PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        reason = str(error.strerror).partition(" (")[0]
        raise UsageError(f"Cannot listen on port {port}: {reason}. Choose another --port.") from None


def _add_routes(workspace: Workspace) -> None:
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    ui.add_head_html(f"<style>{style}</style>{_FORGET_TOKEN}", shared=True)
    for path, (title, page) in (_PAGES | {"/run": ("Runs", run_page.RunPage)}).items():
        ui.page(path, title=f"{title} · llmtune")(_framed(workspace, title, page))

    @app.get("/report")
    def report(name: str) -> Response:
        """Serves a run's or an evaluation's page, in a sandbox because it is a file like any other."""
        with contextlib.suppress(UsageError):
            if (file := workspace.inside(name)).suffix == ".html" and file.is_file():
                policy = "sandbox; default-src 'none'; style-src 'unsafe-inline'"
                return FileResponse(file, headers={"Content-Security-Policy": policy})
        return PlainTextResponse("There is no such report in the app's folder.", 404)


def _framed(workspace: Workspace, current: str, page: Page) -> Callable[[Request], None]:
    def draw(request: Request) -> None:
        workspace.forget()  # a page's choices are drawn only once, so they need a new scan
        ui.dark_mode({"true": True, "false": False}.get(request.cookies.get("llmtune-dark", "")))
        with box("top", "header"):
            link("llmtune", "/", "brand")
            with box(tag="nav"):
                for path, (title, _) in _PAGES.items():
                    link(title, path).props("aria-current=page" if title == current else "")
            text(workspace.root.name, "folder").props["title"] = str(workspace.root)
            button("Switch between light and dark", lambda: None, "contrast", "bare").on(
                "click", js_handler=_SWITCH_THEME
            )
        with box("stack page") as main:
            try:
                page(workspace, request.query_params)
            except UsageError as error:
                with main.clear(), empty("search_off", "That cannot be shown", str(error)):
                    link("Go to the runs", "/")
        ui.skip_link(target=main)

    return draw
