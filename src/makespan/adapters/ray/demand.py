"""Shows the autoscaler what our held tasks would ask for."""

import itertools
import time
from collections import Counter
from typing import Any

import ray

from makespan.adapters.ray import private
from makespan.adapters.ray.groups import GroupEntry
from makespan.adapters.ray.holder import Holder

_MAX_PLACEHOLDERS = 1_000
_MAX_ENTRIES_READ = 20_000
_RECHECK_AUTOSCALER_S = 10.0
_Amounts = tuple[tuple[str, float], ...]


class Demand:
    """Placeholder tasks that refuse every present node: they take no slot, and they end with the job."""

    def __init__(self, holder: Holder) -> None:
        self._holder = holder
        self._placeholders: dict[_Amounts, list[Any]] = {}
        self._refused_nodes: list[str] = []
        self._waited: set[str] = set()
        self._autoscales = False
        self._recheck_at_s = 0.0
        self._function: Any = None

    def refresh(self) -> None:
        with self._holder.lock:
            oldest = list(itertools.islice(self._holder.waiting.values(), _MAX_ENTRIES_READ))
        # Only what was waiting last time too, so that a burst that is soon over starts no node.
        lasting = [entry for entry in oldest if entry.event.task in self._waited]
        self._waited = {entry.event.task for entry in oldest}
        if not (self._placeholders or (lasting and self._has_autoscaler())):
            return
        ready = [entry for entry in lasting if entry.event.resources and entry.inputs_done()]
        for entry in ready:
            if isinstance(entry, GroupEntry) and not entry.capped:
                self._holder.start_now(entry, "autoscaler")  # only the group itself tells its bundles
        placeable = [entry.event for entry in ready if entry.event.kind != "group" and not entry.event.nodes]
        self._show(Counter(tuple(sorted(event.resources.items())) for event in placeable[:_MAX_PLACEHOLDERS]))

    def withdraw(self) -> None:
        for refs in self._placeholders.values():
            _cancel(refs, keep=0)
        self._placeholders = {}

    def _has_autoscaler(self) -> bool:
        if not self._autoscales and time.monotonic() >= self._recheck_at_s:
            self._recheck_at_s = time.monotonic() + _RECHECK_AUTOSCALER_S
            self._autoscales = private.has_autoscaler()
        return self._autoscales

    def _show(self, wanted: Counter[_Amounts]) -> None:
        nodes = sorted(row["NodeID"] for row in ray.nodes() if row["Alive"])
        if nodes != self._refused_nodes:
            self.withdraw()
            self._refused_nodes = nodes
        for amounts in [*wanted, *(self._placeholders.keys() - wanted.keys())]:
            refs = self._placeholders.setdefault(amounts, [])
            _cancel(refs, keep=wanted[amounts])
            refs += self._submit(dict(amounts), wanted[amounts] - len(refs))
            if not refs:
                del self._placeholders[amounts]

    def _submit(self, resources: dict[str, float], count: int) -> list[Any]:
        if self._function is None:
            # Nested, so that it is pickled by value: a new node may lack the package.
            def makespan_demand() -> None:
                pass

            self._function = ray.remote(makespan_demand)
        placeholder = self._function.options(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=int(resources.pop("memory", 0)) or None,
            resources={name: amount for name, amount in resources.items() if name != "object_store_memory"},
            label_selector={"ray.io/node-id": f"!in({','.join(self._refused_nodes)})"},
            scheduling_strategy="DEFAULT",
            enable_task_events=False,
        )
        with private.unhooked():
            return [placeholder.remote() for _ in range(count)]


def _cancel(refs: list[Any], keep: int) -> None:
    with private.unhooked():
        while len(refs) > keep:
            ray.cancel(refs.pop())
