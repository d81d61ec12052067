"""The process of an embedded service: one job, no log, no metrics and no classic protocol."""

import asyncio
import contextlib
import importlib
import os
import signal
import socket
import sys
import threading
import time

import uvloop

from makespan.model.errors import UserError, warn_once
from makespan.model.policy import Policy
from makespan.policies import load_policy
from makespan.protocol import native
from makespan.server.access import Grant
from makespan.server.embedded import LISTEN, STOP_TIMEOUT_S
from makespan.server.listener import Listener
from makespan.server.service import Service, calm_garbage_collector

_PARENT_CHECK_S = 1.0
# Needed only when saving. By then a file of the job, such as queue.py, could hide what they import.
_LOADED_LATE = ["concurrent.futures.thread"]


def main(policy: str, token: str, path: list[str], control_descriptor: int, parent_pid: int) -> None:
    threading.Thread(target=_watch_parent, args=(parent_pid,), daemon=True).start()
    sys.stdout = sys.stderr  # what a user's policy prints is seen, but not in the job's output
    for name in _LOADED_LATE:
        importlib.import_module(name)
    sys.path[:] = dict.fromkeys([*path, *sys.path])
    try:
        loaded = load_policy(policy)
    except UserError as error:
        warn_once("policy", str(error))
        sys.exit(2)
    uvloop.run(_serve(loaded, policy, token, socket.socket(fileno=control_descriptor)))


async def _serve(policy: Policy, policy_name: str, token: str, control: socket.socket) -> None:
    service = Service(policy, native.Welcome(native.VERSION, policy_name), {token: Grant()})
    listener = Listener(service)
    stopping = asyncio.Event()
    loop = asyncio.get_running_loop()

    def obey() -> None:
        try:
            order, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        except OSError:
            order = b""
        if order == LISTEN:
            for descriptor in descriptors:
                listener.add(socket.socket(fileno=descriptor))
        else:
            loop.remove_reader(control.fileno())
            stopping.set()

    loop.add_reader(control.fileno(), obey)
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    calm_garbage_collector()
    await stopping.wait()
    listener.close()
    await service.close()
    with contextlib.suppress(Exception):
        sys.stderr.flush()
    os._exit(0)  # the job is waiting, and freeing a million tasks one by one helps nobody


def _watch_parent(parent_pid: int) -> None:
    """A fork of the parent may keep the control socket open, and a user's policy may never return."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_CHECK_S)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_TIMEOUT_S)
    os._exit(1)
