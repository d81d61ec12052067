"""Computes. train_torch.py WORKERS: Ray Train with PyTorch on FashionMNIST, scaled to fit a small machine.

The data is read from FASHION_MNIST_FOLDER, by default where Debian's dataset-fashion-mnist puts it.
"""

import gzip
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import ray
import ray.train.torch
import torch
from common import new_board, timed
from ray import train

FOLDER = Path(os.environ.get("FASHION_MNIST_FOLDER", "/usr/share/datasets/fashion-mnist"))
EPOCHS, IMAGES, BATCH = 2, 12_800, 256


def read_idx(name, header_bytes):
    if not (FOLDER / name).exists():
        sys.exit(f"{FOLDER / name} is missing. Install dataset-fashion-mnist or set FASHION_MNIST_FOLDER.")
    return np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8, offset=header_bytes)


def train_loop(config):
    rank, workers = train.get_context().get_world_rank(), train.get_context().get_world_size()
    images, labels = (torch.tensor(array[rank::workers]) for array in ray.get(config["data"]))
    torch.manual_seed(0)
    layers = [torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)]
    model = train.torch.prepare_model(torch.nn.Sequential(*layers))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    began_s = time.perf_counter()
    for _ in range(EPOCHS):
        for pixels, classes in zip(
            images.split(BATCH // workers), labels.split(BATCH // workers), strict=True
        ):
            loss = torch.nn.functional.cross_entropy(model(pixels / 255), classes.long())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    if rank == 0:
        ray.get(config["board"].post.remote(loop_seconds=time.perf_counter() - began_s, loss=loss.item()))


workers = int(sys.argv[1])
data = (
    read_idx("train-images-idx3-ubyte.gz", 16).reshape(-1, 784)[:IMAGES],
    read_idx("train-labels-idx1-ubyte.gz", 8)[:IMAGES],
)
ray.init(log_to_driver=False)
cpus_per_worker = min(1, ray.cluster_resources()["CPU"] / workers)
board = new_board()
with tempfile.TemporaryDirectory() as storage, timed() as figures:
    train.torch.TorchTrainer(
        train_loop,
        train_loop_config={"data": ray.put(data), "board": board},
        scaling_config=train.ScalingConfig(
            num_workers=workers, resources_per_worker={"CPU": cpus_per_worker}
        ),
        run_config=train.RunConfig(storage_path=storage),
    ).fit()
    figures.update(ray.get(board.post.remote()))
