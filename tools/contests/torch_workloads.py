"""The models of workloads.py in plain PyTorch, and its usual training loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from workloads import CLASSES, WORKLOADS


class Lambda(nn.Module):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.forward = function


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def make_model(name: str) -> nn.Module:
    vocabulary, channels_first = WORKLOADS[name].vocabulary, Lambda(lambda x: x.movedim(-1, 1))

    def mlp() -> list[nn.Module]:
        return [nn.Flatten(), nn.LazyLinear(256), nn.ReLU(), nn.LazyLinear(128), nn.ReLU()]

    def cnn() -> list[nn.Module]:
        blocks = [nn.Sequential(nn.LazyConv2d(filters, 3), nn.ReLU(True), nn.MaxPool2d(2)) for filters in (32, 64)]
        return [channels_first, *blocks, nn.Flatten(), nn.LazyLinear(128), nn.ReLU()]

    def resnet() -> list[nn.Module]:
        def normalised() -> nn.Module:
            return nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32))

        blocks = [nn.Sequential(Residual(normalised(), nn.ReLU(True), normalised()), nn.ReLU(True)) for _ in range(3)]
        return [channels_first, nn.LazyConv2d(32, 3, padding=1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()]

    def gru() -> list[nn.Module]:
        return [nn.Flatten(2), nn.GRU(28, 64, batch_first=True), Lambda(lambda outputs: outputs[1][0])]

    def transformer() -> list[nn.Module]:
        layers = [nn.TransformerEncoderLayer(128, 4, 256, activation="gelu", batch_first=True) for _ in range(2)]
        return [nn.Embedding(vocabulary, 128), *layers, Lambda(lambda x: x.mean(dim=1))]

    def recommender() -> list[nn.Module]:
        return [nn.Embedding(vocabulary, 32), nn.Flatten(), nn.LazyLinear(64), nn.ReLU()]

    def lstm() -> list[nn.Module]:
        return [nn.Embedding(vocabulary, 64), nn.LSTM(64, 128, batch_first=True), Lambda(lambda both: both[1][0][0])]

    def vgg() -> list[nn.Module]:
        def block(filters: int) -> nn.Module:
            pair = (nn.Sequential(nn.LazyConv2d(filters, 3, padding=1), nn.ReLU(True)) for _ in range(2))
            return nn.Sequential(*pair, nn.MaxPool2d(2), nn.Dropout(0.25))

        return [channels_first, block(32), block(64), nn.Flatten(), nn.LazyLinear(256), nn.ReLU(), nn.Dropout(0.5)]

    def mixer() -> list[nn.Module]:
        def mixed(width: int) -> nn.Module:
            return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

        swap, blocks = Lambda(lambda x: x.mT), []
        for _ in range(3):
            blocks += [Residual(nn.LayerNorm(96), swap, mixed(64), swap), Residual(nn.LayerNorm(96), mixed(96))]
        return [channels_first, nn.LazyConv2d(96, 4, 4), nn.Flatten(2), swap, *blocks, Lambda(lambda x: x.mean(dim=1))]

    def dlrm() -> list[nn.Module]:
        interactions = Lambda(lambda x: torch.cat([x.flatten(1), (x @ x.mT).flatten(1)], 1))
        top = nn.LazyLinear(256), nn.ReLU(), nn.LazyLinear(128), nn.ReLU()
        return [nn.Embedding(vocabulary, 16), interactions, *top]

    bodies = {each.__name__: each for each in (mlp, cnn, resnet, gru, transformer, recommender, lstm, vgg, mixer, dlrm)}
    model = nn.Sequential(*bodies[name](), nn.LazyLinear(CLASSES))
    model(torch.zeros(2, *WORKLOADS[name].shape, dtype=torch.int32 if vocabulary else torch.float32))
    return model.to(memory_format=torch.channels_last)


def trainer(name: str, x: Any, y: Any, group: tuple[str, int] | None) -> Callable[[], None]:
    """A function that trains for one epoch. With the `group`'s meeting place and rank, as one of two under DDP."""
    model, x, y = make_model(name), torch.from_numpy(x), torch.from_numpy(y).long()
    if group:
        torch.distributed.init_process_group("gloo", group[0], world_size=2, rank=group[1])
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def train() -> None:
        correct = 0
        for batch in torch.randperm(len(x)).split(WORKLOADS[name].batch):
            logits = model(x[batch])
            nn.functional.cross_entropy(logits, y[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
            correct += logits.argmax(dim=1).eq(y[batch]).sum()

    return train
