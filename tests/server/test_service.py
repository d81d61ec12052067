import math
import signal
import urllib.error
import urllib.request

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from makespan.client import admin
from makespan.client.connect import Refusal
from makespan.model.decisions import Notice
from makespan.model.errors import UserError
from makespan.model.events import TaskFinished, TaskMeasured
from makespan.protocol import native
from tests.server.support import Server, node, read_until_closed, task, wait_until

CONFIG = """
policy = "fifo"
metrics_port = 0
[queues.etl]
cap = { CPU = 2 }
[queues.research]
[tokens.operator]
secret = "operator-secret"
[tokens.etl]
secret = "etl-secret"
queues = ["etl"]
max_priority = 5
"""


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    env = {"MAKESPAN_PROFILING_CPU_DURATION_DEFAULT": "7", "UNRELATED": "private"}
    folder = tmp_path_factory.mktemp("guarded")
    with Server(folder, "--enable-profiling", config=CONFIG, env=env, token="operator-secret") as running:
        yield running


def using(server, token):
    return msgspec.structs.replace(server.endpoint, token=token)


def test_tasks_wait_for_room_and_for_inputs(server, clients):
    job = clients.job(server.endpoint)
    job.send(node("a"), node("b"), task("1"), task("2"), task("3", deps=("2",)))
    assert sorted(job.placed(2).values()) == ["a", "b"]
    job.send(TaskFinished("1"))
    job.settle()
    assert "3" not in job.placed()
    job.send(TaskFinished("2"))
    assert "3" in job.placed(3)


def test_jobs_share_a_cluster_and_a_dead_client_frees_its_bookings(server, clients):
    hog, guest = clients.job(server.endpoint, "hog"), clients.job(server.endpoint, "guest")
    hog.send(node("n"), task("long"))
    hog.placed(1)
    guest.send(node("n"), task("short"))
    guest.settle()
    assert guest.placed() == {}
    clients.assert_schedules(server.endpoint)  # another cluster's node of the same name is another node
    hog.socket.close()
    assert guest.placed(1) == {"short": "n"}


def test_a_large_burst_is_answered_in_full(server, clients):
    job = clients.job(server.endpoint)
    job.send(node("n", 12_000), *(task(str(number)) for number in range(12_000)))
    assert list(job.placed(12_000)) == [str(number) for number in range(12_000)]


@pytest.mark.parametrize("amount", [math.nan, -1, math.inf])
def test_an_impossible_amount_costs_only_its_connection(server, clients, amount):
    job = clients.job(server.endpoint)
    job.send(node("n"), task("t", amount))
    with pytest.raises(Refusal, match="amount of 'CPU'"):
        job.placed(1)
    clients.assert_schedules(server.endpoint)


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([native.Hello(99)], b"Install the same release"),
        ([native.Ping()], b"must be a hello"),
        ([native.Hello(1), native.Hello(1)], b"only one hello"),
        ([native.Hello(1), native.Events([])], b"names a client"),
        ([native.Hello(1), native.StoreRun("r", {"f": 1})], b"keeps no runs"),
        ([native.Hello(1), native.Pong()], b"malformed"),
    ],
)
def test_a_message_out_of_place_is_refused_with_its_reason(server, clients, messages, reason):
    connection = clients.raw(server.endpoint)
    connection.sendall(b"".join(map(native.encode, messages)))
    assert reason in read_until_closed(connection)


def test_sigterm_saves_history_and_the_next_start_uses_it(tmp_path, clients):
    with Server(tmp_path) as server:
        job = clients.job(server.endpoint, name="first.py")
        job.send(*(TaskMeasured("t", name, "", ns) for name, ns in [("quick", 10**9), ("slow", 10**11)] * 5))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert server.log("job_joined")[0]["name"] == "first.py"
        assert server.log("stopped")
        server.start()
        job = clients.job(server.endpoint)
        job.send(node("n"), task("1", function="quick"), task("2", function="slow"))
        assert job.placed(1) == {"2": "n"}


@pytest.mark.parametrize(
    ("token", "cause"), [("", "a token is needed"), ("etl-secreT", "the token is wrong")]
)
def test_a_token_is_checked(guarded, clients, token, cause):
    with pytest.raises(Refusal, match=cause):
        clients.job(using(guarded, token))
    with pytest.raises(UserError, match=cause):
        admin.status(using(guarded, token))
    assert "etl-secre" not in (guarded.folder / "log").read_text()


def test_a_token_limits_a_jobs_queue_and_priority(guarded, clients):
    limited = using(guarded, "etl-secret")
    with pytest.raises(Refusal, match="allows the queues etl, not 'research'"):
        clients.job(limited, queue="research")
    with pytest.raises(Refusal, match="up to 5, not 6"):
        clients.job(limited, priority=6)
    clients.job(guarded.endpoint, "theirs", priority=100)
    with pytest.raises(Refusal, match="another token"):
        clients.job(limited, "theirs")


def test_a_token_limits_each_tasks_options_and_its_queues_cap_holds(guarded, clients):
    job = clients.job(using(guarded, "etl-secret"), "confined", priority=3)
    job.send(node("n", 8), *(task(str(number), queue="research", priority=50) for number in range(4)))
    job.placed(2)
    job.settle()
    assert len(job.placed()) == 2
    assert len([each for each in job.decisions if isinstance(each, Notice) and "token" in each.text]) == 2
    [waiting] = admin.why(guarded.endpoint, "3", "confined")
    assert (waiting.queue, waiting.priority, waiting.reason) == ("etl", 5, "queue-cap")


def test_the_welcome_carries_only_profiling_variables(guarded):
    assert admin.welcome(guarded.endpoint).environment == {
        "MAKESPAN_ENABLE_PROFILING": "1",
        "MAKESPAN_PROFILING_CPU_DURATION_DEFAULT": "7",
    }


def test_metrics_need_a_token_and_the_health_check_does_not(guarded, clients):
    def get(path, **headers):
        url = f"http://127.0.0.1:{guarded.log('started')[0]['metrics_port']}{path}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, headers=headers)) as reply:
            return reply.read().decode()

    def metrics():
        families = text_string_to_metric_families(get("/metrics", Authorization="Bearer etl-secret"))
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    assert get("/healthz") == "ok\n"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        get("/metrics")
    wait_until(lambda: metrics()["makespan_jobs",] == 0)
    before = metrics()
    job = clients.job(guarded.endpoint, queue="etl")
    job.send(node("n", 8), *(task(str(number)) for number in range(5)))
    job.placed(2)
    after = metrics()
    assert after["makespan_tasks_placed_total",] - before["makespan_tasks_placed_total",] == 2
    assert after["makespan_tasks_queued",] == after["makespan_queue_ready_tasks", "etl"] == 3
    assert after["makespan_queue_used", "etl", "CPU"] == 2
