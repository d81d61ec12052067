"""Sleeps. tenant.py COUNT FLAG_FILE (hog | guest): the guest submits half a second after the hog."""

import os
import sys
import time

import ray
from common import join_warm_cluster, timed


@ray.remote
def serve_request(number):
    time.sleep(0.1)


_, count, flag_file, role = sys.argv
join_warm_cluster()
if role == "guest":
    print("WAITING", flush=True)
    while not os.path.exists(flag_file):
        time.sleep(0.01)
    time.sleep(0.5)
with timed():
    refs = [serve_request.remote(number) for number in range(int(count))]
    open(flag_file, "w").close()
    ray.get(refs)
