import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

OLDER_RELEASE = "2.52.1"
ROOT = Path(__file__).parents[3]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_adapter_on_an_older_release(tmp_path):
    """OLDER_RAY_PYTHON may name an environment that has it already."""
    python = os.environ.get("OLDER_RAY_PYTHON")
    if python is None:
        venv.create(tmp_path / "venv", with_pip=True)
        python = tmp_path / "venv" / "bin" / "python"
        packages = [f"ray=={OLDER_RELEASE}", "pytest", "pytest-timeout", "hypothesis", "-e", ROOT]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    version = subprocess.check_output([python, "-c", "import ray; print(ray.__version__)"], text=True)
    assert version.strip() == OLDER_RELEASE
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("semantics", "scheduling", "fallback")]
    subprocess.run([python, "-m", "pytest", "-q", *files], cwd=ROOT, check=True, stdout=sys.stderr)
