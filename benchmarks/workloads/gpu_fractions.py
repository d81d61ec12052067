"""As many actors of 0.6 GPU as there are (logical) GPUs: how many have started after 20 s."""

import ray
from common import join_warm_cluster, publish


@ray.remote(num_cpus=0, num_gpus=0.6)
class Replica:
    def ping(self):
        pass


join_warm_cluster()
replicas = [Replica.remote() for _ in range(round(ray.cluster_resources()["GPU"]))]
answered, _ = ray.wait([replica.ping.remote() for replica in replicas], num_returns=len(replicas), timeout=20)
publish(started=len(answered), wanted=len(replicas))
