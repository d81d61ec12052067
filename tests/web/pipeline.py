"""The Ray program whose run the page's tests look at."""

import time

import ray

import makespan

HOSTILE = '</script><img src=x onerror="window.hacked=1">'


@ray.remote
def connect():
    time.sleep(0.1)


@ray.remote
def load(shard):
    with makespan.span("download"):
        time.sleep(0.1 + 0.03 * (shard % 4))
    with makespan.span("decode"):
        time.sleep(0.08)
    return bytes(300_000)


@ray.remote
def clean(block, shard):
    time.sleep(2.4 if shard == 9 else 0.12 + 0.02 * (shard % 3))
    return len(block)


@ray.remote(num_gpus=1, max_calls=0)
def embed(size):
    time.sleep(0.3)
    return size


@ray.remote
def score(part):
    time.sleep(0.25)
    return part


@ray.remote
class Index:
    def add(self, size):
        time.sleep(0.06)
        return size


@ray.remote
def evaluate(index, *sizes):
    time.sleep(0.15)
    total = sum(ray.get([*(score.remote(part) for part in range(3)), index.add.remote(sum(sizes))]))
    time.sleep(0.2)
    return total


@ray.remote(max_retries=0)
def validate():
    time.sleep(0.3)
    raise ValueError(HOSTILE)


def main():
    ray.init()
    index = Index.remote()
    ray.get([index.add.remote(0), *(connect.remote() for _ in range(4))])
    cleaned = [clean.remote(load.remote(shard), shard) for shard in range(12)]
    added = [index.add.remote(embed.remote(size)) for size in cleaned[:8]]
    ray.get(evaluate.remote(index, *cleaned, *added))
    ray.wait([validate.options(name=HOSTILE).remote()])


if __name__ == "__main__":
    main()
