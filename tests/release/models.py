"""The models of the released plans. A released pickle names `Switchable` and this module."""

from types import SimpleNamespace

from torch import nn


def build():
    def block():
        layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 8)
        return nn.Sequential(*layers)

    return nn.Sequential(block(), block(), block())


class Switchable(nn.Module):
    """It has a config, a cache and a checkpointing switch as transformers' models do, so a plan adds all its parts."""

    def __init__(self):
        super().__init__()
        self.config, self.blocks = SimpleNamespace(), build()

    def _set_gradient_checkpointing(self, enable=True):
        raise AssertionError("a plan keeps this off")

    def forward(self, x, use_cache=False):
        assert not use_cache
        return self.blocks(x)
