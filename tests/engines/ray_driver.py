"""ray_driver.py ADDRESS PORT: runs short tasks, then keeps two actors in a torch process group."""

import sys
import time

import ray


@ray.remote(max_calls=1)
def chore():
    """Its worker exits after each call."""


@ray.remote(num_cpus=0)
class Rank:
    def run(self, rank, port):
        import torch.distributed as dist

        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        dist.barrier()


ray.init(sys.argv[1])
ray.get([chore.remote() for _ in range(2)])
ranks = [Rank.remote() for _ in range(2)]
ray.get([actor.run.remote(rank, sys.argv[2]) for rank, actor in enumerate(ranks)])
ray.get([chore.remote() for _ in range(2)])
print("chores are done", flush=True)
time.sleep(600)
