"""Resources as integers, in Ray's steps of 1/10,000, so that booking and freeing never drift."""

from collections.abc import Iterable, Mapping

from makespan.model.errors import UserError
from makespan.model.events import Resources

UNIT = 10_000
MAX_AMOUNT = 1e18
MAX_RESOURCE_NAMES = 10_000

Units = dict[str, int]
Need = tuple[tuple[str, int], ...]


def to_units(resources: Mapping[str, float]) -> Units:
    """Leaves out zeros."""
    if len(resources) > MAX_RESOURCE_NAMES:
        raise UserError(f"{len(resources):,} kinds of resource are past the limit of {MAX_RESOURCE_NAMES:,}.")
    units = {}
    for name, amount in resources.items():
        if not 0 <= amount <= MAX_AMOUNT:
            raise UserError(f"The amount of {name[:100]!r} is {amount}. It must be finite and not negative.")
        if amount:
            units[name] = max(1, round(amount * UNIT))
    return units


def to_resources(units: Mapping[str, int]) -> Resources:
    return {name: amount / UNIT for name, amount in units.items() if amount > 0}


def add(units: Units, need: Iterable[tuple[str, int]], times: int) -> None:
    """Drops what reaches zero, so that an empty dict means nothing at all."""
    for name, amount in need:
        if total := units.get(name, 0) + amount * times:
            units[name] = total
        else:
            units.pop(name, None)


def dominant_share(used: Units, total: Units) -> float:
    share = 0.0
    for name, amount in used.items():
        if (whole := total.get(name)) and amount > share * whole:
            share = amount / whole
    return share
