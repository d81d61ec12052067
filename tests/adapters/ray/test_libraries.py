import pytest

from tests.adapters.ray.checks import run_program

KEPT = [number for number in range(2000) if number % 5]
EXPECTED = {
    "data": [len(KEPT), 2 * KEPT[-1], sum(2 * number * (number % 3) for number in KEPT)],
    "tune": [[x, (x - 2) ** 2] for x in range(5)],
    "train": sum(range(1000)),
    "serve": [number * number for number in range(10)],
}


@pytest.mark.parametrize("library", EXPECTED)
def test_results_are_right_and_recorded(ray_env, tmp_path, library):
    finished = run_program("libraries.py", tmp_path, args=[library], env=ray_env)
    assert finished.result == EXPECTED[library]
    assert finished.warnings == []
    kinds = {row["kind"] for row in finished.rows("SELECT DISTINCT kind FROM tasks WHERE outcome = 'ok'")}
    assert {"actor_creation", "actor_call"} <= kinds
    assert library != "data" or "generator" in kinds
