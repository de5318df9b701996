"""Bad options, bad gradients, failing workers, exit and Ctrl-C."""

import copy
import math
import signal

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.optim.adamw import AdamWRule
from shardwise.schedule.transfer.staging import Staging
from support.models import tokens
from support.processes import finish, start_python
from support.training import assert_identical, build, train

MODEL = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lr": -1.0}, "lr must be"),
        ({"lr": "1e-5"}, "lr must be"),
        ({"eps": math.nan}, "eps must be"),
        ({"betas": (0.9, 1.0)}, r"betas\[1\]"),
        ({"betas": 0.9}, "betas must be a pair"),
        ({"amsgrad": True}, "no option 'amsgrad'"),
        ({"storage": "cpu"}, "storage must be a Storage"),
        ({"max_grad_norm": 0}, "max_grad_norm must be"),
        ({"overlap": True}, "overlap must be"),
        ({"overlap": "forward"}, "overlap='forward' needs model="),
        ({"offload_grads": True}, "offload_grads=True needs model="),
        ({"model": "gpt2"}, "model must be"),
        ({"grad_dtype": torch.float32}, "set offload_grads"),
        ({"grad_dtype": torch.int8, "offload_grads": True, "model": MODEL}, "grad_dtype must be"),
        ({"overlap": "backward", "max_grad_norm": 1.0, "model": MODEL}, "cannot be combined"),
    ],
)
def test_bad_options(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        sw.AdamW(MODEL.parameters(), **keywords)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("option", ["lr", "max_grad_norm", "maximize"])
def test_bad_options_in_a_group(option):
    with pytest.raises(ValueError, match=option):
        sw.AdamW([{"params": MODEL.parameters(), option: -1}])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([nn.Parameter(torch.ones(2).double())], "parameter 0 of group 0 is torch.float64"),
        ([("w", nn.Parameter(torch.ones(2, device="meta")))], "w is on the meta device"),
        ([MODEL.weight, MODEL.weight], "updated twice"),
        ([MODEL.weight, nn.Parameter(MODEL.weight.data)], "updated twice"),
    ],
)
def test_bad_parameters(params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sw.AdamW(params).step()


def test_state_that_cannot_fit_is_refused_before_it_is_allocated():
    huge = nn.Parameter(torch.zeros(1).expand(2**20, 2**25))
    with pytest.raises(MemoryError, match=r"needs 256.0 TiB of host memory, but only .* available"):
        sw.AdamW([huge], storage=sw.Storage("cpu")).step()


@pytest.mark.parametrize("keywords", [{}, {"overlap": "backward"}, {"offload_grads": True}])
def test_sparse_gradients_are_refused_by_name(keywords):
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True))
    optimizer = sw.AdamW(model.parameters(), model=model, **keywords)
    before = model[0].weight.clone()
    with pytest.raises(RuntimeError, match=r"0\.weight has a sparse gradient"):
        optimizer.step(lambda: model(torch.tensor([1])).sum().backward())
    assert torch.equal(model.state_dict()["0.weight"], before)


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("keywords", [{}, {"overlap": "forward", "offload_grads": True}])
def test_a_norm_that_is_not_finite_skips_the_step(device, keywords, value):
    model, optimizer = build(torch.bfloat16, device, max_grad_norm=1.0, **keywords)
    train(model, optimizer, range(1))
    with model.blocks[0].experts.register_hook(lambda grad: grad * value):
        model(tokens(1, device=device)).backward()
    before = sw.full_state_dict(model, optimizer)
    with pytest.warns(RuntimeWarning, match="step was skipped") as caught:
        optimizer.step()
    assert caught[0].filename == __file__
    assert not optimizer.grad_norm.isfinite()
    assert_identical(sw.full_state_dict(model, optimizer), before)
    model.zero_grad()
    assert math.isfinite(train(model, optimizer, range(2, 4))[-1])
    assert optimizer.state[model.embed.weight]["step"] == 3


@pytest.mark.parametrize("offload_grads", [False, True])
def test_in_backward_a_gradient_that_is_not_finite_leaves_only_its_tensor(device, offload_grads):
    keywords = {"overlap": "backward", "offload_grads": offload_grads}
    model, optimizer = build(torch.bfloat16, device, storage=sw.Storage("cpu"), **keywords)
    plain_model, plain = build(torch.bfloat16, device)

    def spoil_the_last_piece(grad):
        grad = grad.clone()
        grad[-1, -1] = math.nan
        return grad

    with model.blocks[0].tall.weight.register_hook(spoil_the_last_piece):
        model(tokens(0, device=device)).backward()
    with pytest.warns(RuntimeWarning, match=r"blocks\.0\.tall\.weight is not finite"):
        optimizer.step()
    plain_model(tokens(0, device=device)).backward()
    plain_model.blocks[0].tall.weight.grad = None
    plain.step()
    assert_identical(sw.full_state_dict(model, optimizer), sw.full_state_dict(plain_model, plain))


NEXT_CALLS = {
    "forward": lambda model, _: model(tokens(0)),
    "synchronize": lambda _, optimizer: optimizer.synchronize(),
    "model state": lambda model, _: model.state_dict(),
    "optimizer state": lambda _, optimizer: optimizer.state_dict(),
}


@pytest.mark.parametrize("call", NEXT_CALLS)
@pytest.mark.parametrize(
    "stage", [(Staging, "upload"), (AdamWRule, "apply"), (Staging, "tensors")], ids=lambda s: s[1]
)
def test_a_failure_on_a_worker_is_raised_until_a_checkpoint_is_loaded(slow_streams, stage, call):
    model, optimizer = pair = build(storage=sw.Storage("cpu"), overlap="forward")
    train(*pair, range(1))
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])

    def fail(*_):
        raise OSError("the link fell off")

    def step_then_call():
        train(*pair, range(1, 2))
        NEXT_CALLS[call](*pair)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*stage, fail)
        with pytest.raises(RuntimeError, match="the link fell off"):
            step_then_call()
    with pytest.raises(RuntimeError, match="half updated"):
        optimizer.step()

    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    plain = build()
    assert train(*pair, range(1, 4)) == train(*plain, range(4))[1:]


SCRIPT = """
    import signal, sys, time, torch, shardwise as sw
    from shardwise.optim.adamw import AdamWRule

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    model = torch.nn.Linear(1000, 1000)
    optimizer = sw.AdamW(model.parameters(), model=model, overlap=sys.argv[1] or None)
    apply = AdamWRule.apply

    def slow_apply(rule, chunk):
        time.sleep(0.5)
        print("updating", flush=True)
        time.sleep(0.5)
        assert sys.argv[2] != "fail", "the link fell off"
        apply(rule, chunk)
        print("updated", flush=True)

    AdamWRule.apply = slow_apply
    model(torch.ones(1000)).sum().backward()
    try:
        optimizer.step()
    finally:
        print("left the step", flush=True)
"""


def test_exit_finishes_pending_work():
    assert finish(start_python(SCRIPT, "forward", "")) == (
        0,
        "left the step\nupdating\nupdated\n",
        "",
    )


def test_a_failure_that_no_call_has_raised_is_shown_at_exit():
    assert "the link fell off" in finish(start_python(SCRIPT, "forward", "fail"))[2]


def test_ctrl_c_during_a_step_finishes_that_step_and_leaves():
    process = start_python(SCRIPT, "", "")
    assert process.stdout.readline() == "updating\n"
    process.send_signal(signal.SIGINT)
    status, output, errors = finish(process)
    assert output == "updated\nleft the step\n"
    assert status != 0
    assert errors.endswith("KeyboardInterrupt\n")


def test_a_forked_child_gets_an_error_and_not_a_hang():
    code = """
        import os, torch, shardwise as sw
        param = torch.nn.Parameter(torch.ones(2))
        param.grad, optimizer = torch.ones(2), sw.AdamW([param])
        optimizer.step()
        os.wait() if os.fork() else optimizer.step()
    """
    assert "did not survive a fork" in finish(start_python(code))[2]
