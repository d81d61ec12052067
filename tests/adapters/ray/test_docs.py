import re
from pathlib import Path

from tests.support.programs import run_script, write_script


def test_the_notebook_example(ray_env, tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "ray.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    finished = run_script(write_script(tmp_path, example), env=ray_env, stock=True)
    assert finished.stdout.splitlines()[-1] == "[{'function': 'parse', 'priority': 10}]"
