import subprocess
import sys

from makespan import open_run

NOTEBOOK = """
import makespan
from distributed import Client

def work(number):
    with makespan.span("step"):
        return number

client = Client(processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None)
scheduler = client.cluster.scheduler
before = set(vars(scheduler)), set(scheduler.plugins), dict(vars(Client))
for name in ("first", "second"):
    with makespan.init(out=name), Client(client.cluster) as other:
        assert client.gather(client.map(work, range(3), pure=False)) == [0, 1, 2]
        assert other.submit(work, 3, pure=False).result() == 3
    assert (set(vars(scheduler)), set(scheduler.plugins), dict(vars(Client))) == before
    assert client.submit(work, 4, pure=False).result() == 4
client.close()
"""


def test_sessions_come_and_go_on_an_open_client_whose_workers_are_threads(tmp_path):
    command = [sys.executable, "-c", NOTEBOOK]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0, ended.stderr
    assert "makespan: warning" not in ended.stderr
    for name in ("first", "second"):
        with open_run(tmp_path / name) as run:
            query = "SELECT count(*) tasks, count(DISTINCT job) jobs FROM tasks WHERE decided_by = 'service'"
            assert run.rows(query) == [{"tasks": 4, "jobs": 2}]
            assert len(run.rows("FROM spans WHERE name = 'step'")) == 4
