import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 4)
        self.scale = 1.0

    def forward(self, x):
        return (self.up(x) * self.scale).tanh()


torch.manual_seed(0)
block = Block()
optimizer = torch.optim.SGD(block.parameters(), lr=0.1)
for _ in range(3):
    loss = checkpoint(block, torch.ones(2, 4), use_reentrant=False).sum()
    block.scale += 0.5
    loss.backward()
    optimizer.step()
