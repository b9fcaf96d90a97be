"""`torch_xla.distributed.spmd` and what is built on it, on four devices."""

import copy
import functools
import gc
import signal

import numpy
import pytest
import torch
from functorch.compile import aot_function, nop
from torch import nn
from torch.distributed import checkpoint
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torch_xla
import torch_xla.distributed.spmd as xs
from torch_xla import _XLAC, runtime
from torch_xla.debug import metrics
from torch_xla.distributed.fsdp import checkpoint_module, wrap
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.distributed.spmd.debugging import visualize_sharding, visualize_tensor_sharding
from torch_xla.experimental import distributed_checkpoint
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
from wick.spmd import _devices, _programs

spec_of = _XLAC._get_xla_sharding_spec
ROWS, COLUMNS = "{devices=[4,1]0,1,2,3}", "{devices=[1,4]0,1,2,3}"


@pytest.fixture(autouse=True)
def four_devices(monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "4")
    monkeypatch.setenv("XLA_USE_SPMD", "1")
    torch_xla.sync()
    _devices.configure(4)
    metrics.clear_all()
    yield
    torch.compiler.reset()
    gc.collect(1)
    torch_xla.sync()
    xs.set_global_mesh(None)
    _devices.configure(1)


def on_xla(tensor):
    return tensor.to(torch_xla.device())


def square():
    return xs.Mesh(numpy.arange(4), (2, 2), ("data", "model"))


def test_a_mesh_describes_itself():
    mesh = xs.Mesh([3, 2, 1, 0], (1, 4), ("data", "model"))
    assert (mesh.size(), dict(mesh.shape())) == (4, {"data": 1, "model": 4})
    assert mesh.get_logical_mesh().tolist() == [[3, 2, 1, 0]]
    assert (mesh.get_axis_name_idx("model"), mesh.get_axis_name_idx("other")) == (1, None)
    assert str(xs.Mesh.from_str(str(mesh))) == str(mesh)
    assert xs.Mesh.from_str("print(1)") is None
    assert xs.get_1d_mesh("x").mesh_shape == (runtime.global_runtime_device_count(),)
    hybrid = xs.HybridMesh(ici_mesh_shape=(2, 1), dcn_mesh_shape=(1, 2))
    assert hybrid.get_logical_mesh().tolist() == [[0, 2], [1, 3]]
    with pytest.raises(AssertionError, match="needs 6 devices"):
        xs.Mesh(range(4), (2, 3))


def test_marking_again_needs_clearing_unless_the_mark_replicates():
    tensor = on_xla(torch.ones(4, 4))
    assert (spec_of(tensor), _XLAC._get_xla_sharding_type(tensor)) == ("", None)
    assert xs.mark_sharding(tensor, square(), (None, None)).sharding_type == xs.ShardingType.REPLICATED
    for _ in range(2):
        assert xs.mark_sharding(tensor, square(), (0, None)).sharding_type == xs.ShardingType.PARTIAL
    with pytest.raises(RuntimeError, match="must be cleared first"):
        xs.mark_sharding(tensor, square(), (0, 1))
    assert spec_of(xs.clear_sharding(tensor)) == ""
    assert xs.mark_sharding(tensor, square(), (0, 1)).sharding_spec == "{devices=[2,2]0,1,2,3}"
    assert "NumShards: 4" in _XLAC._get_xla_tensor_debug_info(tensor)


def test_a_result_has_a_sharding_once_it_is_computed():
    whole = on_xla(torch.ones(4, 4))
    results = [whole + 1, xs.mark_sharding(on_xla(torch.ones(4, 4)), xs.get_1d_mesh(), (None, 0)) * 2]
    assert list(map(spec_of, results)) == ["", ""]
    torch_xla.sync()
    assert list(map(spec_of, results)) == ["{replicated}", COLUMNS]
    assert list(map(type, [*results, results[1].cpu()])) == [torch.Tensor, xs.XLAShardedTensor, torch.Tensor]


def test_shards_are_padded_and_can_be_loaded():
    whole = torch.arange(1.0, 4)
    tensor = xs.mark_sharding(on_xla(whole), square(), ("model",))
    shards = tensor.local_shards
    assert [shard.data.tolist() for shard in shards] == [[1, 2], [3, 0]] * 2
    assert [(shard.shard_device, shard.replica_id) for shard in shards] == [
        (f"CPU:{n}", n // 2) for n in range(4)
    ]
    for shard in shards:
        assert torch.equal(shard.unpadded_data, whole[tuple(shard.indices)])
        shard.data.neg_()
    tensor.load_local_shards_(shards)
    assert torch.equal(tensor.cpu(), -whole)
    with pytest.raises(RuntimeError, match="each of the 4 local devices, but got 3"):
        tensor.load_local_shards_(shards[1:])
    parts = [torch.tensor([n, n]) for n in range(4)]
    joined = _XLAC._global_tensor_from_cpu_shards(parts, xs.get_1d_mesh().get_op_sharding((0,)), (7,))
    assert joined.tolist() == [0, 0, 1, 1, 2, 2, 3]


def test_the_returned_tensor_passes_gradients_to_the_original():
    weight = on_xla(torch.ones(4, 2)).requires_grad_()
    marked = xs.mark_sharding(weight, xs.get_1d_mesh(), (0, None))
    (marked * 3).sum().backward()
    assert marked.grad is weight.grad
    assert spec_of(weight.grad) == ROWS
    assert (weight.grad == 3).all()


@pytest.mark.parametrize("minibatch", [False, True])
def test_a_loader_shards_the_tensors_that_its_spec_fits(minibatch):
    batches = [(torch.randn(8, 3), torch.arange(8))]
    spec = xs.ShardingSpec(xs.get_1d_mesh("data"), ("data", None), minibatch=minibatch)
    [(images, labels)] = MpDeviceLoader(batches, torch_xla.device(), input_sharding=spec)
    assert (spec_of(images), spec_of(labels)) == (ROWS, "")
    assert torch.equal(images.cpu(), batches[0][0])


@pytest.mark.parametrize("backend", ["openxla", "wick"])
def test_marks_in_compiled_training_take_effect_where_their_results_are_unused(backend):
    mesh = xs.get_1d_mesh("model")

    def loss_of(x, up, down):
        xs.mark_sharding(down, mesh, ("model", None))
        hidden = x @ up
        torch.ops.xla.dynamo_mark_sharding(hidden, [0, 1, 2, 3], [4], "('model',)", "(None, 'model')")
        return (hidden.tanh() @ down).sum()

    tensors = [torch.randn(shape, requires_grad=True) for shape in [(2, 8), (8, 16), (16, 8)]]
    moved = [on_xla(tensor.detach()).requires_grad_() for tensor in tensors]
    loss = torch.compile(loss_of, backend=backend, fullgraph=True)(
        xs.wrap_as_sharded_tensor(moved[0]), *moved[1:]
    )
    assert _programs.take_last().costs[0].multiplies == 2 * 2 * 8 * 16 // 4
    loss.backward()
    ((tensors[0] @ tensors[1]).tanh() @ tensors[2]).sum().backward()
    assert_close([each.grad.cpu() for each in moved], [each.grad for each in tensors])
    assert spec_of(moved[2]) == spec_of(moved[2].grad) == ROWS
    assert metrics.executed_fallback_ops() == []


def test_the_strings_of_the_op_are_never_evaluated():
    with pytest.raises(ValueError, match="partition_spec must be written with plain tuples"):
        torch.ops.xla.dynamo_mark_sharding(on_xla(torch.ones(4)), [0, 1, 2, 3], [4], "None", "tuple([0])")


def test_fsdp_wraps_shards_trains_and_checkpoints(tmp_path):
    model, x = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 12)), torch.randn(8, 16)
    xs.set_global_mesh(xs.Mesh(range(4), (4, 1), ("fsdp", "tensor")))

    def build():
        wrapped = SpmdFullyShardedDataParallel(
            copy.deepcopy(model),
            auto_wrap_policy=functools.partial(
                wrap.transformer_auto_wrap_policy, transformer_layer_cls={nn.Linear}
            ),
            auto_wrapper_callable=lambda layer, **options: SpmdFullyShardedDataParallel(
                checkpoint_module(layer), **options
            ),
        )
        return wrapped, torch.optim.Adam(wrapped.parameters())

    (split, optimizer), (resumed, its_optimizer) = build(), build()
    assert [type(layer).__name__ for layer in split.module] == [
        "SpmdFullyShardedDataParallel",
        "Tanh",
        type(split).__name__,
    ]
    assert [spec_of(split[index].weight) for index in (0, 2)] == [COLUMNS, ROWS]
    output = split(xs.mark_sharding(on_xla(x), xs.get_global_mesh(), ("fsdp", None)))
    assert spec_of(output) == ROWS
    output.square().sum().backward()
    optimizer.step()
    model(x).square().sum().backward()
    torch.optim.Adam(model.parameters()).step()

    saved = {"model": split, "optimizer": optimizer}
    checkpoint.save(saved, checkpoint_id=tmp_path, planner=distributed_checkpoint.SPMDSavePlanner())
    loaded = {"model": resumed, "optimizer": distributed_checkpoint.prime_optimizer(its_optimizer)}
    checkpoint.load(loaded, checkpoint_id=tmp_path, planner=distributed_checkpoint.SPMDLoadPlanner())
    assert_close([each.cpu() for each in resumed.parameters()], list(model.parameters()))
    moment = its_optimizer.state[resumed[0].weight]["exp_avg"]
    assert spec_of(moment) == COLUMNS
    assert_close(moment.cpu(), 0.1 * model[0].weight.grad)


def test_fsdp_names_what_it_lacks():
    layer, mesh = nn.Linear(4, 4), xs.get_1d_mesh("fsdp")
    for options, message in [
        ({}, "needs a mesh"),
        ({"mesh": square()}, "named 'fsdp'"),
        ({"mesh": mesh, "extra_data_axis": "x"}, "x axis"),
    ]:
        with pytest.raises(ValueError, match=message):
            SpmdFullyShardedDataParallel(layer, **options)
    with pytest.raises(RuntimeError, match="ModuleList lacks"):
        SpmdFullyShardedDataParallel(nn.ModuleList([layer]), mesh=mesh)


def test_pictures_are_printed(capsys):
    visualize_tensor_sharding(xs.mark_sharding(on_xla(torch.ones(2)), square(), ("model",)))
    from_tensor = capsys.readouterr().out
    assert "devices 1, 3" in from_tensor
    visualize_sharding("{devices=[2,2]0,2,1,3 last_tile_dim_replicate}", use_color=False)
    assert capsys.readouterr().out == from_tensor


@pytest.mark.parametrize(
    "mark", [xs.mark_sharding, xs.mark_sharding_with_gradients, xs.annotate_custom_sharding]
)
@pytest.mark.parametrize("tracer", ["aot_function", "make_fx", "grad", "openxla"])
def test_marks_can_be_traced(device, mark, tracer):
    mesh, source = xs.Mesh(range(4), (4,)), torch.linspace(-1, 1, 12)
    x = source.to(device).requires_grad_()

    def total(t):
        return (mark(t.exp(), mesh, (0,)) * 3).sum()

    if tracer == "grad":
        gradient = torch.func.grad(total)(x)
    else:
        traced = {
            "aot_function": lambda: aot_function(total, nop),
            "make_fx": lambda: make_fx(total, tracing_mode="fake")(x),
            "openxla": lambda: torch.compile(total, backend="openxla", fullgraph=True),
        }[tracer]()
        (gradient,) = torch.autograd.grad(traced(x), x)
    assert_close(gradient.cpu(), source.exp() * 3)


def test_shard_as_gives_both_the_sharding_of_the_marked_one():
    plain, marked = on_xla(torch.randn(8, 4)), on_xla(torch.randn(8, 4))
    xs.mark_sharding(marked, xs.get_1d_mesh("x"), (None, "x"))
    first, second = xs.shard_as({"a": plain, "b": None}, {"a": marked, "b": None})
    assert [spec_of(first["a"]), spec_of(second["a"]), first["b"]] == [COLUMNS, COLUMNS, None]
    assert torch.equal(first["a"].cpu(), plain.cpu())


def test_manual_sharding_works_on_each_shard_with_gradients():
    mesh = xs.Mesh([3, 1, 2, 0], (2, 2), ("x", "y"))
    x, w = torch.randn(5, 6, requires_grad=True), torch.randn(6, 4)
    on_device = on_xla(x.detach()).requires_grad_()
    rows = xs.enable_manual_sharding(on_device, ("x", "y"), mesh=mesh).global_tensor
    weights = xs.enable_manual_sharding(on_xla(w), ("y", None), mesh=mesh)
    assert (rows.shape, weights.size(1), rows.dtype) == ((3, 3), 4, torch.float32)
    pairs = [[3, 1], [2, 0]]
    total = torch_xla.xm.all_reduce("sum", rows @ weights, groups=pairs)
    product = xs.disable_manual_sharding(total, ("x", None), (5, 4), mesh=mesh).global_tensor
    assert_close(product.cpu(), x @ w)
    product.square().sum().backward()
    assert_close(on_device.grad.cpu(), torch.autograd.grad((x @ w).square().sum(), x)[0])

    halves = torch_xla.xm.reduce_scatter("sum", rows @ weights, 1, 1, 2, pairs)
    assert_close(xs.disable_manual_sharding(halves, ("x", "y"), (5, 4), mesh=mesh).cpu(), x @ w)
    joined = torch_xla.xm.all_gather(rows.cumsum(1), 1, pairs)
    sums = torch.cat([half.cumsum(1) for half in x.chunk(2, 1)], 1)
    assert_close(xs.disable_manual_sharding(joined, ("x", None), (5, 6), mesh=mesh).cpu(), sums)
    with pytest.raises(ValueError, match=r"shards of \(3, 2\), not of \(3, 4\)"):
        xs.disable_manual_sharding(total, ("x", "y"), (5, 4), mesh=mesh)


def test_the_checkpoint_manager_keeps_the_latest_and_saves_on_sigterm(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    manager = distributed_checkpoint.CheckpointManager(tmp_path, save_interval=3, max_to_keep=2)
    weight = on_xla(torch.zeros(8, 2))
    xs.mark_sharding(weight, xs.get_1d_mesh("x"), ("x", None))
    saved = []
    for step in range(6):
        if step == 4:
            signal.raise_signal(signal.SIGTERM)
        saved.append(manager.save_async(step, {"weight": weight.add_(1), "step": step}))
    signal.signal(signal.SIGTERM, before)
    manager.join()
    assert saved == [True, False, False, True, True, False]
    later = distributed_checkpoint.CheckpointManager(tmp_path, 3, chkpt_on_preemption=False)
    assert later.all_steps() == [3, 4]
    later.restore(3, state := {"weight": weight, "step": 0})
    assert (state["step"], weight.mean().item(), spec_of(weight)) == (3, 4, ROWS)
    with pytest.raises(ValueError, match=r"only of \[3, 4\]"):
        later.restore(0, state)
