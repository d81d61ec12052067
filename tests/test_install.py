"""Installed outside the checkout, makespan runs a Ray job and serves the page. `.ci/run` runs this."""

import importlib.metadata
import json
import os
import subprocess
import sys
import urllib.request
import venv
from pathlib import Path

import pytest

from tests.support.programs import write_script

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]
ROOT = Path(__file__).parents[1]
JOB = """
import ray
ray.init()
print(sum(ray.get([ray.remote(lambda number: number * number).remote(number) for number in range(10)])))
"""


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    (built,) = folder.glob("*.whl")
    return f"{built}[ray]"


def git_url(folder):
    # Older releases of pip refuse a URL without a host.
    return f"makespan[ray] @ git+{ROOT.as_uri().replace('file://', 'file://localhost', 1)}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_clean_install(tmp_path, ray_env, source):
    venv.create(tmp_path / "venv", with_pip=True)
    commands = tmp_path / "venv" / "bin"
    requirements = [source(tmp_path), f"ray=={importlib.metadata.version('ray')}"]  # as the shared cluster
    subprocess.run([commands / "pip", "install", "--quiet", "--no-compile", *requirements], check=True)
    env = {**os.environ, **ray_env, "MAKESPAN_TOKEN": "a-token-for-this-test"}

    def makespan(*arguments):
        command = [commands / "makespan", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    finished = makespan("run", write_script(tmp_path, JOB))
    assert finished.stdout.splitlines()[-1] == "285" and "warning" not in finished.stderr, finished.stderr
    report = json.loads(makespan("report", "--json").stdout)
    assert report["tasks"] == 10 and report["decisions"]["service"] > 0 and report["dropped_events"] == 0

    without_extra = makespan("run", "--profile", "memory", "job.py")
    assert without_extra.returncode == 2 and "pip install '.[profile]'" in without_extra.stderr
    assert "pip install 'memray>=" in without_extra.stderr

    (package,) = (tmp_path / "venv").glob("lib/*/site-packages/makespan")
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT / "src" / "makespan", text=True)
    assert [name for name in tracked.splitlines() if not (package / name).exists()] == []

    command = [commands / "makespan", "ui", "--no-browser", "--port", "0"]
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as ui:
        try:
            url = next(word for line in ui.stdout for word in line.split() if word.startswith("http://"))
            base = "/".join(url.split("/")[:3])
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"<script" in direct.open(base).read()
            direct.addheaders = [("Authorization", f"Bearer {env['MAKESPAN_TOKEN']}")]
            assert report["run"]["id"].encode() in direct.open(f"{base}/api/runs").read()
        finally:
            ui.terminate()
