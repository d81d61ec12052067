"""`makespan run` runs a program as `python` would."""

import os
import signal
import subprocess
import sys
import zipapp

import pytest

from tests.support.programs import MAKESPAN, finish, run_script, start_script, write_script

INSPECT = """
import atexit, pickle, secrets, sys, threading, time

class Point:
    pass

atexit.register(print, "at exit")
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path)
print(sorted(globals()), secrets.PASSWORD, type(pickle.loads(pickle.dumps(Point()))), sys.stdin.read())
"""


def both(arguments, folder):
    return [
        subprocess.run([*launcher, *arguments], cwd=folder, input="typed", capture_output=True, text=True)
        for launcher in ([sys.executable], [*MAKESPAN, "run"])
    ]


@pytest.mark.parametrize("target", [["app/__main__.py"], ["-m", "inspecting"], ["app.pyz"]], ids=str)
def test_the_program_sees_what_python_shows_it(tmp_path, target):
    for folder, name in ((tmp_path / "app", "__main__.py"), (tmp_path, "inspecting.py")):
        write_script(folder, INSPECT, name)
        write_script(folder, "PASSWORD = 'the local module'", "secrets.py")
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.pyz")
    stock, ours = both([*target, "--policy", "x", "-m", "--", "a b"], tmp_path)
    assert stock.returncode == ours.returncode == 0, ours.stderr
    assert ours.stdout == stock.stdout and "the local module" in ours.stdout
    assert ours.stderr.startswith("makespan: run ")


@pytest.mark.parametrize(
    "source",
    [
        "import sys; sys.exit(7)",
        "raise SystemExit('because')",
        "def f():\n    1 / 0\nf()",
        "def (",
        "raise KeyboardInterrupt",
    ],
)
def test_failures_read_and_exit_as_in_python(tmp_path, source):
    write_script(tmp_path, source)
    stock, ours = both(["job.py"], tmp_path)
    assert ours.returncode == stock.returncode != 0
    assert ours.stderr.startswith(stock.stderr + "makespan: run ") and "incomplete" in ours.stderr


def test_a_script_as_windows_saves_it(tmp_path):
    (tmp_path / "job.py").write_bytes("print('é')\r\n".encode("utf-8-sig"))
    assert run_script(tmp_path / "job.py").stdout == "é\n"


def test_signals_reach_the_program(tmp_path):
    source = """
        import signal, time
        signal.signal(signal.SIGUSR1, lambda *_: print("handled", flush=True))
        print("ready", flush=True)
        while True:
            time.sleep(0.05)
    """
    process, run = start_script(write_script(tmp_path, source))
    try:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "handled\n"
    finally:
        process.terminate()
    finished = finish(process, run, check=False)
    assert finished.returncode == -signal.SIGTERM and finished.report()["incomplete"]


def test_a_forked_child_leaves_the_run_alone(tmp_path):
    source = """
        import os, sys, makespan
        if os.fork() == 0:
            sys.exit(0)
        os.wait()
        with makespan.span("after the fork"):
            pass
    """
    finished = run_script(write_script(tmp_path, source))
    assert finished.stderr.count("makespan: run ") == 1
    assert finished.rows("SELECT name FROM spans") == [{"name": "after the fork"}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.py"], "cannot open absent.py"),
        (["-m", "absent"], "no module named 'absent'"),
        (["--policy", "fastest", "job.py"], "no policy 'fastest'"),
        (["--server", "nowhere", "job.py"], "HOST:PORT"),
        (["--server", "127.0.0.1:1", "--policy", "fifo", "job.py"], "has its own policy"),
        (["--observe", "--policy", "fifo", "job.py"], "takes no policy"),
        (["--tracing-sampling-rate", "nan", "job.py"], "from 0 to 1"),
        (["--priority", "99999999", "job.py"], "priority must be"),
        (["--out", ".", "job.py"], "already exists"),
    ],
)
def test_mistakes_are_named_before_the_program_starts(tmp_path, makespan_home, arguments, cause):
    write_script(tmp_path, "print('started')")
    result = subprocess.run([*MAKESPAN, "run", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr and "Traceback" not in result.stderr
    assert not (makespan_home / "runs").exists()


def test_workers_and_the_package_load_no_heavy_library():
    source = """
import sys, makespan, makespan.adapters.process, makespan.client.link, makespan.query.auto
makespan.span, makespan.options, makespan.init
print(sorted({"duckdb", "aiohttp", "click", "rich", "numpy", "structlog", "polars"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True, env=os.environ) == "[]\n"
