"""What needs a cluster of its own: nodes that come and go, Ray Client, job submission, the autoscaler."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import makespan
from tests.server.support import Server, wait_until
from tests.support.programs import run_script, write_script

RAY = str(Path(sys.executable).with_name("ray"))


def test_nodes_join_and_die(tmp_path):
    source = """
        import json, os, time, ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
        ray.init(address=cluster.address)

        @ray.remote
        def work(index, flag):
            open(f"ran-on-{ray.get_runtime_context().get_node_id()}", "w").close()
            while not os.path.exists(flag):
                time.sleep(0.01)
            return index

        flag = os.path.abspath("flag")
        refs = [work.remote(index, flag) for index in range(10)]
        late = cluster.add_node(num_cpus=1, object_store_memory=100 << 20)
        while not os.path.exists(f"ran-on-{late.node_id}"):
            time.sleep(0.05)
        cluster.remove_node(late)
        open(flag, "w").close()
        assert ray.get(refs) == list(range(10))
        print("RESULT", json.dumps(late.node_id))
        ray.shutdown()
        cluster.shutdown()
    """
    finished = run_script(write_script(tmp_path, source))
    assert finished.warnings == []
    assert finished.rows(f"SELECT outcome FROM tasks WHERE chosen_node = '{finished.result}' LIMIT 1") == [
        {"outcome": "ok"}
    ]
    assert finished.rows("SELECT count(*) AS n FROM tasks WHERE outcome = 'ok'") == [{"n": 10}]


@pytest.fixture
def ray_token(monkeypatch):
    """`ray start` insists on one."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def ray_head(*options, env, port=None):
    port = port or free_port()
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        command = [RAY, "start", "--head", "--block", f"--port={port}", f"--temp-dir={folder}", *options]
        command.append(f"--object-store-memory={100 << 20}")
        env = {**env, "PYTHONUNBUFFERED": "1"}
        head = subprocess.Popen(command, env={**os.environ, **env}, stdout=subprocess.PIPE, text=True)
        try:
            assert any("--block" in line for line in head.stdout), "Ray did not start"
            yield f"127.0.0.1:{port}"
        finally:
            for process in [*psutil.Process(head.pid).children(recursive=True), head]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            head.communicate()


@pytest.mark.slow
def test_job_submission_and_ray_client(tmp_path, makespan_home, ray_token):
    source = """
        import sys, ray
        ray.init(*sys.argv[1:])
        double = ray.remote(lambda number: 2 * number)
        print("TOTAL", sum(ray.get([double.remote(number) for number in range(10)])))
    """
    script = write_script(tmp_path, source)
    dashboard, client = free_port(), free_port()
    (tmp_path / "service").mkdir()
    with Server(tmp_path / "service") as service:
        env = {"RAY_RUNTIME_ENV_HOOK": "makespan.ray_hook", "MAKESPAN_SERVER": service.address}
        options = ["--num-cpus=1", f"--dashboard-port={dashboard}", f"--ray-client-server-port={client}"]
        with ray_head(*options, f"--dashboard-agent-listen-port={free_port()}", env=env):
            wait_until(lambda: listens(dashboard) and listens(client))
            submit = [
                RAY,
                "job",
                "submit",
                f"--address=http://127.0.0.1:{dashboard}",
                "--",
                sys.executable,
                script,
            ]
            output = subprocess.run(submit, capture_output=True, text=True, timeout=200)
            assert "TOTAL 90" in output.stdout and output.returncode == 0, output
            (folder,) = [
                manifest.parent
                for manifest in makespan_home.glob("runs/*/manifest.json")
                if json.loads(manifest.read_text())["program"] == "job.py"
            ]
            with makespan.open_run(folder) as run:
                assert run.rows(
                    "SELECT count(chosen_node) AS placed, count(finish_ns) AS timed FROM tasks"
                ) == [{"placed": 10, "timed": 10}]
            finished = run_script(script, args=[f"ray://127.0.0.1:{client}"])
    (warning,) = finished.warnings
    assert "Ray Client" in warning and "TOTAL 90" in finished.stdout


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_the_autoscaler_sees_held_tasks(tmp_path, ray_token, version):
    head_id, head_type = "f" * 51 + "00000", "ray.head.default"  # what the provider below calls the head
    node = {"node_config": {}, "min_workers": 0, "resources": {"CPU": 1, "object_store_memory": 100 << 20}}
    config = {
        "cluster_name": "local",
        "max_workers": 1,
        "provider": {
            # Ray's own provider, which starts nodes on this machine. The wheel lacks its defaults.
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "head_node_id": head_id,
            "gcs_address": f"127.0.0.1:{(port := free_port())}",
            "launch_multiple": version == 2,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {head_type: node | {"max_workers": 0}, "worker": node | {"max_workers": 1}},
        "head_node_type": head_type,
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 5,
        **{key: [] for key in ("initialization_commands", "setup_commands", "head_setup_commands")},
        **{
            key: []
            for key in ("worker_setup_commands", "head_start_ray_commands", "worker_start_ray_commands")
        },
        "file_mounts": {},
        "cluster_synced_files": [],
        "auth": {},
    }
    (tmp_path / "cluster.yaml").write_text(json.dumps(config))
    source = """
        import os, time, ray

        @ray.remote
        def meet(folder, index):
            open(f"{folder}/arrived-{index}", "w").close()
            while not os.path.exists(f"{folder}/arrived-{1 - index}"):
                time.sleep(0.05)

        ray.get([meet.remote(os.getcwd(), index) for index in range(2)], timeout=120)
    """
    env = {
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": str(version - 1),
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head_id,
    }
    if version == 2:
        env |= {"RAY_CLOUD_INSTANCE_ID": head_id, "RAY_NODE_TYPE_NAME": head_type}
    options = [
        "--num-cpus=1",
        "--include-dashboard=false",
        f"--autoscaling-config={tmp_path / 'cluster.yaml'}",
    ]
    with ray_head(*options, env=env, port=port) as address:
        finished = run_script(write_script(tmp_path, source), env={"RAY_ADDRESS": address})
    assert finished.warnings == []
    assert finished.rows("SELECT count(DISTINCT chosen_node) AS nodes, count(*) AS n FROM tasks") == [
        {"nodes": 2, "n": 2}
    ]
