import torch
from torch import nn
from torch.nn import functional

from tuner._programs.autotuning import record


class Conv1D(nn.Module):
    """Keeps its weight [K, N], as GPT-2's layers do."""

    def __init__(self, nf, nx):
        super().__init__()
        self.nf, self.weight, self.bias = nf, nn.Parameter(torch.randn(nx, nf) / nx**0.5), nn.Parameter(torch.randn(nf))

    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, 1), self.weight).view(*x.shape[:2], self.nf)


class EveryProduct(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(64, 128), Conv1D(64, 128)
        self.weight = nn.Parameter(torch.randn(64, 64) / 8)
        self.attention = nn.MultiheadAttention(64, 2, batch_first=True)

    def forward(self, x):
        x = self.conv(self.linear(x).tanh())
        x = functional.linear(x, self.weight).tanh() @ self.weight
        x = torch.bmm(torch.bmm(x, x.mT).softmax(-1), x)
        return self.attention(x, x, x, need_weights=False)[0]


def mlp(device):
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 32, bias=False))
    return model.to(device, torch.bfloat16)


def randn(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def outputs_and_gradients(model, x):
    y = model(x := x.detach().requires_grad_())
    return [y, *torch.autograd.grad(y.float().square().sum(), [x, *model.parameters()])]


def products(model, step):
    return record(model, step).gpu_counts


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert (a.float() - b.float()).norm() <= 0.05 * b.float().norm()
