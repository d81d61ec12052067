"""Faults that cost a run time. Each check reads the run's measures and yields what it finds."""

from makespan.analysis.findings import overheads, structure
from makespan.analysis.findings.finding import MOST_OF_A_KIND, Finding
from makespan.analysis.measures import Measures

__all__ = ["Finding", "find_all"]

_CHECKS = (
    structure.stragglers,
    structure.get_in_a_loop,
    structure.busy_driver,
    structure.saturated_actors,
    structure.unused_cpus,
    overheads.small_tasks,
    overheads.large_transfers,
    overheads.slow_deserialization,
    overheads.worker_startup,
    overheads.retries,
)
_LEAST_SHARE = 0.05
_LEAST_S = 0.1


def find_all(measures: Measures) -> list[Finding]:
    if not measures.makespan_s:
        return []
    least_s = max(_LEAST_S, _LEAST_SHARE * measures.makespan_s)
    findings = []
    for check in _CHECKS:
        # A retry is worth knowing of, however cheap.
        found = [each for each in check(measures) if each.seconds >= least_s or each.kind == "retries"]
        findings += _ranked(found)[:MOST_OF_A_KIND]
    return _ranked(findings)


def _ranked(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.seconds)
