"""Parts of scripts that are right on stock PyTorch, though they write state in or around their regions.

A part supplies the middles of some blocks, and what the training loop does around them.
"""

import collections
import ctypes
import functools
import random
import signal
import threading
import time

import numpy
import torch
from torch import nn

from core.parts import WIDTH, batch

OVER_A_MEBIBYTE = 4200  # matrices of the blocks' width


class Middle(nn.Module):
    def __init__(self, part, index):
        super().__init__()
        self.part, self.index = part, index

    def forward(self, x):
        return self.part.forward(self, x)


class Part:
    modes = (False, True)  # the values of `use_reentrant` with which stock PyTorch is right
    depth = 2

    def __init__(self, on, **options):
        self.on = on
        vars(self).update(options)

    def middle(self, index):
        return Middle(self, index)

    def set_up(self, middles, x):
        """`x` is like a batch."""

    def before_forward(self, middles, step): ...
    def before_block(self, index): ...
    def after_block(self, index, x): ...
    def after_forward(self, middles, step): ...
    def after_backward(self, middles, step): ...

    def finish(self):
        """Return the numbers that the script would print."""
        return []


def kind(part, modes=None, **options):
    made = functools.partial(part, **options)
    made.modes = modes or part.modes
    return made


def noise(x, *shape):
    return x.new_empty(shape).normal_() / 3


class KeepsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight.T, None


class Plain(Part):
    depth = 48

    def forward(self, module, x):
        return x


class Staged(Part):
    """Frozen weights that pass through a few slots. Without checkpointing they all stay resident."""

    depth, count, size, refill, labelled, rotates, on_ctx = 3, 2, 1, "copy_", False, False, False

    def set_up(self, middles, x):
        self.host = [noise(x, self.size, WIDTH, WIDTH) for _ in middles]
        self.slots = [torch.zeros_like(self.host[0]) for _ in range(self.count)]
        self.holds, self.cursor = [None] * self.count, 0

    def fetch(self, index):
        if not self.on:
            return self.host[index]
        if self.labelled and index in self.holds:
            return self.slots[self.holds.index(index)]
        at = index % self.count
        if self.rotates:
            at = self.cursor = (self.cursor + 1) % self.count
        if self.refill == "copy_":
            self.slots[at].copy_(self.host[index])
        elif self.refill == "data.copy_":
            self.slots[at].data.copy_(self.host[index])
        elif self.refill == "data":
            self.slots[at].data = self.host[index].clone()
        else:
            self.slots[at] = self.host[index].clone()
        if self.labelled:
            self.holds[at] = index
        return self.slots[at]

    def forward(self, module, x):
        weight = self.fetch(module.index)[-1]
        return x + (KeepsWeight.apply(x, weight) if self.on_ctx else x @ weight)


class Prefetched(Staged):
    """Each block also fetches its neighbour, in the direction that the pass is going."""

    depth, labelled, steered_by, direction = 4, True, "flag", 1

    def forward(self, module, x):
        weight = self.fetch(module.index)[-1]
        direction = self.direction
        if self.steered_by == "grad mode":
            direction = -1 if torch.is_grad_enabled() else 1
        if 0 <= module.index + direction < self.depth:
            self.fetch(module.index + direction)
        return x + x @ weight

    def before_forward(self, middles, step):
        self.direction = 1

    def after_block(self, index, x):
        if self.steered_by == "hook":
            x.register_hook(lambda _: setattr(self, "direction", -1))

    def after_forward(self, middles, step):
        if self.steered_by == "flag":
            self.direction = -1


class Swapped(Part):
    """The loop loads a block's frozen weight and drops it again. A backward hook loads it once more."""

    depth, size, drop = 3, 1, "data"

    def set_up(self, middles, x):
        self.host = [noise(x, self.size, WIDTH, WIDTH) for _ in middles]
        for middle, weight in zip(middles, self.host, strict=True):
            middle.weight = nn.Parameter(weight.clone(), requires_grad=False)
        self.weights = [middle.weight for middle in middles]

    def before_block(self, index):
        for at, weight in enumerate(self.weights if self.on else []):
            if self.drop == "data":
                weight.data = self.host[at].clone() if at == index else weight.new_empty(0)
            else:
                weight.untyped_storage().resize_(self.host[at].nbytes * (at == index))
                if at == index:
                    weight.data.copy_(self.host[at])

    def after_block(self, index, x):
        x.register_hook(lambda _: self.before_block(index))

    def forward(self, module, x):
        return x + x @ module.weight[-1]


class Replayed(Part):
    """Routing that is chosen once, and read again by the recomputation."""

    by, replaying = "queues", False

    def set_up(self, middles, x):
        for middle in middles:
            middle.experts = nn.Parameter(noise(x, 4, WIDTH))
            middle.stash, middle.queue, middle.kept, middle.calls = None, collections.deque(), {}, 0
            middle.recorded, middle.cursors = [], [0, 0]

    def before_forward(self, middles, step):
        self.replaying = False
        for middle in middles:
            middle.recorded.append(torch.randint(4, (), device=middle.experts.device))
            middle.queues = [[middle.recorded[-1]], [middle.recorded[-1]]]

    def after_forward(self, middles, step):
        self.replaying = True

    def choose(self, module, x):
        if self.by == "queues":
            return module.queues[self.replaying].pop(0)
        if self.by == "cursors":
            module.cursors[self.replaying] += 1
            return module.recorded[module.cursors[self.replaying] - 1]
        if self.by == "parity":
            module.calls += 1
            if module.calls % 2 or not self.on:
                module.stash = module.recorded[-1] + 0
            return module.stash
        if self.by == "stash":
            if module.stash is None or not self.on:
                module.stash = module.recorded[-1] + 0
                return module.stash
            choice, module.stash = module.stash, None
            return choice
        if self.by == "dict":
            if "choice" in module.kept and self.on:
                return module.kept.pop("choice")
            return module.kept.setdefault("choice" if self.on else object(), module.recorded[-1] + 0)
        is_replay = torch.is_grad_enabled() if self.by == "grad mode" else self.replaying
        if is_replay and self.on:
            return module.queue.popleft()
        module.queue.append(module.recorded[-1] + 0)
        return module.queue[-1]

    def forward(self, module, x):
        return x * (1 + module.experts.index_select(0, self.choose(module, x).view(1)))


class DoubleBuffered(Part):
    """A counter's parity picks one of two workspaces."""

    def set_up(self, middles, x):
        self.spaces, self.turn = [x.new_zeros(WIDTH), x.new_zeros(WIDTH)], 0

    def forward(self, module, x):
        self.turn += 1
        return x * self.spaces[self.turn % 2].fill_(module.index + 0.5).clone()


class Lazy(Part):
    def middle(self, index):
        return nn.LazyLinear(WIDTH, device=batch().device)


class Initialised(Part):
    """The first batch, or the first after a reset, sets the weights."""

    flag, how, reset_at = "attribute", "actnorm", None

    def set_up(self, middles, x):
        for middle in middles:
            middle.shift, middle.gain = nn.Parameter(x.new_zeros(WIDTH)), nn.Parameter(x.new_ones(WIDTH))
            middle.register_buffer("codebook", x.new_zeros(3, WIDTH))
            if self.flag == "buffer":
                middle.register_buffer("ready", x.new_zeros(()))
            else:
                middle.ready = False

    def before_forward(self, middles, step):
        for middle in middles if step == self.reset_at else []:
            middle.ready = middle.ready * 0 if self.flag == "buffer" else False

    @torch.no_grad()
    def initialise(self, module, x):
        if self.how == "actnorm":
            module.shift.data.copy_(-x.mean(0))
            module.gain.data.copy_(1 / (x.std(0) + 0.1))
        elif self.how == "rescale":
            module.gain.div_(x.std())
        else:
            means = x[:3].clone()
            for _ in range(2):
                nearest = nn.functional.one_hot(torch.cdist(x, means).argmin(1), 3).to(x.dtype)
                means = nearest.T @ x / nearest.sum(0).clamp(min=1)[:, None]
            module.codebook.copy_(means)
        if self.flag == "buffer":
            module.ready.fill_(1)
        else:
            module.ready = True

    def forward(self, module, x):
        if not module.ready:
            self.initialise(module, x.detach())
        code = module.codebook[(x.detach() @ module.codebook.T).argmax(1)]
        return (x + module.shift + code) * module.gain


class Tabled(Part):
    """A table that is built on first use and kept."""

    by = "attribute"

    def set_up(self, middles, x):
        self.table, self.tables = None, collections.OrderedDict()
        self.cached = functools.lru_cache(maxsize=1)(lambda index: x.new_full((WIDTH,), 1.5 + index))
        for middle in middles:
            middle.gain = nn.Parameter(x.new_ones(WIDTH))

    def before_forward(self, middles, step):
        self.length = WIDTH + step

    def after_backward(self, middles, step):
        if self.by == "tensor":
            self.tables.clear()

    def look_up(self, module, x):
        if self.by == "lru_cache":
            return self.cached(module.index)
        if self.by == "tensor":
            if module.gain not in self.tables:
                self.tables[module.gain] = module.gain.detach().sign()
            return self.tables[module.gain]
        if self.by == "ordered dict":
            if module.index not in self.tables:
                self.tables[module.index] = x.new_full((WIDTH,), 1.5 + module.index)
            self.tables.move_to_end(module.index)
            if len(self.tables) > 2:
                self.tables.popitem(last=False)
            return self.tables[module.index]
        if self.table is None or (self.by == "growing" and len(self.table) < self.length):
            self.table = x.new_ones(self.length).cumsum(0).cos()
        return self.table[:WIDTH]

    def forward(self, module, x):
        return x * module.gain * self.look_up(module, x)


class Threaded(Part):
    """A thread that works all the time on something that the region can reach."""

    work, jitter = "random", False

    def set_up(self, middles, x):
        self.own, self.generator = random.Random(0), torch.Generator().manual_seed(0)
        self.metrics, self.history, self.served = {"gain": 1.5, "batches": 0}, [1.5], 0
        self.average = x.new_zeros(WIDTH)
        act, expect = self.task()
        stop, seen = threading.Event(), []

        def loop():
            while not stop.wait(0.0001):
                seen.append(act())

        def finish():
            stop.set()
            thread.join()
            return [seen == [expect() for _ in seen]]

        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        self.finish = finish

    def task(self):
        """What the thread does, and what that gives if nothing interferes."""
        if self.work == "random":
            twin = random.Random()
            twin.setstate(random.getstate())
            return random.random, twin.random
        if self.work == "numpy":
            twin = numpy.random.RandomState()
            twin.set_state(numpy.random.get_state())
            return numpy.random.rand, twin.rand
        if self.work == "own":
            return self.own.random, random.Random(0).random
        if self.work == "generator":
            draws = (self.generator, torch.Generator().manual_seed(0))
            return [lambda one=one: torch.rand((), generator=one, device="cpu").item() for one in draws]
        return getattr(self, f"count_in_{self.work}"), iter(range(1, 1 << 30)).__next__

    def count_in_dict(self):
        self.metrics["batches"] += 1
        return self.metrics["batches"]

    def count_in_keys(self):
        self.metrics[len(self.metrics)] = 0.0
        return len(self.metrics) - 2

    def count_in_list(self):
        self.history.append(0.0)
        return len(self.history) - 1

    def count_in_attribute(self):
        self.served += 1
        return self.served

    def count_in_tensor(self):
        return self.average.add_(1)[0].item()

    def forward(self, module, x):
        time.sleep(0.0003)  # as a kernel would, it lets the thread run
        if self.jitter:  # never, but the region's code names them all
            x = x + random.random() + numpy.random.rand() + self.own.random() + self.served + self.average
            x = x + torch.rand((), generator=self.generator)
        return x * self.metrics["gain"] * self.history[0]


class Signalled(Part):
    """A handler writes to a dict that the region reads."""

    by = "stop flag"

    def set_up(self, middles, x):
        self.status = {"gain": 1.5, "stop": False, "ticks": 0}
        self.due, sent = ctypes.c_bool(), ctypes.c_int()  # the outside world, which nothing can rewind
        number = signal.SIGPROF if self.by == "timer" else signal.SIGUSR1

        def handler(*_):
            self.status["stop"] = True
            if self.by in ("timer", "counter"):
                self.status["ticks"] += 1
                sent.value += 1

        def finish():
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(number, earlier)
            return [self.status["stop"] or self.by == "timer", self.status["ticks"] == sent.value]

        earlier, self.finish = signal.signal(number, handler), finish
        if self.by == "timer":
            signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)

    def before_forward(self, middles, step):
        self.due.value = self.by == "counter" or (self.by == "in forward" and step == 3)

    def after_forward(self, middles, step):
        self.due.value = self.by == "counter" or (self.by == "stop flag" and step == 3)

    def forward(self, module, x):
        if self.due.value:
            self.due.value = False
            signal.raise_signal(signal.SIGUSR1)
        return x * self.status["gain"]


class Taught(Part):
    """A teacher that the region can reach, and never reads, moves between the passes."""

    size, by = 1, "lerp_"

    def set_up(self, middles, x):
        for middle in middles:
            middle.teacher = nn.Parameter(noise(x, self.size, WIDTH, WIDTH), requires_grad=False)
        self.teachers = [middle.teacher for middle in middles]

    def after_forward(self, middles, step):
        for teacher in self.teachers if step >= 2 else []:
            if self.by == "data":
                teacher.data = teacher.data * 0.9
            else:
                teacher.mul_(0.9)

    def forward(self, module, x):
        return x.sin()

    def finish(self):
        return [teacher.sum().item() for teacher in self.teachers]


class Differentiating(Part):
    by = "autograd.grad"

    def forward(self, module, x):
        if self.by == "func.grad":
            return x - 0.1 * torch.func.grad(lambda z: z.sin().square().sum())(x)
        if self.by == "func.jvp":
            return x + torch.func.jvp(torch.sin, (x,), (torch.ones_like(x),))[1]
        if self.by == "vmap":
            return torch.func.vmap(lambda row: row * row.sum().cos())(x)
        guess = x.detach()
        for _ in range(9):
            with torch.enable_grad():
                guess = guess.detach().requires_grad_()
                energy = guess.sin().square().sum()
                if self.by == "backward":
                    energy.backward()
                guess = guess - 0.1 * (
                    guess.grad if self.by == "backward" else torch.autograd.grad(energy, guess)[0]
                )
        return x * guess.detach()


class KeepsMask(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = x > 0
        return x * ctx.mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.mask


class Masked(Part):
    def forward(self, module, x):
        return KeepsMask.apply(x)


class Counted(Part):
    """As an engine does: count up in each pass that has grad, and down in its backward."""

    modes = (True,)

    def set_up(self, middles, x):
        self.pending, self.left = [0] * len(middles), []

    def forward(self, module, x):
        if self.replaying:
            self.pending[module.index] += 1
            x.register_hook(functools.partial(self.release, module.index))
        return x.sin()

    def release(self, index, _):
        self.pending[index] -= 1

    def before_forward(self, middles, step):
        self.replaying = False

    def after_forward(self, middles, step):
        self.replaying = True

    def after_backward(self, middles, step):
        self.left += self.pending

    def finish(self):
        return self.left


SIZES = {"small": 1, "large": OVER_A_MEBIBYTE}
LAYOUTS = {
    "one slot": {"count": 1},
    "labelled slots": {"labelled": True},
    "ring": {"rotates": True},
    "labelled ring": {"rotates": True, "labelled": True},
}
STAGING = {
    f"{layout}, {size}, {refill}": kind(Staged, size=SIZES[size], refill=refill, **options)
    for layout, options in LAYOUTS.items()
    for size in SIZES
    for refill in ("copy_", "data.copy_", "data", "rebinding")
    if layout == "labelled ring" or refill == "copy_" or (layout, size) == ("ring", "large")
}
SWAPPING = {
    **{
        f"prefetch by {by}, {size}, {refill}": kind(
            Prefetched, (True,) if by == "grad mode" else None, steered_by=by, size=SIZES[size], refill=refill
        )
        for by in ("flag", "hook", "grad mode")
        for size in SIZES
        for refill in ("copy_", "data")
        if by == "flag" or refill == "copy_"
    },
    **{
        f"swap by {drop}, {size}": kind(Swapped, drop=drop, size=SIZES[size])
        for drop in ("data", "resize_")
        for size in SIZES
    },
}
ON_CTX = {
    "mask on ctx": kind(Masked),
    **{f"slot on ctx, {size}": kind(Staged, on_ctx=True, size=SIZES[size]) for size in SIZES},
    "labelled slot on ctx": kind(Staged, on_ctx=True, labelled=True),
    "ring on ctx": kind(Staged, (True,), on_ctx=True, rotates=True),
    "rebound slot on ctx": kind(Staged, on_ctx=True, refill="rebinding"),
}
REPLAY = {
    **{
        f"replay by {by}": kind(Replayed, by=by)
        for by in ("queues", "cursors", "parity", "stash", "dict", "deque")
    },
    "replay by grad mode": kind(Replayed, (True,), by="grad mode"),
    "double buffer": kind(DoubleBuffered),
    "engine's counter": kind(Counted),
}
FIRST_USE = {
    "lazy module": kind(Lazy, (True,)),
    **{
        f"{how}, {flag}{', reset' * bool(at)}": kind(Initialised, how=how, flag=flag, reset_at=at)
        for how in ("actnorm", "rescale", "k-means")
        for flag in ("attribute", "buffer")
        for at in (None, 3)
        if at or how == "actnorm"
    },
    **{f"table by {by}": kind(Tabled, by=by) for by in ("attribute", "growing", "tensor", "lru_cache")},
    "table by ordered dict": kind(Tabled, by="ordered dict", depth=4),
}
OTHER_WRITERS = {
    **{
        f"thread, {work}": kind(Threaded, work=work)
        for work in ("random", "numpy", "own", "generator", "dict", "keys", "list", "attribute", "tensor")
    },
    **{f"signal, {by}": kind(Signalled, by=by) for by in ("stop flag", "in forward", "counter", "timer")},
    **{
        f"teacher by {by}, {size}": kind(Taught, by=by, size=SIZES[size])
        for by in ("mul_", "data")
        for size in SIZES
    },
}
INNER_AUTOGRAD = {
    **{
        f"inner {by}": kind(Differentiating, by=by)
        for by in ("autograd.grad", "backward", "vmap", "func.jvp")
    },
    "inner func.grad": kind(Differentiating, (True,), by="func.grad"),
}
if torch.__version__ < "2.4":  # It refuses every transform under a checkpoint's hooks.
    INNER_AUTOGRAD = {
        name: one for name, one in INNER_AUTOGRAD.items() if "func" not in name and "vmap" not in name
    }
KINDS = STAGING | SWAPPING | ON_CTX | REPLAY | FIRST_USE | OTHER_WRITERS | INNER_AUTOGRAD
PADDING = {"plain blocks": kind(Plain)}


def cases(kinds):
    """Pairs of a name and `use_reentrant`."""
    return [(name, reentrant) for name, made in kinds.items() for reentrant in made.modes]


def alternating(kinds):
    """One case for each kind, for families whose members differ too little to need both modes."""
    return [(name, made.modes[at % len(made.modes)]) for at, (name, made) in enumerate(kinds.items())]
