"""A long training run with ever-changing shapes stays in flat memory."""

import pytest

from device_helpers import run_script

SCRIPT = """
    import random, sys, torch, wick
    from torch import nn

    front_end, steps = sys.argv[1], int(sys.argv[2])
    torch.manual_seed(0)
    rng, device = random.Random(0), wick.device() if front_end == "device" else "cpu"
    model = nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 50)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    def loss_of(tokens):
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    if front_end == "compile":
        loss_of = torch.compile(loss_of, backend="wick", dynamic=True)
    for step in range(1, steps + 1):
        # One step in eight has a shape that is most likely new, to the very end.
        shape = [rng.randint(2, most) for most in ((100, 200) if step % 8 == 0 else (5, 40))]
        optimizer.param_groups[0]["lr"] = 0.05 / (1 + step / 1000)
        optimizer.zero_grad()
        loss = loss_of(torch.randint(50, shape).to(device))
        loss.backward()
        optimizer.step()
        if step % (steps // 10) == 0:
            print(int(open("/proc/self/statm").read().split()[1]) * 4096 / 2**20)
    assert loss.item() < 0.1 and wick.metrics.fallbacks() == {}
    assert wick.metrics.counters()["compiles"] > steps / 20
"""


@pytest.mark.slow
@pytest.mark.parametrize("front_end", ["device", "compile"])
def test_100_000_steps(front_end):
    mebibytes = list(map(float, run_script(SCRIPT, front_end, 100_000, timeout=3600).split()))
    print(f"{front_end}: resident MiB after each tenth:", *(f"{each:.0f}" for each in mebibytes))
    assert max(mebibytes[5:]) < max(mebibytes[:5]) + 10
