"""The models of `keras_models.py` as PyTorch's users write them, and their step under `torch.compile`."""

from collections.abc import Callable

import torch
from torch import nn

from replay import cases


def trainer(case: cases.Case, device: str) -> Callable[[int], None]:
    torch.compiler.reset()
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # XLA uses TF32 on a GPU
    torch.backends.cudnn.benchmark = True
    model = make(case).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), cases.LEARNING_RATE, eps=cases.EPSILON, fused=True)
    x, y = (torch.from_numpy(each).to(device) for each in case.batch(0))
    x, y = x.movedim(-1, 1) if x.ndim == 4 else x, y.long().flatten()

    @torch.compile
    def loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=case.is_bfloat16):
            return nn.functional.cross_entropy(model(x).flatten(0, -2), y)

    def repeat(steps: int) -> None:
        for _ in range(steps):
            loss(x, y).backward()
            optimizer.step()
            optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()

    return repeat


def make(case: cases.Case) -> nn.Module:
    return _resnet(case.sizes) if case.model == "resnet50" else _Transformer(case.sizes)


def _normalized(channels: int, filters: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, filters, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(filters))


def _resnet(sizes: cases.Sizes) -> nn.Module:
    stack, channels = [_normalized(3, sizes.width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], sizes.width
    for stage, blocks in enumerate(sizes.blocks):
        for block in range(blocks):
            stack.append(_Bottleneck(channels, sizes.width << stage, 2 if stage and not block else 1))
            channels = 4 * sizes.width << stage
    return nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, sizes.classes))


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        narrow = _normalized(channels, width, 1), nn.ReLU(), _normalized(width, width, 3, stride), nn.ReLU()
        self.branch = nn.Sequential(*narrow, _normalized(width, 4 * width, 1))
        self.shortcut = nn.Identity() if channels == 4 * width else _normalized(channels, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


class _Transformer(nn.Module):
    """The ViT if it has patches, and else the GPT."""

    def __init__(self, sizes: cases.Sizes) -> None:
        super().__init__()
        width, patch = sizes.width, sizes.patch
        self.is_vit = patch > 0
        self.embed = nn.Conv2d(3, width, patch, patch) if patch else nn.Embedding(sizes.classes, width)
        self.positions = nn.Parameter(
            0.05 * torch.randn((sizes.length // patch) ** 2 if patch else sizes.length, width)
        )
        blocks = (_Block(sizes, is_causal=not patch) for _ in range(sum(sizes.blocks)))
        self.body = nn.Sequential(nn.Dropout(sizes.dropout), *blocks, nn.LayerNorm(width))
        self.head = nn.Linear(width, sizes.classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.is_vit:
            return self.head(self.body(self.embed(x).flatten(2).mT + self.positions).mean(1))
        return self.head(self.body(self.embed(x) + self.positions))


class _Block(nn.Module):
    def __init__(self, sizes: cases.Sizes, is_causal: bool) -> None:
        super().__init__()
        width, drop = sizes.width, nn.Dropout(sizes.dropout)
        self.heads, self.rate, self.is_causal = sizes.heads, sizes.dropout, is_causal
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge = nn.Sequential(nn.Linear(width, width, bias=False), drop)
        hidden = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU()
        self.feed = nn.Sequential(*hidden, nn.Linear(4 * width, width), drop)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, None, self.rate, self.is_causal)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)
