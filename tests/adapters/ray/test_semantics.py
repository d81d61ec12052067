import pytest

from tests.adapters.ray.checks import checks_in, run_program

pytestmark = pytest.mark.timeout(600)
CHECKS = checks_in("semantics.py")


@pytest.fixture(scope="module")
def scheduled(ray_env, tmp_path_factory):
    return run_program("semantics.py", tmp_path_factory.mktemp("semantics"), env=ray_env)


@pytest.mark.parametrize("check", CHECKS)
def test_ray_behaves_as_documented(scheduled, check):
    assert scheduled.result[check] == "ok", scheduled.result[check]


def test_the_service_was_in_charge_throughout(scheduled):
    assert scheduled.warnings == []
    reasons = {row["place_reason"] for row in scheduled.rows("SELECT DISTINCT place_reason FROM tasks")}
    assert {"policy", "escaped"} <= reasons and "no-service" not in reasons
    (loop,) = scheduled.rows(
        """SELECT count(*) AS tasks, count(*) FILTER (place_reason = 'escaped') AS escaped FROM spans
           JOIN tasks ON tasks.task = spans.awaited[1] WHERE spans.kind = 'wait' AND function = 'add'"""
    )
    assert loop == {"tasks": 200, "escaped": 0}, "hashing a ref must not submit its task"


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"stock": True}, {}], ids=["stock", "observe"])
def test_the_checks_hold_under_rays_own_scheduler(ray_env, tmp_path, how):
    finished = run_program("semantics.py", tmp_path, "--observe", env=ray_env, **how)
    assert finished.result == dict.fromkeys(CHECKS, "ok")
