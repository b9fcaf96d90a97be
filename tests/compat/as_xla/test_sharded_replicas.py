"""FSDP and ZeRO among processes, against one process with the whole batch; and channels."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as FSDP
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer
from torch_xla.test.test_utils import mp_test
from torch_xla.utils import serialization

BATCHES = torch.randn(3, 8, 5, generator=torch.Generator().manual_seed(1))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2)))
        self.first, self.last = nn.Linear(5, 5), nn.Linear(5, 5)
        self.last.weight = self.first.weight
        self.gain = nn.Parameter(torch.tensor(3.0))
        self.register_buffer("shift", torch.randn(5))

    def forward(self, x):
        return self.last(self.blocks(self.first(x))) * self.gain + self.shift


def train(model, optimizer, batches, clip=lambda: None):
    for batch in batches:
        optimizer.zero_grad()
        for half in batch.chunk(2):
            model(half).square().mean().backward()
        clip()
        optimizer.step()


def own_batches():
    return BATCHES[:, xr.global_ordinal() :: 2].to(torch_xla.device())


def expected(optimizer_class):
    model = Network()
    clip = functools.partial(nn.utils.clip_grad_norm_, [*model.parameters()], 0.5)
    train(model, optimizer_class(model.parameters(), lr=0.1), BATCHES, clip)
    return model.state_dict()


def checkpointed(module, **options):
    return FSDP(fsdp.checkpoint_module(module), **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"flatten_parameters": True}, {"shard_param_on_dim_0": True, "auto_wrapper_callable": checkpointed}],
    ids=["plain", "flattened", "rows"],
)
def test_fsdp_trains_as_one_process_and_its_checkpoints_join(replicas, tmp_path, options):
    def work():
        def is_block(module):
            return isinstance(module, nn.Sequential) and isinstance(module[0], nn.Linear)

        policy = functools.partial(fsdp.wrap.lambda_auto_wrap_policy, lambda_fn=is_block)
        model = FSDP(Network(), auto_wrap_policy=policy, _shard_size_multiple=1, **options)
        train(
            model, torch.optim.SGD(model.parameters(), 0.1), own_batches(), lambda: model.clip_grad_norm_(0.5)
        )
        saved = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
        xm.save(saved, tmp_path / f"rank{xr.global_ordinal()}.pth", master_only=False)
        output = model(own_batches()[0])
        held = [layer.weight.untyped_storage().nbytes() for layer in (model.blocks[0][0], model.first)]
        return sum(each.numel() for each in model.parameters()), output.requires_grad, held

    for elements, _, (inner, outer) in replicas(2, work):
        assert elements < 0.65 * sum(each.numel() for each in Network().parameters())
        assert inner == 0 < outer
    state, path = fsdp.consolidate_sharded_model_checkpoints(str(tmp_path / "rank"))
    assert_close(
        state, {name: value for name, value in expected(torch.optim.SGD).items() if name != "last.weight"}
    )
    assert_close(torch.load(path)["model"], state)
    (tmp_path / "rank0.pth").unlink()
    with pytest.raises(ValueError, match=r"ranks \[1\]"):
        fsdp.consolidate_sharded_model_checkpoints(str(tmp_path / "rank"))


def test_fsdp_computes_in_another_dtype_and_refuses_a_tie_across_wrappers(device):
    model, x = FSDP(Network(), compute_dtype=torch.bfloat16), BATCHES[0]
    output = model(x.to(device))
    output.sum().backward()
    assert (output.dtype, {each.grad.dtype for each in model.parameters()}) == (
        torch.bfloat16,
        {torch.float32},
    )
    assert_close(output.float().cpu(), Network()(x), atol=0.05, rtol=0.05)
    tied = Network()
    tied.first = FSDP(tied.first)
    with pytest.raises(ValueError, match="tied to a parameter in another"):
        FSDP(tied)


def test_zero_trains_as_one_process_and_resumes(replicas):
    def work():
        model = Network().to(torch_xla.device())
        make = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam, max_norm=0.5)
        first, second = make(model.parameters(), lr=0.1), make(model.parameters(), lr=7.0)
        train(model, first, own_batches()[:2])
        second.load_state_dict(first.state_dict())
        train(model, second, own_batches()[2:])
        rows = {len(state["exp_avg"]) for state in second.state_dict()["base_state"].values()}
        return {name: value.cpu().tolist() for name, value in model.state_dict().items()}, rows

    for state, rows in replicas(2, work):
        state = {name: torch.tensor(value) for name, value in state.items()}
        assert_close(state, dict(expected(torch.optim.Adam)), atol=1e-4, rtol=1e-4)
        assert rows == {1, 3}


def test_both_ends_of_channels_may_send_first(replicas):
    def work():
        rank, device = xr.global_ordinal(), torch_xla.device()
        for size in (3, 1 << 21):
            xm.send(torch.full((size,), rank + 1.0, device=device), rank)
        return [xm.recv(torch.zeros(size, device=device), 1 - rank).sum().item() for size in (3, 1 << 21)]

    assert replicas(2, work) == [[6, 1 << 22], [3, 1 << 21]]


def test_mp_test_isolates_a_test_and_reports_its_failure():
    seen = []
    mp_test(seen.append)(1)
    assert seen == []
    with pytest.raises(AssertionError, match="status 1"):
        mp_test(seen.pop)()


def test_a_checkpoint_with_a_file_for_each_tensor_loads(tmp_path):
    reference, tensor = serialization.TensorReference(), torch.randn(3)
    reference.tid = 4
    torch.save({"nested": [reference], "step": 7}, tmp_path / "saved")
    (tmp_path / "saved.tensors").mkdir()
    torch.save(tensor, tmp_path / "saved.tensors/tensor_4.pt")
    assert_close(serialization.load(str(tmp_path / "saved")), {"nested": [tensor], "step": 7})


def test_a_kernel_under_the_xla_key_is_the_devices(device):
    library = torch.library.Library("keys", "DEF")
    library.define("which(Tensor x) -> Tensor")
    library.impl("which", lambda x: x + 1, "CompositeExplicitAutograd")
    torch.library.impl(library, "which", "XLA")(lambda x: x + 2)
    assert [torch.ops.keys.which(torch.zeros((), device=each)).item() for each in ("cpu", device)] == [1, 2]
