"""The simulated device is like a GPU in the ways that the other tests rely on."""

import threading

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
}


@pytest.mark.counts
@pytest.mark.parametrize("name", COSTS)
def test_launches_and_waits(name):
    work, *expected = COSTS[name]
    x = torch.ones(4, 4, device="sim")
    launches, waits = simulated.launches(), simulated.waits()
    work(x)
    assert [simulated.launches() - launches, simulated.waits() - waits] == expected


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


@pytest.mark.skipif(torch.__version__ < build.OLDEST_TORCH, reason="the version is refused first")
def test_without_a_compiler_it_is_unavailable(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(simulated.Unavailable, match=r"needs a C\+\+ compiler"):
        build.library()
