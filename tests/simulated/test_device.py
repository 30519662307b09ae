"""The simulated device is like a GPU in the ways that the other tests rely on."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import simulated
from simulated import build

COSTS = {  # launches, waits
    "add": (lambda x: x + x, 1, 0),
    "clone": (torch.clone, 1, 0),
    "layer_norm": (lambda x: F.layer_norm(x, (4,)), 1, 0),
    "views": (lambda x: x.view(2, 8).T[1:].expand(3, 7, 2).detach().view(torch.int32), 0, 0),
    "empty": (torch.empty_like, 0, 0),
    "item": (lambda x: x[0, 0].item(), 0, 1),
    "to the host": (lambda x: x.cpu(), 0, 1),
    "to the host, not blocking": (lambda x: x.to("cpu", non_blocking=True), 1, 0),
    "synchronize": (lambda x: torch.sim.synchronize(), 0, 1),
    "equal": (lambda x: torch.equal(x, x), 1, 1),
    "nonzero": (torch.nonzero, 1, 1),
    "boolean index": (lambda x: x[x > 0], 3, 1),
    "integer index": (lambda x: x[x.long()], 2, 0),
    "to the other device": (lambda x: x.to("sim:1"), 1, 0),
    "wait_stream": (lambda x: torch.sim.current_stream().wait_stream(torch.sim.Stream()), 0, 0),
    "record_stream": (lambda x: x.record_stream(torch.sim.Stream()), 0, 0),
    "synchronize a stream": (lambda x: torch.sim.Stream().synchronize(), 0, 1),
    "synchronize an event": (lambda x: torch.sim.Stream().record_event().synchronize(), 0, 1),
}


@pytest.mark.counts
@pytest.mark.parametrize("name", COSTS)
def test_launches_and_waits(name):
    work, *expected = COSTS[name]
    x = torch.ones(4, 4, device="sim")
    launches, waits = simulated.launches(), simulated.waits()
    work(x)
    assert [simulated.launches() - launches, simulated.waits() - waits] == expected


@pytest.mark.counts
@pytest.mark.parametrize("name", COSTS)
def test_capture_refuses_just_what_waits(name):
    work, _, waits = COSTS[name]
    x = torch.ones(4, 4, device="sim")
    outcome = pytest.raises(RuntimeError, match="capturing") if waits else contextlib.nullcontext()
    with outcome, simulated.capturing():
        assert torch.sim.is_current_stream_capturing()
        work(x)
    assert not torch.sim.is_current_stream_capturing()


@pytest.mark.counts
def test_capture_reaches_backward():
    x = torch.ones((), device="sim", requires_grad=True)
    x.register_hook(lambda grad: grad * grad.item())
    with pytest.raises(RuntimeError, match="capturing"), simulated.capturing():
        x.sin().backward()


@pytest.fixture
def device(request):
    return request.config.getoption("device")


@pytest.mark.accelerator
def test_backward_has_its_own_thread(device):
    x, threads = torch.ones(2, device=device, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads and threading.get_ident() not in threads


@pytest.mark.accelerator
@pytest.mark.parametrize("preserved", [True, False])
def test_checkpoint_replays_the_devices_own_generator(device, preserved):
    x = torch.ones(256, device=device, requires_grad=True)
    on_cpu, on_device = torch.get_rng_state(), getattr(torch, device).get_rng_state()
    y = checkpoint(F.dropout, x, use_reentrant=False, preserve_rng_state=preserved)
    y.sum().backward()
    assert torch.equal(x.grad, y) == preserved
    assert torch.equal(torch.get_rng_state(), on_cpu)
    getattr(torch, device).set_rng_state(on_device)
    assert torch.equal(F.dropout(x), y)


@pytest.mark.accelerator
def test_autocast_follows_cudas_lists(device):
    x = torch.ones(4, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert ((x @ x).dtype, (x @ x).softmax(0).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.accelerator
def test_devices_do_not_mix(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, 2, device=device) @ torch.ones(2, 2)


@pytest.mark.counts
def test_the_numbers_are_the_cpus():
    def results(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(8, 2, 8, 0.0))
        model.to(device)(torch.randn(3, 2, 10).to(device)).sin().sum().backward()
        return [each.cpu() for each in (*model.buffers(), *(weight.grad for weight in model.parameters()))]

    torch.testing.assert_close(results("sim"), results("cpu"))


@pytest.mark.counts
def test_memory_is_counted():
    torch.sim.reset_peak_memory_stats()
    before = torch.sim.memory_allocated()
    torch.ones(1000, device="sim").cumsum(0)
    assert (torch.sim.max_memory_allocated() - before, torch.sim.memory_allocated()) == (8000, before)


@pytest.mark.counts
def test_each_thread_has_a_current_device():
    assert torch.sim.device_count() == 2
    with torch.sim.device(1), ThreadPoolExecutor(1) as other:
        assert (torch.sim.current_device(), torch.ones(1, device="sim").device.index) == (1, 1)
        assert torch.ones(1, device="sim:0").sin().device.index == 0
        assert other.submit(torch.sim.current_device).result() == 0
    assert torch.sim.current_device() == 0
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="sim:2")


@pytest.mark.counts
def test_the_two_devices_meet_only_by_copies():
    x = torch.ones(2, device="sim:0", requires_grad=True)
    y = x.to("sim:1") * 3
    for mix in (torch.add, torch.dot, lambda x, y: x * y[0], lambda x, y: x[y.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            mix(x, y)
    y.sum().backward()
    assert (y.device.index, x.grad.device.index, x.grad.tolist()) == (1, 0, [3, 3])


@pytest.mark.counts
def test_each_device_has_its_own_generator():
    torch.manual_seed(0)
    state = torch.sim.get_rng_state(1)
    first = torch.rand(8, device="sim:1").tolist()
    assert torch.rand(8, device="sim:0").tolist() == first
    torch.sim.set_rng_state(state, "sim:1")
    assert torch.rand(8, device="sim:0").tolist() != first
    assert torch.rand(8, device="sim:1").tolist() == first
    with torch.sim.device("sim:1"):
        torch.sim.manual_seed(7)
    assert [generator.initial_seed() for generator in torch.sim.default_generators] == [0, 7]


@pytest.mark.counts
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("home", "right"), [("sim:1", True), ("sim:0", False)])
def test_checkpoint_replays_only_the_generators_of_its_arguments(home, right, reentrant):
    x = torch.ones(256, device=home, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x.to("sim:1")), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad.cpu(), y.cpu()) == right


@pytest.mark.counts
@pytest.mark.parametrize("index", [0, 1])
def test_a_stream_block_sets_the_stream_and_its_device(index):
    side = torch.sim.Stream(index)
    with torch.sim.stream(side):
        with torch.sim.stream(side), torch.sim.stream(None):
            assert torch.sim.current_device() == index
        assert torch.sim.current_stream() == torch.accelerator.current_stream() == side
        assert torch.sim.current_stream(1 - index) == torch.sim.default_stream(1 - index)
    assert torch.sim.current_stream(index) == torch.sim.default_stream(index) != side
    assert torch.sim.current_device() == 0


def through_a_third_stream(side):
    third = torch.sim.Stream()
    third.wait_stream(side)
    torch.sim.current_stream().wait_stream(third)


WAYS_TO_WAIT = {
    "wait_stream": lambda side: torch.sim.current_stream().wait_stream(side),
    "event": lambda side: side.record_event().wait(),
    "a third stream": through_a_third_stream,
    "synchronize the stream": lambda side: side.synchronize(),
    "synchronize the device": lambda side: torch.sim.synchronize(),
}


@pytest.mark.counts
@pytest.mark.parametrize("name", WAYS_TO_WAIT)
def test_a_side_streams_results_are_garbage_until_waited_for(name):
    x, side = torch.ones(2, device="sim"), torch.sim.Stream()
    with torch.sim.stream(side):
        results = (x + x + x, x.long(), x > 0, F.dropout(x, 1e-9))
    torch.sim.synchronize(1)
    assert str([each.tolist() for each in results]) == "[[nan, nan], [-1, -1], [False, False], [nan, nan]]"
    early = results[0] + 1
    WAYS_TO_WAIT[name](side)
    assert [each.tolist() for each in results] == [[3, 3], [1, 1], [True, True], [1, 1]]
    assert early.isnan().all()


@pytest.mark.counts
def test_a_side_stream_sees_its_own_results():
    with torch.sim.stream(torch.sim.Stream()):
        x = torch.ones(2, device="sim")
        moved = (x + x).to("sim:1")
        assert (moved.tolist(), x.sum().item(), (x * 3).cpu().tolist()) == ([2, 2], 2, [3, 3])


@pytest.mark.counts
def test_a_wait_covers_earlier_writes_and_only_the_waiting_stream():
    x, side = torch.zeros(2, 3, device="sim"), torch.sim.Stream()
    with torch.sim.stream(side):
        x[:, 0].add_(1)
        event = side.record_event()
        x[:, 1].add_(2)
    event.wait()
    with torch.sim.stream(torch.sim.Stream()):
        assert str(x[1].tolist()) == "[nan, nan, 0.0]"
    assert str(x[1].tolist()) == "[1.0, nan, 0.0]"


@pytest.mark.counts
def test_backward_runs_on_the_forwards_stream_and_waits_by_events():
    x, side, streams = torch.ones(2, device="sim", requires_grad=True), torch.sim.Stream(), []
    y = x * 2
    with torch.sim.stream(side):
        z = y * 3
    z.grad_fn.register_hook(lambda *_: streams.append(torch.sim.current_stream()))
    torch.sim.current_stream().wait_stream(side)
    waits = simulated.waits()
    z.sum().backward()
    assert simulated.waits() == waits
    assert (streams, x.grad.tolist()) == ([side], [6, 6])


@pytest.mark.skipif(torch.__version__ < build.OLDEST_TORCH, reason="the version is refused first")
def test_without_a_compiler_it_is_unavailable(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(simulated.Unavailable, match=r"needs a C\+\+ compiler"):
        build.library()
