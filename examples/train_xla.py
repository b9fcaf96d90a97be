"""Trains on scikit-learn's handwritten digits, in PyTorch/XLA's usual style.

It needs `pip install ./compat`. CPU_NUM_DEVICES=2, or torchrun, gives it two replicas.
"""

import argparse
from statistics import mean

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from train_digits import BATCH_SIZE, load_data, make_model

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader


def report(epoch: int, loss: torch.Tensor, tracker: xm.RateTracker) -> None:
    xm.master_print(
        f"Epoch {epoch}: loss {loss.item():.3f}, {tracker.rate():,.0f} images a second on each replica"
    )


def train(index: int, epochs: int, path: str | None) -> None:
    device = torch_xla.device()
    training, (test_images, test_labels) = load_data()
    data = TensorDataset(*training)
    sampler = DistributedSampler[int](data, xr.world_size(), xr.global_ordinal())
    loader = MpDeviceLoader(DataLoader(data, BATCH_SIZE, sampler=sampler, drop_last=True), device)

    torch.manual_seed(index)
    model = make_model(dropout=0.1).to(device)
    xm.broadcast_master_param(model)
    optimizer, tracker = torch.optim.AdamW(model.parameters(), lr=3e-3), xm.RateTracker()
    for epoch in range(1, epochs + 1):
        sampler.set_epoch(epoch)
        for step, (images, labels) in enumerate(loader, 1):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            xm.optimizer_step(optimizer)
            tracker.add(len(images))
            if step == len(loader):
                xm.add_step_closure(report, (epoch, loss, tracker))

    with torch.no_grad():
        right = model.eval()(test_images.to(device)).argmax(1) == test_labels.to(device)
    accuracy = xm.mesh_reduce("accuracy", right.float().mean().item(), mean)
    xm.master_print(f"Accuracy {accuracy:.3f} on {xr.world_size()} replicas\n{met.short_metrics_report()}")
    if path:
        xm.save(model.state_dict(), path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--save", metavar="PATH", help="where to save the trained weights")
    arguments = parser.parse_args()
    torch_xla.launch(train, args=(arguments.epochs, arguments.save))
