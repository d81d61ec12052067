"""One real Ray run for all of the page's tests."""

import shutil
from pathlib import Path

import pytest

from tests.support.programs import run_script


@pytest.fixture(scope="session")
def pipeline_run(ray_env, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    script = Path(shutil.copy(Path(__file__).with_name("pipeline.py"), folder))
    return run_script(script, env={**ray_env, "MAKESPAN_HOME": str(folder / "home")}).run
