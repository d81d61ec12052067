"""A worker without an engine: it joins a job, and runs each task that it reads from stdin on a thread."""

import ctypes
import json
import os
import sys
import threading

from makespan.adapters.process import join_job
from makespan.model.job import JobSettings
from tests.profilers import planted

PR_SET_DUMPABLE, PR_CAPBSET_DROP, CAP_SYS_PTRACE = 4, 24, 19


def run_task(process, task, function, argument, repeat):
    for number in range(repeat):
        running = process.begin(task if repeat == 1 else f"{task}-{number}", function)
        with process.running(running):
            getattr(planted, function)(argument)
        process.end(running)
    os.write(1, f"{task}\n".encode())


def main():
    settings, node, quirk = sys.argv[1:]
    if quirk == "no-ptrace":
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_SYS_PTRACE, 0, 0, 0)
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    elif quirk == "no-memray":
        sys.modules["memray"] = None
    process = join_job(JobSettings.from_text(settings), "plain", node, f"worker-{os.getpid()}")
    modules = [name for name in sys.modules if name.startswith(("makespan.profilers", "memray", "duckdb"))]
    print(json.dumps({"process": process.recorder.process, "modules": modules}), flush=True)
    for line in sys.stdin:
        threading.Thread(target=run_task, args=(process, *json.loads(line)), daemon=True).start()


if __name__ == "__main__":
    main()
