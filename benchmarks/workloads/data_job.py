"""Sleeps. data_job.py FOLDER NAME: a Ray Data job that starts with its rival, and says when it held CPUs."""

import sys
import time
from pathlib import Path

import ray
from common import publish


def transform(batch):
    began_s = time.time()
    time.sleep(0.4)
    return {"began_s": [began_s], "ended_s": [time.time()]}


def run(blocks):
    dataset = ray.data.range(blocks, override_num_blocks=blocks).map_batches(transform, batch_size=None)
    return [(row["began_s"], row["ended_s"]) for row in dataset.take_all()]


ray.init(log_to_driver=False)
cpus = round(ray.cluster_resources()["CPU"])
run(4 * cpus)  # starts the workers, and has them import Ray Data
folder = Path(sys.argv[1])
(folder / sys.argv[2]).touch()
while len(list(folder.iterdir())) < 2:
    time.sleep(0.01)
publish(intervals=run(25 * cpus))
