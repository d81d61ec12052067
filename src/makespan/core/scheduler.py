"""The face of the core, which the server and the simulator drive alike."""

from collections.abc import Iterable

from makespan.core import explain, invariants, status
from makespan.core.ahead import Ahead
from makespan.core.claims import Claims
from makespan.core.forecast import Forecast
from makespan.core.guard import GuardedPolicy
from makespan.core.intake import Intake
from makespan.core.ledger import Ledger
from makespan.core.loans import note_borrower
from makespan.core.nodes import NodeTable
from makespan.core.rounds import Rounds
from makespan.core.state import Client, Cluster, Job
from makespan.model.config import SchedulerConfig
from makespan.model.decisions import Decision
from makespan.model.events import Event
from makespan.model.job import ClientInfo
from makespan.model.policy import Policy
from makespan.model.status import Counters, Explanation, Gauges, Status
from makespan.policies import BUILT_IN
from makespan.predict import Estimator


class Scheduler:
    """Call `decide` after each burst of the other calls, and again at `next_wake_ns`."""

    def __init__(
        self,
        policy: Policy,
        estimator: Estimator | None = None,
        config: SchedulerConfig | None = None,
        policy_name: str = "",
    ) -> None:
        self.counters = Counters()
        self.estimator = estimator or Estimator()
        self._config = config = config or SchedulerConfig()
        name = policy_name or next((name for name, kind in BUILT_IN.items() if type(policy) is kind), "")
        self._policy = GuardedPolicy(policy, name, self.counters)
        self._ledger = ledger = Ledger(self._policy, self.counters)
        self._forecast = forecast = Forecast(self.estimator, ledger)
        claims = Claims(config, ledger, forecast)
        ahead = Ahead(config, ledger, forecast, claims)
        self._intake = Intake(config, ledger, forecast, ahead)
        self._rounds = Rounds(ledger, claims, ahead)
        self._clients: dict[int, Client] = {}
        self._clusters: dict[str, Cluster] = {}
        self._changed: dict[Cluster, None] = {}
        self._sleeping: dict[Cluster, int] = {}
        self._forecast_wake_ns: int | None = None

    def connect(self, client_id: int, info: ClientInfo, now_ns: int) -> None:
        self.disconnect(client_id, now_ns)
        cluster = self._clusters.get(info.cluster)
        if cluster is None:
            nodes = NodeTable(self._policy.node_key, self._config.max_nodes)
            cluster = self._clusters[info.cluster] = Cluster(info.cluster, nodes, self._ledger.now_ns)
        job = cluster.jobs.get(info.job)
        if job is None:
            job = cluster.jobs[info.job] = Job(info, cluster)
        client = self._clients[client_id] = Client(client_id, info, job, self._intake.member(job, info.queue))
        job.clients[client] = None
        self._intake.check_queue(client, info.queue)
        if len(job.clients) == 1:
            note_borrower(client, self._ledger)
        self._changed[cluster] = None

    def disconnect(self, client_id: int, now_ns: int) -> None:
        """Frees its tasks and bookings. A job goes with its last client, and a cluster with its last job."""
        self._advance(now_ns)
        client = self._clients.pop(client_id, None)
        if client is None:
            return
        job, cluster = client.job, client.job.cluster
        if client.live:
            self._intake.remove_tasks_of(client)
        del job.clients[client]
        cluster.borrowers.pop(client, None)
        self._ledger.outbox.pop(client_id, None)
        self._changed[cluster] = None
        if not job.clients:
            del cluster.jobs[job.info.job]
            cluster.last_served = None
            self._forecast.forget(job)
        if not cluster.jobs:
            del self._clusters[cluster.name], self._changed[cluster]
            self._sleeping.pop(cluster, None)

    def apply(self, client_id: int, events: Iterable[Event], now_ns: int) -> None:
        """Raises `UserError` at an event that is refused. Those before it stay applied."""
        self._advance(now_ns)
        client = self._clients.get(client_id)
        if client is None:
            return
        self._changed[client.job.cluster] = None
        handlers, submitted = self._intake.handlers, self.counters.submitted
        for event in events:
            handlers[type(event)](client, event)
        if self.counters.submitted != submitted:
            note_borrower(client, self._ledger)

    def decide(self, now_ns: int) -> dict[int, list[Decision]]:
        """The decisions for each client, in order."""
        self._advance(now_ns)
        self.counters.rounds += 1
        self._forecast_wake_ns = self._forecast.update()
        clusters, self._changed = self._changed, {}
        for cluster in clusters:
            cluster.unseen_lines = len(cluster.waiting)
        for cluster, wake_ns in self._sleeping.items():
            if wake_ns <= self._ledger.now_ns:
                clusters[cluster] = None
        for cluster in clusters:
            self._rounds.run(cluster)
            if cluster.wake_ns is None:
                self._sleeping.pop(cluster, None)
            else:
                self._sleeping[cluster] = cluster.wake_ns
        decisions, self._ledger.outbox = self._ledger.outbox, {}
        return decisions

    def next_wake_ns(self) -> int | None:
        """When to call `decide` even if nothing happens. It may be now already."""
        if not self._sleeping:
            return self._forecast_wake_ns
        wake_ns = min(self._sleeping.values())
        return wake_ns if self._forecast_wake_ns is None else min(wake_ns, self._forecast_wake_ns)

    def status(self) -> Status:
        clusters = [status.describe(cluster, self._config) for cluster in self._clusters.values()]
        return Status(policy=self._policy.name, clusters=clusters)

    def gauges(self) -> Gauges:
        return Gauges(
            clusters=len(self._clusters),
            nodes=sum(len(cluster.nodes.by_id) for cluster in self._clusters.values()),
            jobs=sum(len(cluster.jobs) for cluster in self._clusters.values()),
            clients=len(self._clients),
            queued=self._intake.live_tasks - self._ledger.released,
            running=self._ledger.released,
        )

    def why(self, query: str, now_ns: int, job: str | None = None, limit: int = 20) -> list[Explanation]:
        """Explains the unfinished tasks with this id, or else with this function or start of an id."""
        jobs = [
            found
            for cluster in self._clusters.values()
            for found in cluster.jobs.values()
            if job in (None, found.info.job)
        ]
        return [explain.explain(task, now_ns) for task in explain.find_tasks(jobs, query, limit)]

    def take_reports(self) -> list[str]:
        """What the operator should read: each kind of fault in the policy, once."""
        return self._policy.take_reports()

    def check_invariants(self) -> None:
        """Recounts everything, and raises `AssertionError` where the books differ. For tests."""
        invariants.check(list(self._clusters.values()), self._intake.live_tasks, self._ledger.released)

    def _advance(self, now_ns: int) -> None:
        if now_ns > self._ledger.now_ns:
            self._ledger.now_ns = now_ns
