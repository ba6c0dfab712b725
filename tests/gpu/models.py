import torch
from torch import nn


class Net(nn.Module):
    """It gives most probes something to look at: a padding row, fused slices and a norm."""

    def __init__(self, bug=False):
        super().__init__()
        torch.manual_seed(0)
        self.bug = bug
        self.table = nn.Embedding(32, 16, padding_idx=0)
        self.qkv, self.norm, self.head = nn.Linear(16, 48), nn.LayerNorm(48), nn.Linear(48, 32)
        self.dropout = nn.Dropout(0.1)

    def forward(self, tokens):
        hidden = self.dropout(self.norm(self.qkv(self.table(tokens))))
        return self.head(hidden).float().square().mean()

    def optimizer(self, **settings):
        """With the bug, it lacks the head."""
        named = self.named_parameters()
        weights = [weight for name, weight in named if not (self.bug and "head" in name)]
        return torch.optim.AdamW(weights, 1e-2, **settings)


def tokens(device="cpu"):
    return torch.randint(32, (4, 8), device=device)


def train(model, optimizer, monitor, steps, device):
    for _ in range(steps):
        model(tokens(device)).backward()
        optimizer.step()
        model.zero_grad()  # a CUDA graph overwrites a gradient that no optimizer clears
        if monitor is not None:
            monitor.step()
