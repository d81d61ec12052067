"""Computes. train_xgboost.py WORKERS: Ray Train with XGBoost on generated Parquet, scaled to a small machine.

On a cluster of several hosts, TMPDIR must be a shared folder.
"""

import statistics
import sys
import tempfile
import time

import numpy as np
import pandas as pd
import ray
import xgboost
from common import new_board, timed
from ray import train
from ray.train.xgboost import XGBoostTrainer

FILES, ROWS_PER_FILE, FEATURES, ITERATIONS = 8, 50_000, 20, 10


def train_loop(config):
    ends_s = [time.perf_counter()]

    class Stopwatch(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            ends_s.append(time.perf_counter())
            return False

    rows = train.get_dataset_shard("train").materialize().to_pandas()
    matrix = xgboost.DMatrix(rows.drop(columns="label"), label=rows["label"])
    xgboost.train({"objective": "binary:logistic", "nthread": 1}, matrix, ITERATIONS, callbacks=[Stopwatch()])
    if train.get_context().get_world_rank() == 0:
        first_s, *later_s = np.diff(ends_s).tolist()
        ray.get(config["board"].post.remote(first_seconds=first_s, later_seconds=statistics.fmean(later_s)))


with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as storage:
    for number in range(FILES):
        values = np.random.default_rng(number).normal(size=(ROWS_PER_FILE, FEATURES))
        frame = pd.DataFrame(values, columns=[f"x{column}" for column in range(FEATURES)])
        frame.assign(label=(frame.x0 * frame.x1 + frame.x2 > 0).astype(int)).to_parquet(
            f"{folder}/{number}.parquet"
        )
    ray.init(log_to_driver=False)
    board = new_board()
    with timed() as figures:
        XGBoostTrainer(
            train_loop,
            train_loop_config={"board": board},
            datasets={"train": ray.data.read_parquet(folder)},
            scaling_config=train.ScalingConfig(num_workers=int(sys.argv[1])),
            run_config=train.RunConfig(storage_path=storage),
        ).fit()
        figures.update(ray.get(board.post.remote()))
