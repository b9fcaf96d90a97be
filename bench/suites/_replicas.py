"""What a worker of the `data_parallel` suite answers: it is one replica, on one core."""

import os
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bench.runners import RUNNERS, Variant
from bench.steps import Training, make_step
from bench.workloads import Kind, vision_training

WARM_UP_STEPS = 3  # DistributedDataParallel makes its buckets anew in the second


class Replica:
    def start(
        self, runner: str, variant: Variant, batch: int, core: int, rank: int, store: str | None
    ) -> Any:
        """With a `store`, the file where two replicas meet. Returns the first step's update."""
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {core})
        torch.set_num_threads(1)
        engine = RUNNERS[runner].set_up(variant)
        torch.manual_seed(0)
        model, (images, labels) = vision_training("resnet18", batch)
        step = make_step(Kind.TRAINING, engine, variant, model, (images.roll(rank, -1), labels.roll(rank)))
        assert isinstance(step, Training)
        self.step = step
        if store:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
            self.step.loss = DistributedDataParallel(self.step.loss, gradient_as_bucket_view=True)
        update = self.step.results()["update"].numpy()
        for _ in range(WARM_UP_STEPS - 1):
            self.step.run()
        return update

    def seconds(self) -> float:
        if dist.is_initialized():
            dist.barrier()
        start = time.perf_counter()
        self.step.run()
        return time.perf_counter() - start
