import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from makespan.cli.whatif import command
from makespan.model.errors import UserError
from tests.sim.programs import Recording, serial


def whatif(*arguments):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_json_has_the_prediction_and_without_options_the_curve():
    folder = serial(6).save()
    changed = json.loads(whatif(folder, "--nodes", 3, "--speedup", "work=2", "--json"))
    assert (changed["makespan_s"], changed["recorded_makespan_s"], changed["total_cpus"]) == (1, 6, 3)
    assert "points" not in changed
    plain = json.loads(whatif("--json"))
    assert (plain["makespan_s"], plain["knee_cpus"]) == (6, 6)


def test_text_shows_the_knee_and_the_limits_and_keeps_names_harmless():
    recording = serial(4)
    recording.task("odd\x1b[2J", 0, 4, 5)
    recording.save()
    text = whatif("--curve", "--speedup", "odd\x1b[2J=2")
    assert "More than 5 CPUs would save less than 5%" in text
    assert "Contention for real cores" in text
    assert "odd\\x1b[2J 2 times as fast" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nodes 0", "--nodes must be from 1"),
        ("--nodes 1000000000", "--nodes must be from 1"),
        ("--cpus -2", "--cpus must be from 1"),
        ("--unlimited --nodes 2", "neither --nodes"),
        ("--policy best", "best"),
        ("--policy best --unlimited", "best"),
        ("--speedup work", "FUNCTION=K"),
        ("--speedup work=0", "must be from"),
        ("--speedup work=nan", "must be from"),
        ("--speedup wrok=2", "Did you mean 'work'"),
    ],
)
def test_mistakes_are_named(arguments, message):
    serial(1).save()
    with pytest.raises(UserError, match=message):
        whatif(*arguments.split())


def test_a_run_without_tasks_is_refused():
    with pytest.raises(UserError, match="no task ran"):
        whatif(Recording().save())


def test_the_manuals_examples_run():
    recording = serial(4)
    recording.task("parse", 0, 4, 5)
    recording.save()
    manual = (Path(__file__).parents[2] / "docs" / "whatif.md").read_text()
    examples = re.findall(r"^makespan whatif(.*)$", manual, re.MULTILINE)
    assert examples
    for example in examples:
        assert re.search("Predicted|makespan_s", whatif(*shlex.split(example, comments=True)))
