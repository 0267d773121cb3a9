"""These ask a real app, which the test has started, what a browser would."""

import psutil
import pytest

from llmtune.apps.cli.main import main
from llmtune.apps.ui.guard import UPLOAD_BYTES
from web import App

SECRET = "<p>not for the app</p>"


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("guard") / "folder").mkdir()
    (folder.parent / "outside.html").write_text(SECRET)
    (folder / "link.html").symlink_to(folder.parent / "outside.html")
    (folder / "own.html").write_text("<p>own</p>")
    (folder / "notes.txt").write_text(SECRET)
    app = App(folder).start()
    app.cookie = f"llmtune-{app.port}={app.token}"
    yield app
    app.close()


def test_the_link_gives_a_cookie_that_scripts_and_other_sites_do_not_get(app):
    cookie = app.ask(f"/?token={app.token}").getheader("Set-Cookie")
    assert cookie.startswith(f"{app.cookie};") and "HttpOnly" in cookie and "SameSite=Strict" in cookie
    assert app.ask("/data", Cookie=app.cookie).status == 200
    assert (
        app.ask("/", Cookie=app.cookie, Host="localhost:9000", Origin="http://localhost:9000").status == 200
    )


@pytest.mark.parametrize(
    "path", ["/", "/?token=wrong", "/?token=%C3%A9", "/report?name=own.html", "/favicon.ico"]
)
def test_nothing_is_served_without_the_token(app, path):
    assert app.ask(path).status == app.ask(path, Cookie=f"llmtune-{app.port}=wrong").status == 403


@pytest.mark.parametrize(
    "header",
    [
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1.rebound.example"},
        {"Host": "[::1"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_another_host_or_origin_is_refused_even_with_the_cookie(app, header):
    assert app.ask("/", Cookie=app.cookie, **header).status == 403


def test_the_websocket_has_the_same_guard(app):
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    upgrade["Sec-WebSocket-Key"] = "AAAAAAAAAAAAAAAAAAAAAA=="

    def status(**headers):
        return app.ask("/_nicegui_ws/socket.io/?EIO=4&transport=websocket", **upgrade, **headers).status

    assert status(Cookie=app.cookie, Origin=app.url) == 101
    assert status(Origin=app.url) == status(Cookie=app.cookie, Origin="http://other.example") == 403


def test_only_the_apps_own_pages_may_upload(app):
    path = "/_nicegui/client/any/upload/1"
    assert app.ask(path, "POST").status == 403
    assert app.ask(path, "POST", Cookie=app.cookie, Origin="http://other.example").status == 403
    assert app.ask(path, "POST", Cookie=app.cookie, Origin=app.url).status == 404


def test_an_upload_over_the_limit_is_refused_before_it_is_read(app):
    response = app.ask("/", "POST", Cookie=app.cookie, Content_Length=str(2 * UPLOAD_BYTES))
    assert response.status == 413 and "1 GB" in response.text


def test_only_pages_inside_the_folder_are_served_and_in_a_sandbox(app):
    allowed = app.ask("/report?name=own.html", Cookie=app.cookie)
    assert allowed.text == "<p>own</p>" and allowed.getheader("Content-Security-Policy").startswith(
        "sandbox;"
    )
    for name in ("../outside.html", app.folder.parent / "outside.html", "link.html", "notes.txt", "%00.html"):
        assert app.ask(f"/report?name={name}", Cookie=app.cookie).status == 404
    assert "is not inside the app" in app.ask("/run?name=..", Cookie=app.cookie).text


def test_it_listens_on_loopback_and_has_no_torch_after_drawing_every_page(app):
    for page in ("/", "/data", "/new", "/compare", "/chat", "/export"):
        assert app.ask(page, Cookie=app.cookie).status == 200
    process = psutil.Process(app.process.pid)
    assert {
        connection.laddr.ip for connection in process.net_connections() if connection.status == "LISTEN"
    } == {"127.0.0.1"}
    libraries = " ".join(mapping.path for mapping in process.memory_maps())
    assert "pydantic_core" in libraries and "libtorch" not in libraries


def test_the_commands_mistakes(app, capsys):
    for words, error in {
        ("nowhere",): "nowhere is not a folder",
        (str(app.folder), "--port", app.port): f"Cannot listen on port {app.port}",
        ("--port", "70000"): "--port cannot be",
        ("--host", "0.0.0.0"): "There is no option --host",
        ("one", "two"): "takes one folder",
    }.items():
        assert main(["ui", *words]) == 2 and error in capsys.readouterr().err
