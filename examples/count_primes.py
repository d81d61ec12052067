"""An ordinary Ray program that knows nothing of makespan: it counts primes in ranges of uneven cost."""

import math
import time

import ray


@ray.remote
def count_primes(start, stop):
    odd_numbers = range(max(start, 3) | 1, stop, 2)
    found = sum(all(n % divisor for divisor in range(3, math.isqrt(n) + 1, 2)) for n in odd_numbers)
    return found + (start <= 2 < stop)


@ray.remote
def total(*counts):
    return sum(counts)


ray.init(log_to_driver=False)
cpus = int(ray.cluster_resources()["CPU"])
ray.get([count_primes.remote(0, 200_000) for _ in range(2 * cpus)])  # starts the workers

# As so often, the expensive piece comes last.
ranges = [(start, start + 50_000) for start in range(0, 1_000_000, 50_000)] * (cpus - 1) + [(0, 1_000_000)]
began_s = time.perf_counter()
counts = [count_primes.remote(*bounds) for bounds in ranges]
primes = ray.get(total.remote(*counts)) // cpus
print(f"{primes} primes below a million, in {time.perf_counter() - began_s:.2f} s")
