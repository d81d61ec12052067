"""One no-op. The time from launching the program to its first result, beside Ray's own import time."""

import os
import time

began_s = time.perf_counter()
import ray  # noqa: E402

import_s = time.perf_counter() - began_s
from common import publish  # noqa: E402

ray.init(log_to_driver=False)
ray.get(ray.remote(lambda: None).remote())
publish(seconds=time.time() - float(os.environ["BENCHMARK_LAUNCHED_S"]), import_seconds=import_s)
