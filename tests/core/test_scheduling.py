import math
import random

import pytest

from makespan.core import NodeChooser
from makespan.model.config import QueueConfig, SchedulerConfig
from makespan.policies import load_policy
from makespan.testing import FakeCluster


def cluster_of(policy="critical-path", nodes=4, resources=None, **options):
    cluster = FakeCluster(policy, **options)
    for index in range(nodes):
        cluster.add_node(f"n{index}", resources or {"CPU": 2})
    return cluster


def run_shards(seconds, learned_from=None):
    cluster = cluster_of(learned_from=learned_from)
    for index, length in enumerate(seconds):
        cluster.submit("convert", length, fingerprint=str(index))
    cluster.run()
    return cluster


def test_history_finds_the_slow_shard_and_wrong_history_is_dropped():
    shards = [0.25] * 112 + [4.0]
    first = run_shards(shards)
    assert first.now_s == 7.5
    assert run_shards(shards, first).now_s < 4.1
    assert run_shards(shards[::-1], first).now_s < 4.3


def test_consumers_of_large_results_go_before_further_producers():
    cluster = cluster_of()
    blocks = [cluster.submit("produce", 0.1, output_bytes=20 << 20) for _ in range(80)]
    users = [cluster.submit("consume", 0.1, deps=[block]) for block in blocks]
    assert cluster.run() == pytest.approx(2.0)
    for made in blocks:
        assert sum(b.finish_s <= made.finish_s < u.finish_s for b, u in zip(blocks, users, strict=True)) <= 8
    assert [user.node for user in users] == [block.node for block in blocks]


@pytest.mark.parametrize(("seconds", "limit_s"), [(0.1, 0.55), (0.002, 0.6)])
def test_a_guest_gets_its_share_behind_a_hog(seconds, limit_s):
    cluster = cluster_of(latency_s=0.002)
    for _ in range(3000):
        cluster.submit("nap", seconds, job="hog")
    cluster.run(0.25)
    guests = [cluster.submit("nap", 0.1, job="guest") for _ in range(16)]
    cluster.run(limit_s)
    assert all(guest.finish_s for guest in guests)


def test_a_wide_request_is_not_starved_by_narrow_ones():
    cluster, lengths = cluster_of(), random.Random(0)
    for _ in range(200):
        cluster.submit("narrow", lengths.uniform(0.2, 0.5))
    cluster.run(1)
    wide = cluster.submit("wide", 0.01, {"CPU": 2})
    cluster.run(0.5)
    assert wide.place_reason == "reserved"


@pytest.mark.parametrize("seconds", [0.1, 0.005])
def test_queues_share_by_weight(seconds):
    cluster = cluster_of(config=SchedulerConfig(queues={"a": QueueConfig(weight=3), "b": QueueConfig()}))
    for queue in "ab" * 2000:
        cluster.submit("work", seconds, job=queue, queue=queue)
    cluster.run(200 * seconds)
    share = sum(task.job == "a" for task in cluster.started) / len(cluster.started)
    assert share == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("seconds", [(0.3, 0.3), (0.1, 0.6), (0.6, 0.1)])
def test_pipelines_of_generators_get_cpu_time_by_weight(seconds):
    """As Ray Data does, each job keeps as many generators submitted as the cluster has CPUs."""
    config = SchedulerConfig(queues={"a": QueueConfig(weight=3), "b": QueueConfig()})
    cluster, chance = cluster_of(config=config, latency_s=0.002), random.Random(0)
    active = {"a": [], "b": []}
    while cluster.now_s < 20:
        for (job, tasks), mean_s in zip(active.items(), seconds, strict=True):
            tasks[:] = [task for task in tasks if task.finish_s is None]
            while len(tasks) < 8:
                length_s = mean_s * chance.uniform(0.5, 1.5)
                options = {"job": job, "queue": job, "kind": "generator", "engine_places": True}
                tasks.append(cluster.submit("map", length_s, **options))
        cluster.run(0.05)
    cpu_s = {job: sum(task.seconds for task in cluster.started if task.job == job) for job in active}
    assert cpu_s["a"] / cpu_s["b"] == pytest.approx(3, rel=0.15)
    assert sum(cpu_s.values()) > 0.9 * 8 * cluster.now_s


def test_a_cap_holds_but_has_ways_out():
    cluster = cluster_of(config=SchedulerConfig(queues={"default": QueueConfig(cap={"CPU": 1})}))
    oversized = cluster.submit("oversized", 1, {"CPU": 2})
    actor = cluster.submit("actor", math.inf, kind="actor")
    cluster.run(2)
    tasks = [cluster.submit("work") for _ in range(2)]
    cluster.run(0.5)
    assert "at its cap" in cluster.why(tasks[1])
    cluster.run()
    assert [task.start_s for task in (oversized, actor, *tasks)] == [0, 1, 2, 3]


def test_inputs_inherit_priority_and_low_priority_ages():
    cluster = cluster_of("fifo", 1, {"CPU": 1})
    low, needed = cluster.submit("low"), cluster.submit("needed")
    cluster.submit("urgent", deps=[needed], priority=3)
    for _ in range(60):
        cluster.submit("busy", priority=2)
    cluster.run()
    assert (needed.start_s, low.start_s) == (0, 10)


def test_gpus_count_by_device_and_cpu_work_keeps_off_them():
    cluster = cluster_of(nodes=1)
    cluster.add_node("gpu", {"CPU": 8, "GPU": 2})
    models = [cluster.submit("model", math.inf, {"GPU": 0.6}, kind="actor") for _ in range(3)]
    plain = [cluster.submit("plain") for _ in range(3)]
    huge = cluster.submit("huge", 1, {"GPU": 3})
    cluster.run(5)
    assert [task.node for task in models + plain] == ["gpu", "gpu", None, "n0", "n0", "gpu"]
    assert "needs 0.6 GPU, and the most that is free is 0.4" in cluster.why(models[2])
    assert huge.place_reason == "fits-no-node"
    assert "needs 3 GPUs and the largest node has 2" in cluster.why(huge)


@pytest.mark.parametrize("count", [4, 25_000])
def test_hungry_tasks_are_kept_apart_once_their_peak_is_known(count):
    cluster = cluster_of(nodes=1, resources={"CPU": 2, "memory": 10 << 30})
    for _ in range(count):
        cluster.submit("sort", peak_memory_bytes=6 << 30)
    cluster.run(2.5)
    assert [task.start_s for task in cluster.started] == [0, 0, 1, 2]


@pytest.mark.parametrize("chained", [False, True])
def test_short_tasks_do_not_pay_a_round_trip_each(chained):
    cluster, deps = cluster_of(nodes=1, resources={"CPU": 1}, latency_s=0.005), []
    for _ in range(1000):
        task = cluster.submit("step", 0.001, deps=deps)
        deps = [task] if chained else []
    assert cluster.run() < 1.4


@pytest.mark.parametrize(("policy", "nodes_used"), [("pack", 1), ("spread", 2), ("shortest-queue", 2)])
def test_placement_of_actors(policy, nodes_used):
    cluster = cluster_of(policy)
    actors = [cluster.submit("actor", kind="actor") for _ in range(2)]
    cluster.run()
    assert len({actor.node for actor in actors}) == nodes_used


def test_classic_choices_go_round_and_survive_a_refresh():
    chooser = NodeChooser(load_policy())
    for node in range(3):
        chooser.add(node, {"CPU": 1})
    assert chooser.choose({"CPU": 1}) == 0
    chooser.remove(0)
    chooser.add(0, {"CPU": 1})
    assert [chooser.choose({}), chooser.choose({"CPU": 1}), chooser.choose({"CPU": 2})] == [1, 2, None]


def test_a_classic_choice_is_the_least_given_of_those_that_fit():
    chance, chooser = random.Random(0), NodeChooser(load_policy())
    memory, given = {}, dict.fromkeys(range(200), 0)
    for step in range(1500):
        node = step % 200
        memory[node] = chance.randint(1, 1000)
        chooser.add(node, {"memory": memory[node]})
        wanted = chance.randint(1, 1100)
        fitting = [node for node, amount in memory.items() if amount >= wanted]
        chosen = chooser.choose({"memory": wanted})
        if fitting:
            assert chosen in fitting and given[chosen] == min(given[node] for node in fitting)
            given[chosen] += 1
        else:
            assert chosen is None
