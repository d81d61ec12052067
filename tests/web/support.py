"""A real `makespan ui` process, and a real Chromium to look at it."""

import contextlib

import pytest

from benchmarks.browser import launch_chromium, start_ui


class Ui:
    """A server and its pages. An error in a page's console fails the test, unless it was expected."""

    def __init__(self, server, browser):
        self.server = server
        self.url, self.token = server.url, server.token
        self.get, self.json = server.get, server.json
        self._browser = browser
        self._contexts = []
        self._errors = []
        self._expected = []

    @property
    def run_id(self):
        return self.json("/api/settings")["run"]

    def expect_console_error(self, text):
        self._expected.append(text)

    def visit(self, url, **options):
        context = self._browser.new_context(**{"viewport": {"width": 1440, "height": 900}, **options})
        self._contexts.append(context)
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and self._errors.append(message.text))
        page.on("pageerror", lambda error: self._errors.append(f"{error}\n{error.stack}"))
        page.goto(url)
        return page

    def page(self, route="/", **options):
        return self.visit(self.server.link(route), **options)

    def run_page(self, rest="", **options):
        return self.page(f"/runs/{self.run_id}/{rest}", **options)

    def close_pages(self):
        while self._contexts:
            self._contexts.pop().close()
        errors = [error for error in self._errors if not any(text in error for text in self._expected)]
        self._errors, self._expected = [], []
        assert not errors


@contextlib.contextmanager
def serve_ui(run_folder=None, *arguments, env=None, browser=None):
    """Without a browser, only `get` and `json` work."""
    with start_ui(run_folder, *arguments, env=env) as server:
        ui = Ui(server, browser)
        try:
            yield ui
        finally:
            ui.close_pages()


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running, which other tests would trip over."""
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def open_ui(browser):
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, env=None: stack.enter_context(serve_ui(*arguments, env=env, browser=browser))
