"""Starts `makespan ui` and Chromium, for the page's benchmark and tests."""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def launch_chromium() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        raise RuntimeError(f"None of {', '.join(BROWSERS)} is on PATH. Install Chromium.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_OFFLINE_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@dataclass
class UiServer:
    url: str
    token: str
    process: subprocess.Popen[str]

    def link(self, route: str) -> str:
        return f"{self.url}/#{route}{'&' if '?' in route else '?'}token={self.token}"

    def get(
        self, path: str, headers: dict[str, str] | None = None, **params: object
    ) -> tuple[int, Any, bytes]:
        """Status, headers and body. The token is sent unless other `headers` are given."""
        if headers is None:
            headers = {"Authorization": f"Bearer {self.token}"}
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)) as link:
            link.request("GET", f"{path}?{urlencode(params)}" if params else path, headers=headers)
            response = link.getresponse()
            return response.status, response.headers, response.read()

    def json(self, path: str, **params: Any) -> Any:
        """Waits for work in the background, as the page does."""
        status = 202
        while status == 202:
            status, _, body = self.get(path, **params)
        if status != 200:
            raise RuntimeError(f"{path} answered {status}: {body!r}")
        return json.loads(body)


@contextlib.contextmanager
def start_ui(run: Path | None, *arguments: str, env: dict[str, str] | None = None) -> Iterator[UiServer]:
    command = [sys.executable, "-m", "makespan", "ui", "--no-browser", "--port", "0", *arguments]
    environment = {**os.environ, **(env or {})}
    with subprocess.Popen(
        command + ([str(run)] if run else []), stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            assert process.stdout
            link = process.stdout.readline().strip()
            if not link:
                raise RuntimeError(f"makespan ui exited with {process.wait()}")
            token = environment.get("MAKESPAN_TOKEN") or link.rpartition("token=")[2]
            yield UiServer(link.partition("/#")[0], token, process)
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
