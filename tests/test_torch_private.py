"""Each private PyTorch name in wick._torch_private still does what Wick needs of it."""

import contextlib
import functools
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import wick
from wick import _native
from wick import _torch_private as private


def test_op_overload_is_the_type_of_an_aten_op():
    assert isinstance(torch.ops.aten.add.Tensor, private.OpOverload)


def test_before_saving_sees_the_object_before_the_file_is_opened(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(torch.serialization, "_check_save_filelike", lambda file: None)
    private.before_saving(lambda saved, module: seen.append((saved, module.__name__, [*tmp_path.iterdir()])))
    torch.save([1], tmp_path / "saved")
    assert seen == [([1], "pickle", [])]


def test_schema_of_lists_an_ops_arguments():
    arguments = private.schema_of(torch.ops.aten.add.out).arguments
    assert [(a.name, a.is_out) for a in arguments[-2:]] == [("alpha", False), ("out", True)]


def test_aten_ops_with_kernel_lists_overloads_by_dispatch_key():
    assert "add.Tensor" in private.aten_ops_with_kernel("CPU")
    assert "linear" in private.aten_ops_with_kernel(
        "CompositeImplicitAutograd"
    ) - private.aten_ops_with_kernel("CPU")


def test_only_some_ops_take_numbers_for_tensors():
    assert private.takes_numbers_for_tensors(torch.ops.aten.mul.Tensor)
    assert not private.takes_numbers_for_tensors(torch.ops.aten.mm.default)


def test_cpu_kernel_makes_a_view_of_any_devices_tensor():
    view = private.cpu_kernel(torch.ops.aten.view.default)(torch.empty(6, device="meta"), (2, 3))
    assert (view.shape, view.is_meta) == ((2, 3), True)


def test_call_composite_runs_an_ops_definition():
    assert private.call_composite(torch.ops.aten.square.default, torch.tensor(3)) == 9


def test_call_with_derivative_records_the_op_for_autograd():
    x = torch.tensor(3.0, requires_grad=True)
    private.call_with_derivative(torch.ops.aten.mul.Tensor, x, x).backward()
    assert x.grad == 6


def test_is_in_forward_mode_only_inside_a_dual_level():
    with torch.autograd.forward_ad.dual_level():
        assert private.is_in_forward_mode()
    assert not private.is_in_forward_mode()


def test_hide_from_dynamo_skips_a_function_and_perhaps_its_callees(fresh_dynamo):
    def callee(x):
        return x + torch.compiler.is_compiling()

    callers = {True: lambda x: callee(x), False: lambda x: callee(x) + 0}
    for callees_too, caller in callers.items():
        private.hide_from_dynamo(caller, callees_too)
        assert torch.compile(caller, backend="eager")(torch.tensor(0)) == (not callees_too)


def test_the_private_device_is_claimed_without_becoming_the_accelerator():
    assert wick.device().type == private.private_device_name()
    assert torch.get_device_module(wick.device()).is_available()
    assert torch.accelerator.current_accelerator() != torch.device(wick.device().type)


def test_wrap_backward_is_on_the_way_to_the_engine(monkeypatch):
    for module in (torch.autograd, torch.autograd.graph):
        monkeypatch.setattr(module, "_engine_run_backward", module._engine_run_backward)  # to be restored
    private.wrap_backward(lambda original: lambda *args, **kwargs: ("wrapped",))
    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(x * 2, x) == ("wrapped",)


def test_prepare_printed_tensors_chooses_what_repr_shows(monkeypatch):
    monkeypatch.setattr(torch._tensor_str, "_tensor_str", torch._tensor_str._tensor_str)  # to be restored
    private.prepare_printed_tensors(lambda tensor: tensor + 1)
    assert repr(torch.tensor([1])) == "tensor([2])"


def test_negated_view_sets_the_negative_bit():
    view = private.negated_view(torch.ones(1))
    assert (view.is_neg(), view.item()) == (True, -1)


def test_storage_use_count_counts_tensors_and_the_python_object():
    x = torch.ones(2)
    storage, view = x.untyped_storage(), x[1:]
    assert private.storage_use_count(storage) == 3
    del view
    assert private.storage_use_count(storage) == 2


def test_swap_storages_changes_what_a_tensor_is_on():
    x, other = torch.empty(0), torch.ones(2).untyped_storage()
    private.swap_storages(x.untyped_storage(), other)
    assert (x.resize_(2).tolist(), other.nbytes()) == ([1, 1], 0)


def test_typed_and_untyped_storages_convert():
    storage = torch.UntypedStorage(8)
    assert private.typed(storage, torch.int32).dtype == torch.int32
    assert private.untyped(private.typed(storage, torch.int32)) is private.untyped(storage) is storage
    assert all(hasattr(storage, name) for name in private.RAW_STORAGE_METHODS)


def test_plain_dispatch_sets_modes_and_autocast_aside():
    with torch._subclasses.FakeTensorMode(), torch.autocast("cpu"), torch.inference_mode():
        with private.plain_dispatch():
            product = torch.ones(2, 2) @ torch.ones(2, 2)
        assert type(torch.ones(1)) is not torch.Tensor
    assert (type(product), product.dtype, product.is_inference()) == (torch.Tensor, torch.float32, False)


def test_a_decomposition_runs_on_placeholders_under_interception():
    seen = []

    def handler(op, args, kwargs):
        seen.append(op.name())
        return private.placeholder_tensor(torch.float32, (2, 3), (1, 2))

    x = private.placeholder_tensor(torch.float32, (2, 3), (1, 2))
    with private.intercepted(handler):
        private.decomposition_of(torch.ops.aten.sigmoid_backward.default)(x, x)
        y = private.decomposition_of(torch.ops.prims.sin.default)(x)
    assert (seen[0], seen[-1], y.stride()) == ("aten::rsub.Scalar", "aten::sin", (1, 2))
    assert torch.ones(2).sum().item() == 2


def trace(function, *arguments, dynamic=None, **compilers):
    """Runs the function through `private.aot_autograd`, with compilers that only look at their graphs."""

    def as_compiler(look):
        def compile_graph(module, _):
            look(module)
            return private.boxed(lambda inputs: module(*inputs))

        return compile_graph

    def backend(module, inputs):
        looks = {"fw_compiler": lambda _: None, **compilers}
        wrapped = {name: as_compiler(f) if name.endswith("compiler") else f for name, f in looks.items()}
        return private.aot_autograd(module, inputs, **wrapped)

    torch.compiler.reset()
    return torch.compile(function, backend=backend, dynamic=dynamic)(*arguments)


def test_higher_order_ops_and_zero_tensors_are_recognised():
    x = torch.ones(2, requires_grad=True)
    assert private.is_zero_tensor(torch.autograd.grad(x.sgn().sum(), x)[0]) and not private.is_zero_tensor(x)
    assert isinstance(torch.ops.higher_order.cond, private.HigherOrderOperator)


def test_copy_on_write_ends_at_a_write_and_moves_no_memory():
    x = torch.ones(100)
    address = x.data_ptr()
    assert private.make_copy_on_write(x) and x.sum() == 100 and private.is_copy_on_write(x)
    _native.peek_through(private.read_only_export())
    assert _native.overlap((x, x[1:]), (True, False)) and private.is_copy_on_write(x)
    x.data.add_(1)
    assert not private.is_copy_on_write(x) and x.data_ptr() == address
    assert not private.make_copy_on_write(x.share_memory_())


def test_dynamo_tells_which_backend_it_traces_for():
    def backend(module, _):
        found.append(private.backend_traced_for())
        return module

    found = [private.backend_traced_for()]
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    assert found == [None, backend]


def test_a_write_can_be_replaced_as_it_is_made_functional():
    def replace(dispatch, op, args, kwargs):
        return dispatch(
            torch.ops.aten.cos_.default if op is torch.ops.aten.sin_.default else op, args, kwargs
        )

    with private.functionalization_wrapped(replace):
        result = torch.compile(lambda x: x.neg().sin_(), backend="aot_eager")(torch.zeros(2))
    assert result.tolist() == [1, 1]


def test_dynamo_resizes_a_storage_by_an_op():
    found = []

    def backend(module, _):
        found.extend(node.args[1] for node in module.graph.nodes if private.resizes_storage(node))
        return module

    torch.compile(lambda x: x.untyped_storage().resize_(0).size(), backend=backend)(torch.ones(2))
    assert found == [0]


def test_dynamo_gives_examples_with_hints():
    hints = []

    def backend(module, _):
        examples = [private.dynamo_example(node) for node in module.graph.nodes]
        hints.extend(private.symbol_hint(x.shape[0]) for x in examples if isinstance(x, torch.Tensor))
        return module

    torch.compile(lambda x: x.repeat(2), backend=backend, dynamic=True)(torch.ones(5))
    assert hints == [5, 10]


def test_a_trace_tells_its_state_writes_and_visible_outputs():
    facts, norm = [], torch.nn.BatchNorm1d(3)
    trace(lambda x: norm(x), torch.randn(4, 3), fw_compiler=lambda _: facts.append(private.finish_trace()))
    assert (len(facts[0].state_inputs), sum(facts[0].mutated_inputs), facts[0].visible_output_count) == (
        5,
        3,
        1,
    )


def test_a_trace_tells_whether_its_outputs_need_more_work():
    facts = []
    for function in (lambda x: x + 1, lambda x: x.t(), lambda x: x.add_(1) * 2):
        trace(function, torch.ones(2, 2), fw_compiler=lambda _: facts.append(private.finish_trace()))
    assert [(fact.has_epilogue, fact.versioned_inputs) for fact in facts] == [
        (False, []),
        (True, []),
        (False, [0]),
    ]


def test_a_modules_own_tensors_are_counted():
    assert len(private.lifted_state(torch.fx.symbolic_trace(torch.nn.Linear(2, 2)))) == 2


def test_a_float_stays_a_variable_unless_it_is_guarded():
    modules = []

    def function(x, rate, epsilon):
        return torch.nn.functional.layer_norm(x.add(x, alpha=rate), (3,), eps=epsilon)

    trace(function, torch.randn(3), 0.5, 0.1, dynamic=True, fw_compiler=modules.append)
    values = [node.meta["val"] for node in modules[0].graph.find_nodes(op="placeholder")]
    assert sum(isinstance(value, torch.Tensor) and value.dtype == torch.float64 for value in values) == 1


def test_the_joint_graph_is_tagged_with_its_halves_and_checkpoints():
    seen = {}

    def look_and_partition(joint, inputs, **keywords):
        forward = private.forward_nodes(joint.graph)
        seen["forward"] = {
            node.name: private.checkpoint_of(node) is not None for node in forward if node.args
        }
        seen["tangents"] = sum(map(private.is_tangent, joint.graph.nodes))
        assert sum(map(private.is_primal, joint.graph.nodes)) == 2
        assert [*map(private.input_number, filter(private.is_primal, joint.graph.nodes))] == [0, 1]
        seen["writes"] = [node.name for node in joint.graph.nodes if private.must_be_in_forward(node)]
        assert not any(map(private.is_kept_by_checkpoint, forward))
        for node in forward:
            private.forget_checkpoint(node)
        return private.default_partition(joint, inputs, **keywords)

    def function(x, count):
        count.add_(1)
        return checkpoint(torch.sin, x, use_reentrant=False).tan()

    trace(function, torch.ones(2, requires_grad=True), torch.zeros(()), partition_fn=look_and_partition)
    assert [seen["forward"][name] for name in ("sin", "tan")] == [True, False] and "cos" not in seen[
        "forward"
    ]
    assert (seen["tangents"], seen["writes"]) == (1, ["copy_"])


def test_symbols_in_gives_the_variables_of_sizes():
    found = []

    def backend(module, _):
        examples = [private.dynamo_example(node) for node in module.graph.nodes]
        x, *_, y = (example for example in examples if isinstance(example, torch.Tensor))
        found.extend(private.symbols_in(sizes) for sizes in (x.shape, y.shape, [3]))
        return module

    torch.compile(lambda x: x.repeat(2, 1).view(-1), backend=backend, dynamic=True)(torch.ones(5, 7))
    assert found[0] == found[1] and len(found[0]) == 2 and not found[2]


def in_backend(inspect, function, *arguments, **keywords):
    """What `inspect` gives for Dynamo's nodes, asked while the backend runs."""
    found = []

    def backend(module, _):
        found.append(inspect(list(module.graph.nodes)))
        return module

    torch.compile(function, backend=backend, **keywords)(*arguments)
    return found[0]


def test_a_sizes_expression_can_be_taken_apart_and_evaluated():
    def evaluate(expression):
        if isinstance(expression, int):
            return expression
        parts = private.take_apart(expression)
        return functools.reduce(parts[0], map(evaluate, parts[1])) if parts else 7

    def inspect(nodes):
        return [evaluate(private.expression_of(size)) for size in private.dynamo_example(nodes[-2]).shape]

    def function(x):
        n = x.shape[0]
        return x.new_empty(n * n * 2 + 1, n // 2, n % 4, torch.sym_max(n, 9), torch.sym_min(n, 9), 3)

    assert in_backend(inspect, function, torch.ones(7), dynamic=True) == [99, 3, 3, 9, 7, 3]


def test_ops_on_dynamos_examples_can_be_watched():
    def inspect(nodes):
        seen = []

        def note(op, args, kwargs):
            seen.append(op.name())
            return op(*args, **kwargs)

        x = private.dynamo_example(nodes[0])
        with private.faking(x), private.watched(note):
            result = torch.nn.functional.linear(x, x)
        return private.is_fake(result), [name for name in seen if name.startswith("aten")]

    assert in_backend(inspect, lambda x: x + 1, torch.ones(2, 2)) == (True, ["aten::t", "aten::mm"])
    assert not private.is_fake(torch.ones(1))
    assert private.is_composite(torch.ops.aten.linear.default) and not private.is_composite(
        torch.ops.aten.mm.default
    )


def test_is_state_tells_parameters_from_other_inputs():
    def inspect(nodes):
        return sorted(private.is_state(node) for node in nodes if node.op == "placeholder")

    assert in_backend(inspect, torch.nn.Linear(2, 2), torch.ones(2)) == [False, True, True]


def test_is_transforming_sees_a_transform():
    seen = [private.is_transforming()]
    torch.func.vmap(lambda x: seen.append(private.is_transforming()) or x)(torch.ones(2))
    assert seen == [False, True]


def test_plain_kernel_calls_a_branch_under_any_mode():
    cond = private.plain_kernel(torch.ops.higher_order.cond)
    with FlopCounterMode(display=False):
        assert cond(False, torch.neg, torch.abs, (torch.tensor(2),)) == 2


def test_follow_profiler_hands_over_ranges_while_it_records():
    told = []
    private.follow_profiler(told.append)
    with torch.profiler.profile() as profile, told[-1]("a range"):
        pass
    assert told[0] is None and told[-1] is None
    assert "a range" in [event.name for event in profile.events()]


def test_graph_break_of_gives_the_line_of_a_break():
    def broken(x):
        y = x + 1
        torch._dynamo.graph_break()
        return y * 2

    found = []
    torch.compile(broken, backend=lambda module, _: found.append(private.graph_break_of(module)) or module)(
        torch.ones(1)
    )
    assert found[0][1][-1] == (__file__, broken.__code__.co_firstlineno + 2) and found[1] is None


def test_specialize_shapes_and_floats_sets_dynamos_defaults():
    with torch._dynamo.config.patch(automatic_dynamic_shapes=True, specialize_float=False):
        private.specialize_shapes_and_floats()
        assert not torch._dynamo.config.automatic_dynamic_shapes and torch._dynamo.config.specialize_float


def test_collective_ops_lists_what_process_groups_call():
    ops = private.collective_ops()
    assert ops["allreduce_"].name() == "c10d::allreduce_" and {"send", "recv_", "broadcast_"} <= ops.keys()


def test_a_work_is_boxed_with_its_future():
    future = torch.futures.Future()
    work = private.unboxed_work(private.boxed_work_of(future))
    future.set_result([torch.tensor(4)])
    assert work.get_future().wait() == [4]


def test_is_backward_entry_knows_the_frame_that_calls_the_engine():
    seen, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.extend(private.is_backward_entry(sys._getframe(up)) for up in (1, 2)))
    x.backward()
    assert seen == [False, True]


def test_replace_lazy_bindings_changes_what_torch_lazy_calls(monkeypatch):
    from torch._lazy import extract_compiled_graph as extracting
    from torch._lazy import metrics, ts_backend

    for module, name in (
        (torch._C._lazy, "_counter_value"),
        (torch._C._lazy_ts_backend, "_init"),
        (extracting, "extract_compiled_graph"),
    ):
        monkeypatch.setattr(module, name, getattr(module, name))  # to be restored
    calls = []
    private.replace_lazy_bindings(
        {"_counter_value": len, "_init": lambda: calls.append("init")}, lambda _: abs
    )
    ts_backend.init()
    assert (metrics.counter_value("abc"), calls, extracting.extract_compiled_graph) == (3, ["init"], abs)


def test_version_of_counts_writes():
    x = torch.ones(2)
    assert private.version_of(x) + 1 == private.version_of(x.add_(1))


def test_trees_are_mapped_and_flattened():
    tree = private.tree_map(lambda a, b: a + b, {"x": [1, 2]}, {"x": [10, 20]})
    assert (tree, private.tree_leaves(tree)) == ({"x": [11, 22]}, [11, 22])


def test_is_in_backward_only_while_autograd_runs():
    x, answers = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: answers.append(private.is_in_backward()))
    x.sin().backward()
    assert [*answers, private.is_in_backward()] == [True, False]


def test_default_group_timeout_is_what_the_group_was_given(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, timeout = torch.distributed.HashStore(), timedelta(seconds=77)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=timeout)
    try:
        assert private.default_group_timeout() == timeout
    finally:
        torch.distributed.destroy_process_group()


def test_a_tracer_sees_resizing_once_its_tracing_kernels_are_removed():
    op = torch.ops.aten.upsample_bilinear2d.default

    def traced_ops():
        graph = make_fx(lambda x: op(x, private.resized_sizes(x, [1.5, 2]), False), tracing_mode="symbolic")
        return [node.target for node in graph(torch.ones(1, 1, 3, 3, requires_grad=True)).graph.nodes]

    with private.tracing_kernels_replaced(op, None):
        assert op in traced_ops()
    assert op not in traced_ops()
    assert private.resized_sizes(torch.ones(1, 1, 3, 3), [1.5, 2]) == [4, 6]


def test_replaced_decompositions_serve_tracers_and_fake_tensors():
    op, calls = torch.ops.aten.gru.input, []
    original = private.decomposition_of(op)

    def counted(decomposition):
        return lambda *arguments: calls.append(arguments) or decomposition(*arguments)

    def layer(x, state, weight):
        assert all(map(private.is_plain_or_traced, (x, state, weight)))
        return op(x, state, [weight, weight], False, 1, 0.0, False, False, False)

    with private.decompositions_replaced(op, counted):
        make_fx(layer, tracing_mode="symbolic")(torch.ones(2, 1, 1), torch.ones(1, 1, 1), torch.ones(3, 1))
        assert len(calls) == 1 and private.decomposition_of(op) is not original
    assert private.decomposition_of(op) is original


def test_subclasses_and_sparse_tensors_are_not_plain():
    x = torch.ones(2)
    assert private.is_plain_or_traced(x) and private.is_plain_or_traced(torch.nn.Parameter(x))
    assert not private.is_plain_or_traced(x.as_subclass(type("Subclass", (torch.Tensor,), {})))
    assert not private.is_plain_or_traced(x.to_sparse())


def test_private_device_guard_has_the_methods_in_the_known_order():
    wick.device()
    address, number = private.private_device_guard()
    assert address and number == int(torch._C._autograd.DeviceType.PrivateUse1)
    assert torch.Stream(device=wick.device()).device == wick.device()


def test_the_devices_views_are_the_cpus_functions():
    wick.device()
    for op in (torch.ops.aten.as_strided.default, torch.ops.aten.unfold.default):
        keys = (torch._C.DispatchKey.PrivateUse1, torch._C.DispatchKey.CPU)
        ours, theirs = (private._kernel_finder()(op, key) for key in keys)
        assert (ours.unboxed or ours.sym_unboxed) == (theirs.unboxed or theirs.sym_unboxed) is not None
        assert ours.boxed != theirs.boxed


def test_keep_kernels_working_at_exit_spares_libraries_and_shared_tensors():
    script = """if True:
        import atexit
        atexit.register(lambda: print(torch.ops.mine.first(torch.ones(2)).item()))
        import torch, wick._torch_private as private
        library = torch.library.Library("mine", "DEF")
        library.define("first(Tensor x) -> Tensor")
        library.impl("first", eval("lambda x: (x * 2)[0]", {}), "CPU")  # which must not hold these globals
        atexit.register(private.keep_kernels_working_at_exit, [library])
        last = type("Last", (), {"__del__": lambda _: print(torch.ops.mine.first(torch.ones(2)).item())})()
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["2.0", "2.0"]


def test_is_recording_derivatives_except_below_a_formula():
    assert private.is_recording_derivatives()
    with torch._C._AutoDispatchBelowAutograd():
        assert not private.is_recording_derivatives()


def test_rank_in_reads_a_boxed_group():
    assert private.rank_in(torch.distributed.ProcessGroup(torch.distributed.HashStore(), 2, 3).boxed()) == 2


def exported_slice():
    class Slice(torch.nn.Module):
        def forward(self, x, *, extra):
            return {"part": (x[::2] if x.shape[0] % 3 else x) + extra[0]}

    example = Slice(), (torch.ones(8),), {"extra": [torch.ones(())]}
    shapes = {"x": {0: torch.export.Dim.DYNAMIC(max=50)}, "extra": [None]}
    return torch.export.export(*example, dynamic_shapes=shapes), private.dimensions_of(*example, shapes)


def test_an_exported_programs_arguments_and_results_are_described():
    program, dimensions = exported_slice()
    assert [[*each] if each else None for each in dimensions] == [[0], None]
    (first, leaf), (second, listed) = private.arguments_of(program)
    assert (first, second) == ("x", "extra")
    assert private.branches_of(leaf) is None
    assert private.branches_of(listed) == ("list", [(0, leaf)])
    assert private.branches_of(program.call_spec.out_spec) == ("dict", [("part", leaf)])


def test_an_exported_programs_guards_can_be_called():
    guards = private.export_guards(exported_slice()[0], {})
    assert any("x.shape[0] % 3" in text for text in guards)
    passes = [all(check(torch.ones(size), None) for check in guards.values()) for size in (9, 10)]
    assert passes == [False, True]


def test_an_exported_programs_sizes_are_bounded_evaluated_and_spelled():
    graph = exported_slice()[0].graph
    half = graph.output_node().args[0][0].meta["val"].shape[0]
    ((symbol, whole),) = private.free_symbols([half, 3]).items()
    assert private.bounds_of(whole)[1] == 50
    assert private.evaluated(half, {symbol: 13}) == 7
    assert private.spelled(private.expression_of(2 * whole), {symbol: "rows"}) == "2*rows"
    with private.fake_mode_of(graph):
        assert private.is_fake(torch.empty(half))


def test_a_count_that_is_asked_for_in_the_old_way_can_start_from_zero():
    class Suppress(torch.nn.Module):
        def forward(self, boxes):
            return nms(boxes, boxes[:, 0], 0.5)

    nms = pytest.importorskip("torchvision.ops").nms
    with private.counts_from_zero():
        graph = torch.export.export(Suppress(), (torch.rand(3, 4),)).graph
    assert private.bounds_of(graph.output_node().args[0][0].meta["val"].shape[0])[0] == 0


def test_composite_kernel_takes_an_op_apart_in_an_exported_program():
    program, op = (
        torch.export.export(torch.nn.Flatten(), (torch.ones(1, 2, 3),)),
        torch.ops.aten.flatten.using_ints,
    )
    graph = program.run_decompositions({op: private.composite_kernel(op)}).graph
    assert graph.output_node().args[0][0].target is torch.ops.aten.view.default


def test_a_trace_for_aot_compile_is_pickled_with_its_symbols_and_sources():
    class Run:
        def __call__(self, *arguments):
            return self.module(*arguments)

    def backend(module, examples):
        run.module = module
        found.append(private.may_be_saved(module) and private.pickled_trace(module, examples))
        with private.compiling_ahead(Run):
            assert not private.may_be_saved(module)
        return run

    run, found, x = Run(), [], torch.ones(5)
    compiled = torch.compile(lambda x: x[1:] * 2, backend=backend, fullgraph=True, dynamic=True)
    compiled(x)
    compiled.aot_compile(((x,), {}))
    assert found[0] is False
    with private.unpickled_trace(found[1], [5, x]) as (module, examples):
        assert examples[1] is x and module(5, x)[0].tolist() == [2] * 4
        assert torch._guards.detect_fake_mode().from_tensor(x).shape[0].node.expr == examples[0].node.expr


def test_is_intercepted_sees_modes_transforms_and_hooks_but_no_default_device():
    with torch.device("cpu"):
        assert len(private.function_modes()) == 1 and not private.is_intercepted()
    before = [ask(*args) for ask, *args in private.MODE_QUERIES]
    for context in (FlopCounterMode(display=False), torch.autograd.graph.save_on_cpu()):
        with context:
            assert private.is_intercepted()
            assert [ask(*args) for ask, *args in private.MODE_QUERIES] != before
    assert torch.func.vmap(lambda x: x * private.is_intercepted())(torch.ones(1)) == 1


def test_versions_hooks_and_holders_of_a_tensor():
    x = torch.ones(1, requires_grad=True)
    private.increment_versions((x,))
    with torch.inference_mode():
        assert (private.version_if_any(x), private.version_if_any(torch.ones(1))) == (1, None)
    x.register_hook(print), x.register_post_accumulate_grad_hook(print)
    assert all(getattr(x, name) for name in private.TENSOR_HOOKS)
    count_tensor, storage_of, pointer, count_storage = private.HOLDER_QUERIES
    before = count_tensor(x) + count_storage(getattr(storage_of(x), pointer))
    _view = x[:]
    assert count_tensor(x) + count_storage(getattr(storage_of(x), pointer)) > before


def test_sparse_parts_need_no_coalescing():
    x = torch.sparse_coo_tensor([[1, 1]], [2.0, 3], (3,), check_invariants=True)
    assert [part.tolist() for part in private.sparse_parts(x)] == [[[1, 1]], [2, 3]]


def test_enters_compiled_code_knows_the_wrapper(fresh_dynamo):
    assert private.enters_compiled_code(torch.compile(lambda x: x, backend="eager").__code__)
    assert private.is_op(torch.ops.aten.add) and not private.is_op(torch.add)


def test_programs_in_reads_what_torch_export_saved(tmp_path):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), tmp_path / "saved.pt2")
    with open(tmp_path / "saved.pt2", "rb") as file:
        assert private.programs_in(file)["model"].module()(-torch.ones(1)) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_before_recomputing_precedes_the_second_run(reentrant, monkeypatch):
    order, module = [], torch.utils.checkpoint
    monkeypatch.setattr(module._recomputation_hook, "__enter__", module._recomputation_hook.__enter__)
    monkeypatch.setattr(module.CheckpointFunction, "backward", module.CheckpointFunction.backward)
    private.before_recomputing(lambda: order.append("before"))
    x = torch.ones(2, requires_grad=True)
    checkpoint(
        lambda x: order.append("inside") or x * x, x, use_reentrant=reentrant, preserve_rng_state=False
    ).sum().backward()
    assert order == ["inside", "before", "inside"]


def test_global_forward_hooks_are_seen():
    modules = torch.nn.modules.module
    assert not private.has_global_forward_hooks()
    for register in modules.register_module_forward_hook, modules.register_module_forward_pre_hook:
        with register(lambda *_: None):
            assert private.has_global_forward_hooks()


def test_empty_strided_on_cpu_makes_an_ordinary_tensor():
    x = private.empty_strided_on_cpu((2, 3), (1, 2), torch.int16)
    assert (x.shape, x.stride(), x.dtype, x.is_cpu) == ((2, 3), (1, 2), torch.int16, True)
    assert x.untyped_storage().resizable()
    with torch.inference_mode():
        assert private.empty_strided_on_cpu((), (), torch.bool).is_inference()


@pytest.mark.parametrize("backend", ["wick", "eager"])
def test_only_other_backends_have_the_pregraph_event(backend, fresh_dynamo):
    torch.compile(torch.neg, backend="wick")(torch.ones(2))
    compiled = torch.compile(lambda x: x + 1, backend=backend)
    compiled(torch.ones(2))
    with torch.profiler.profile() as profile:
        compiled(torch.ones(2))
    assert any(event.name == "Pregraph bytecode" for event in profile.events()) == (backend == "eager")


def test_address_of_leaves_copy_on_write_alone():
    x = torch.zeros(8)
    expected = x[3:].data_ptr()
    assert private.make_copy_on_write(x)
    assert (private.address_of(x[3:]), private.is_copy_on_write(x)) == (expected, True)


def test_has_dispatch_mode():
    with private.watched(lambda op, args, kwargs: op(*args, **kwargs)):
        assert private.has_dispatch_mode()
    assert not private.has_dispatch_mode()


def test_cuda_kernel_settings_show_tf32():
    before = private.cuda_kernel_settings()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert private.cuda_kernel_settings() != before


def test_has_cuda_kernel():
    assert not private.has_cuda_kernel(torch.ops.aten.slice_scatter.default)
    assert private.has_cuda_kernel(torch.ops.aten.mm.default) == bool(torch.version.cuda)


def test_copy_each():
    targets = [torch.zeros(2), torch.zeros(1, dtype=torch.int64)]
    private.copy_each(targets, [torch.ones(2), torch.tensor([7])])
    assert [target.tolist() for target in targets] == [[1, 1], [7]]


def test_call_past_mode_shows_the_mode_only_the_calls_inside():
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            with self if function is torch.nn.functional.relu else contextlib.nullcontext():
                call = (
                    private.call_past_mode
                    if function is torch.nn.functional.relu
                    else lambda f, _, a, k: f(*a, **k)
                )
                return call(function, types, args, kwargs or {})

    seen, x = [], torch.ones(1)
    with Noting():
        torch.nn.functional.relu(x)
    assert seen == [torch.nn.functional.relu, torch.relu]
