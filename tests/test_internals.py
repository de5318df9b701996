"""Each private part of torch that `parallel/internals/` uses still does what it relies on."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from shardwise.parallel import internals
from shardwise.parallel.internals import forward_hooks, fsdp, modules


def test_wrapper_attributes():
    inner = nn.Linear(1, 1)
    wrappers = torch.compile(inner, backend="eager"), checkpoint_wrapper(inner)
    assert (
        tuple(name for w in wrappers for name, _ in w.named_children())
        == internals.WRAPPER_ATTRIBUTES
    )


def test_a_grad_scaler_announces_itself():
    param = nn.Parameter(torch.ones(1))
    optimizer, scaler, seen = torch.optim.SGD([param]), torch.amp.GradScaler("cpu"), []
    setattr(optimizer, internals.HANDLES_GRAD_SCALER, True)
    optimizer.step = lambda: seen.append(hasattr(optimizer, "found_inf"))
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert seen == [True]


def test_after_backward_follows_callbacks_that_were_queued_later():
    order, value = [], torch.ones(1, requires_grad=True)
    doubled = value * 2
    doubled.register_hook(lambda _: internals.after_backward(lambda: order.append("ours")))
    engine = torch.autograd.Variable._execution_engine
    value.register_hook(lambda _: engine.queue_callback(lambda: order.append("ddp")))
    doubled.backward()
    assert order == ["ddp", "ours"]


def test_being_inside_a_forward_and_a_backward():
    seen, layer = [], nn.Linear(1, 1)

    def look(*_):
        seen.append((internals.running_calls(layer), internals.is_in_backward()))

    layer.register_forward_hook(look)
    layer.weight.register_hook(look)
    layer(torch.ones(1)).backward()
    look()
    assert seen == [(1, False), (0, True), (0, False)]


def test_write_count():
    tensor = torch.ones(1)
    before = internals.write_count(tensor)
    torch.autograd.graph.increment_version(tensor)
    assert internals.write_count(tensor) == before + 1


def check_sharded_internals():
    mesh = init_device_mesh("cpu", (2,))
    local = torch.full((2 - mesh.get_local_rank(), 2), mesh.get_local_rank())
    logical = internals.dtensor_in_place(local, mesh, [Shard(0)], torch.Size((3, 2)))
    assert logical.to_local().data_ptr() == local.data_ptr()
    assert logical.full_tensor().tolist() == [[0, 0], [0, 0], [1, 1]]

    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    for module in (model[1], model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    model.set_modules_to_forward_prefetch([model[1]])
    shards, events = list(model.parameters()), []
    assert list(map(id, fsdp.sharded_parameters(model))) == list(map(id, shards))
    fsdp.register_all_gather_pre_hook(model, lambda params: events.extend(map(id, params)))
    model[0].register_forward_hook(lambda *_: events.append("first layer"))
    model(torch.ones(2))
    assert events[:3] == [id(shards[0]), id(shards[1]), "first layer"]

    behind = fsdp.shards_behind_gathered(model)
    assert [id(behind[id(param)]) for param in model.parameters()] == list(map(id, shards))
    fsdp.reshard(model)
    assert list(map(id, model.parameters())) == list(map(id, shards))

    for original in (False, True):
        flat = FullyShardedDataParallel(
            nn.Linear(2, 2), device_id=torch.device("cpu"), use_orig_params=original
        )
        assert all(map(internals.is_flattened, flat.parameters()))
    assert not any(map(internals.is_flattened, shards))


def test_dtensor_and_fsdp(ranks):
    ranks(2, check_sharded_internals)


def check_what_fsdp_remembers():
    mesh = init_device_mesh("cpu", (2,))
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    children, params = internals.tables_of(model[0])
    assert (children, list(params)) == ({}, ["weight", "bias"])
    policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)
    fully_shard(model.requires_grad_(False), mesh=mesh, mp_policy=policy)
    (managed,) = fsdp.managed_parameters(model)
    assert managed.shard is params["weight"]
    assert (managed.shape, managed.gathered, managed.gathered_by) == ((2, 2), None, (model,))
    assert managed.places == [(model[0], "weight"), (model[1], "weight")]

    model.register_forward_hook(lambda _, __, output: output.clone())  # which needs an output
    with torch.no_grad(), forward_hooks.as_if_in_forward(model):
        assert fsdp.is_in_forward(model)
        assert params["weight"] is fsdp.managed_parameters(model)[0].gathered
    assert not fsdp.is_in_forward(model)

    fsdp.reshard(model)
    fsdp.refresh_gradient_dtypes(model.requires_grad_())
    model(torch.rand(2)).sum().backward()
    grad = managed.shard.grad.to_local()
    assert grad.equal(grad.bfloat16().float())


def test_what_fsdp_remembers(ranks):
    ranks(2, check_what_fsdp_remembers)


def test_a_custom_function_is_told_from_no_grad():
    seen = []

    class Watch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            seen.append(internals.is_in_custom_function())
            return value

    Watch.apply(torch.ones(1))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(internals.is_in_custom_function())
    assert seen == [True, False, False, False]


def test_forward_hooks_are_listed():
    module = nn.Identity()
    module.register_forward_pre_hook(repr)
    module.register_forward_hook(print)
    assert modules.output_hooks_of(module) == [print]
    assert modules.forward_hooks_of(module) == [repr, print]


def test_a_step_can_leave_out_its_hooks():
    param, seen = torch.ones(1, requires_grad=True), []
    param.grad = torch.ones(1)
    optimizer = torch.optim.SGD([param], lr=0.5)
    optimizer.register_step_post_hook(lambda *_: seen.append(param.item()))
    internals.step_without_hooks(optimizer)
    optimizer.step()
    assert seen == [0.0]
