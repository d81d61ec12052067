"""A job's own service, as its session sees it. This module runs in the job's driver, so it imports little."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys

from makespan.model.job import Endpoint

LISTEN = b"L"
STOP = b"S"
STOP_TIMEOUT_S = 3.0

# The job's folders come last until the policy is loaded, so that a script named like a library hides nothing.
_BOOTSTRAP = """\
import json, os, sys
start = json.loads(os.environ.pop("MAKESPAN_EMBEDDED_START"))
sys.path += start["path"]
from makespan.server.embedded_main import main
main(**start)
"""


class EmbeddedService:
    """A service in a process of its own, which ends when this one does."""

    def __init__(self, policy: str) -> None:
        self._policy = policy
        self._token = secrets.token_urlsafe(24)
        self._endpoints: dict[str, Endpoint] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._owner_pid = os.getpid()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> None:
        """Spawn the process without waiting for it. Starting twice does nothing."""
        if self._process is not None:
            return
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        with theirs:
            start = {
                "policy": self._policy,
                "token": self._token,
                "path": [entry for entry in sys.path if isinstance(entry, str)],
                "control_descriptor": theirs.fileno(),
                "parent_pid": os.getpid(),
            }
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP],
                # Not an argument, since any user of the host can read those.
                env={**os.environ, "MAKESPAN_EMBEDDED_START": json.dumps(start)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def listen(self, host: str) -> Endpoint:
        """Where clients can connect, at once. Raises `OSError` if `host` is not this machine."""
        if host not in self._endpoints:
            self.start()
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with socket.create_server((host, 0), family=family, backlog=1024) as listener:
                # If the service has died, the port closes here and clients fall back as for any dead one.
                with contextlib.suppress(OSError):
                    if self._control is not None:
                        socket.send_fds(self._control, [LISTEN], [listener.fileno()])
                self._endpoints[host] = Endpoint(host, listener.getsockname()[1], self._token)
        return self._endpoints[host]

    def stop(self) -> None:
        """Have it save history and exit. One that is frozen is killed."""
        if self._process is None or self._control is None or os.getpid() != self._owner_pid:
            return
        control, self._control = self._control, None
        with control, contextlib.suppress(OSError):
            control.send(STOP)
        try:
            self._process.wait(STOP_TIMEOUT_S if self._endpoints else 0)  # unused, it has nothing to save
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
