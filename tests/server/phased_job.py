"""A Ray program that runs a batch of tasks for each line on its stdin, so that a test can act between."""

from collections import Counter

from tests.server.support import wait_until

LEAVES = 12
DRIVERS_LEAVES = 6
TASKS = LEAVES + 1

SOURCE = f"""
import os, sys, time
import ray

folder = sys.argv[1]

@ray.remote
def leaf(phase, number):
    with open(folder + "/ran", "a") as ran:
        ran.write(f"{{phase}}:{{number}}\\n")
    while not os.path.exists(f"{{folder}}/go-{{phase}}"):
        time.sleep(0.05)
    return number

@ray.remote
def parent(phase):
    return sum(ray.get([leaf.remote(phase, number) for number in range({DRIVERS_LEAVES}, {LEAVES})]))

ray.init()
for line in sys.stdin:
    phase = line.strip()
    refs = [parent.remote(phase)]
    sys.stdin.readline()  # until the parent runs, or the leaves might take every CPU from it
    refs += [leaf.options(name=phase).remote(phase, number) for number in range({DRIVERS_LEAVES})]
    print("submitted", flush=True)
    print("sum", sum(ray.get(refs)), flush=True)
"""


class PhasedJob:
    """`folders` are the program's folder on each host. A phase's tasks run until `complete`."""

    def __init__(self, process, folders):
        self._process = process
        self._folders = folders
        self._phases = []

    def submit(self, phase):
        self._phases.append(phase)
        print(phase, file=self._process.stdin, flush=True)
        wait_until(
            lambda: self._process.poll() is not None or any(phase in each for each in self._runs()), 120
        )
        assert self._process.poll() is None, self._process.communicate()
        print(file=self._process.stdin, flush=True)
        assert "submitted\n" in self._process.stdout

    def complete(self):
        for folder in self._folders:
            (folder / f"go-{self._phases[-1]}").touch()
        line = next(line for line in self._process.stdout if line.startswith("sum "))
        assert line == f"sum {sum(range(LEAVES))}\n"

    def assert_each_task_ran_once(self):
        assert Counter(self._runs()) == {f"{phase}:{n}": 1 for phase in self._phases for n in range(LEAVES)}

    def _runs(self):
        files = [folder / "ran" for folder in self._folders]
        return [line for file in files if file.exists() for line in file.read_text().split()]


def who_decided(rows):
    """From the rows of `DECIDERS`: for each phase, who placed the driver's own tasks."""
    return {row["name"]: sorted(row["deciders"]) for row in rows}


# Not `decided_by`: Ray moves a task whose slot was taken by a worker that had not reconnected yet.
DECIDERS = """
    SELECT name, list(DISTINCT if(chosen_node IS NULL, 'engine', 'service')) AS deciders FROM tasks
    WHERE function = 'leaf' AND parent IS NULL GROUP BY name
"""
