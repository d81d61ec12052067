import dataclasses
import datetime
import pathlib

import numpy as np

from makespan.adapters.fingerprint import fingerprint, function_key


@dataclasses.dataclass
class Shard:
    name: str


def distinct_values():
    plain = [1, 2, 1.0, True, None, "1", b"1", [1], [2], {"a": 1}, {"a": 2}, range(3), 10**5000, "\udce9"]
    rich = [pathlib.Path("a"), pathlib.Path("b"), Shard("a"), Shard("b"), datetime.date(2020, 1, 1)]
    return [*plain, *rich, np.zeros(3), np.zeros(4), np.int64(1)]


def test_equal_arguments_agree_and_different_ones_differ():
    first, second = ([fingerprint([value], {}) for value in distinct_values()] for _ in range(2))
    assert first == second and len(set(first)) == len(first)


def test_no_code_of_the_user_runs_and_cycles_end():
    class Hostile:
        def __repr__(self):
            raise AssertionError

        __getattr__ = __len__ = __eq__ = __repr__

    cycle = []
    cycle.append(cycle)
    assert fingerprint([Hostile(), cycle], {"a": Hostile()}) == fingerprint(
        [Hostile(), cycle], {"a": Hostile()}
    )


def test_a_class_without_a_module_name_raises_nothing():
    assert fingerprint([type("Proxy", (), {"__module__": None})()], {}) == ""


def test_main_functions_belong_to_their_program():
    assert function_key("__main__", "load", "etl.py") == "etl.load"
    assert function_key("library", "load", "etl.py") == "library.load"
