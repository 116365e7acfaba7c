"""The server's page in a browser, against scripted replies."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from queue import Queue

import pytest
from selenium.webdriver.support.wait import WebDriverWait


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        page = files("headlong.server").joinpath("page.html").read_bytes()
        self.begin(200, "text/html" if self.path == "/" else "application/json")
        self.wfile.write(page if self.path == "/" else b'{"data": [{"id": "owner/model"}]}')

    def do_POST(self):
        self.server.asked.append(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.head is None:
            return
        self.begin(*self.server.head)
        for part in iter(self.server.parts.get, None):
            self.wfile.write(part.encode())

    def begin(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def site(browser):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.asked, server.parts, server.head = [], Queue(), (200, "text/event-stream")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser.get(f"http://127.0.0.1:{server.server_port}/")
        shown(browser, "model", "owner/model")
        yield server
        server.parts.put(None)
        server.shutdown()


def event(text, **more):
    choices = [{"delta": {"content": text}, "finish_reason": None}]
    return f"data: {json.dumps({'choices': choices, 'headlong': {'tokens': 1}, **more})}\n\n"


def shown(browser, name, text):
    element = browser.find_element("id", name)
    WebDriverWait(browser, 60, 0.05).until(lambda _: text in element.text, f"no {text!r}")


def press(browser):
    browser.find_element("id", "run").click()


@pytest.mark.parametrize(
    ("head", "body", "message"),
    [
        ((502, "text/html"), "<h1>Oops</h1>", "answered 502 Bad Gateway"),
        ((504, "application/json"), '{"message": "late"}', "answered 504"),
        ((200, "text/html"), "<h1>Sign in</h1>", "A proxy may have answered"),
        ((429, "application/json"), '{"error": {"message": "<b>Full</b>"}}', "<b>Full</b>"),
        ((200, "text/event-stream"), ": ping\n\n" + event("Half"), "was lost"),
    ],
)
def test_a_failure_is_named(site, browser, head, body, message):
    site.head = head
    for part in (body, None):
        site.parts.put(part)
    press(browser)
    shown(browser, "status", message)
    shown(browser, "run", "Run")


def test_a_server_that_is_down_is_named(site, browser):
    # The browser may have opened a spare connection, which outlives the listener.
    site.head = None
    site.shutdown()
    site.server_close()
    press(browser)
    shown(browser, "status", f"Cannot reach the server at 127.0.0.1:{site.server_port}")


def test_stop_works_after_the_text_is_cleared(site, browser):
    site.parts.put(event("Begun", warnings=["It cannot represent <i>."]))
    press(browser)
    shown(browser, "warning", "It cannot represent <i>.")
    browser.find_element("id", "text").clear()
    press(browser)
    shown(browser, "status", "Stopped.")


@pytest.mark.parametrize("text", ["", "  \n "])
def test_a_text_without_words_is_refused(site, browser, text):
    browser.find_element("id", "text").clear()
    browser.find_element("id", "text").send_keys(text)
    press(browser)
    shown(browser, "status", "The text is empty")
    assert site.asked == []


def test_the_view_follows_the_answer_until_the_reader_scrolls_back(site, browser):
    answer = browser.find_element("id", "answer")
    press(browser)
    site.parts.put(event("line\n" * 100) + event("first"))
    shown(browser, "answer", "first")
    top, seen, whole = map(answer.get_property, ("scrollTop", "clientHeight", "scrollHeight"))
    assert top > 0
    assert top + seen == pytest.approx(whole, abs=1)
    browser.execute_script("arguments[0].scrollTop = 0", answer)
    site.parts.put(event("line\n" * 100 + "second"))
    shown(browser, "answer", "second")
    assert answer.get_property("scrollTop") == 0


@pytest.mark.parametrize(("width", "height"), [(320, 568), (390, 664), (667, 320)])
def test_a_phone_shows_run_and_the_answer_without_scrolling(site, browser, width, height):
    screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    try:
        for name in ("run", "answer"):
            box = browser.find_element("id", name).rect
            assert box["x"] + box["width"] <= width
            assert box["y"] + box["height"] <= height
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
