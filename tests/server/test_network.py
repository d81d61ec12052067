"""Real Ray jobs with the driver, the service and two nodes on hosts that share no network and no folder."""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from makespan.protocol import classic
from tests.server.network import Network
from tests.server.phased_job import DECIDERS, SOURCE, TASKS, PhasedJob, who_decided
from tests.server.support import make_certificate, wait_until
from tests.support.programs import MAKESPAN

pytestmark = pytest.mark.slow

OUTCOMES = """
    SELECT count(*) AS tasks, count(DISTINCT node) AS nodes, (SELECT count(*) FROM losses) AS losses
    FROM tasks WHERE outcome = 'ok' AND finish_ns IS NOT NULL
"""

ONE_TASK_CLIENT = """
import sys
from makespan.client.connect import service_endpoint
from tests.server.support import Job, node, task

job = Job(service_endpoint(sys.argv[1]), sys.argv[2], "cluster")
job.send(node("n"), task("t"))
job.settle()
print("submitted", flush=True)
input()
job.placed(1)
print("placed")
"""


@pytest.fixture(scope="module")
def site():
    # Short, because Ray's socket paths begin with it.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Network(Path(folder)) as network:
        driver, service, *nodes = map(network.add_host, ["driver", "service", "node1", "node2"])
        (driver.folder_from_outside / "job.py").write_text(SOURCE)
        assert not any((host.folder_from_outside / "job.py").exists() for host in (service, *nodes))
        ray_address = f"{driver.address}:6379"
        # Ray needs a node on the driver's host, but this one can run nothing.
        driver.start_ray("--head", "--num-cpus", 0, "--num-gpus", 0, "--include-dashboard", "false")
        for node in nodes:
            node.start_ray("--address", ray_address, "--num-cpus", 1)
        yield SimpleNamespace(network=network, driver=driver, service=service, nodes=nodes, ray=ray_address)


def start_job(site, *options, **environment):
    for node in site.nodes:
        for left in [*node.folder_from_outside.glob("go-*"), *node.folder_from_outside.glob("ran")]:
            left.unlink()
    command = [*MAKESPAN, "run", *options, "job.py", site.driver.folder]
    process = site.driver.start(*command, RAY_ADDRESS=site.ray, **environment)
    return process, PhasedJob(process, [node.folder_from_outside for node in site.nodes])


def end_job(process, job):
    """Returns its warnings."""
    _, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    job.assert_each_task_ran_once()
    return [line for line in stderr.splitlines() if "makespan: warning:" in line]


def ask_jobs(host, *options, **environment):
    status = json.loads(host.run(*MAKESPAN, "status", "--json", *options, **environment))
    return [job for cluster in status["clusters"] if cluster["nodes"] for job in cluster["jobs"]]


def holds_all_tasks(jobs):
    return any(job["ready"] and job["ready"] + job["running"] == TASKS for job in jobs)


def query(host, sql):
    return json.loads(host.run(*MAKESPAN, "sql", "--json", sql))


def test_a_shared_service_over_tls_through_a_partition(site):
    service, driver = site.service, site.driver
    tls, certificate = make_certificate(service.folder_from_outside, service.address)
    (service.folder_from_outside / "service.toml").write_text("limits.unreachable_after_s = 6\n" + tls)
    (driver.folder_from_outside / "certificate.pem").write_text(certificate)
    address = f"tls://{service.address}:44444"
    environment = {"MAKESPAN_TOKEN": "secret", "MAKESPAN_TLS_CA": "certificate.pem"}
    options = ["--address", service.address, "--config", "service.toml", "--keep-runs", 5]
    assert service.start(*MAKESPAN, "serve", *options, **environment).stdout.readline().split()[-1] == address

    def jobs():
        return ask_jobs(service, "--server", address, **environment)

    process, job = start_job(site, "--server", address, **environment)
    job.submit("held")
    wait_until(lambda: holds_all_tasks(jobs()))
    with site.network.cut_off(service):
        job.complete()
        wait_until(lambda: not jobs())
        job.submit("apart")
        job.complete()
    wait_until(jobs)
    job.submit("healed")
    job.complete()

    assert len(end_job(process, job)) == 1
    deciders = who_decided(query(driver, DECIDERS))
    assert (deciders["apart"], deciders["healed"]) == (["engine"], ["service"])
    assert (
        query(driver, OUTCOMES) == query(service, OUTCOMES) == [{"tasks": 3 * TASKS, "nodes": 2, "losses": 0}]
    )


def test_an_embedded_service_that_the_nodes_lose(site):
    driver = site.driver
    process, job = start_job(site)
    job.submit("held")
    wait_until(
        lambda: any(
            each["clients"] > 1 and each["ready"] + each["running"] == TASKS for each in ask_jobs(driver)
        )
    )
    host, port = json.loads(driver.run(*MAKESPAN, "status", "--json"))["server"].split(":")
    assert host == driver.address
    rule = f"ipproto tcp sport {port} blackhole".split()  # local traffic is routed before this rule
    driver.run("ip", "rule", "add", *rule)
    wait_until(lambda: [each["clients"] for each in ask_jobs(driver)] == [1], 180)
    job.complete()
    driver.run("ip", "rule", "del", *rule)
    job.submit("healed")
    job.complete()

    end_job(process, job)
    assert who_decided(query(driver, DECIDERS))["healed"] == ["service"]
    assert query(driver, "SELECT task FROM tasks WHERE parent IS NOT NULL AND place_reason = 'no-service'")
    assert query(driver, OUTCOMES) == [{"tasks": 2 * TASKS, "nodes": 2, "losses": 0}]


@pytest.mark.parametrize(
    ("option", "reply"), [([], classic.REFUSED), (["--classic"], classic.DONE)], ids=["off", "on"]
)
def test_other_hosts_get_the_classic_protocol_only_on_request(site, option, reply):
    command = [*MAKESPAN, "serve", "--address", "0.0.0.0", "--port", 0, *option]
    port = site.service.start(*command, MAKESPAN_TOKEN="secret").stdout.readline().rpartition(":")[2].strip()
    request = classic.encode(classic.AddNode(1, {}))
    connect = f"import socket; s = socket.create_connection(('{site.service.address}', {port}))"
    client = f"{connect}; s.send({request!r}); print(s.recv(9))"
    assert site.driver.run(sys.executable, "-c", client) == f"{reply!r}\n"


def test_a_client_that_is_cut_off_with_a_decision_under_way_frees_its_bookings(site):
    service = site.service
    (service.folder_from_outside / "brisk.toml").write_text("limits.unreachable_after_s = 4")
    options = ["--address", service.address, "--port", 5000, "--config", "brisk.toml"]
    assert service.start(*MAKESPAN, "serve", *options, MAKESPAN_TOKEN="secret").stdout.readline()
    address = f"{service.address}:5000"

    def start_client(host, job):
        environment = {"MAKESPAN_TOKEN": "secret", "PYTHONPATH": str(Path(__file__).parents[2])}
        client = host.start(sys.executable, "-c", ONE_TASK_CLIENT, address, job, **environment)
        assert client.stdout.readline() == "submitted\n"
        return client

    first, distant = start_client(service, "first"), start_client(site.driver, "distant")
    with site.network.cut_off(service):
        first.communicate("\n")  # so the slot goes to the distant one, which never hears of it
        assert start_client(service, "last").communicate("\n", timeout=60)[0] == "placed\n"
    distant.kill()
