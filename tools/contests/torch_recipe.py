"""A plain PyTorch script with the model and the augmentation of the recipe's `--model=resnet18 --augment=strong`.

python torch_recipe.py FOLDER IMAGE_SIZE EPOCHS BATCH_SIZE PRECISION
"""

import random
import sys

import torch
import torchvision
from torchvision.transforms import v2


def main(folder: str, size: int, epochs: int, batch_size: int, precision: str) -> None:
    steps = [v2.RandomResizedCrop(size, scale=(0.35, 1)), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]
    steps += [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.45] * 3, [0.225] * 3)]
    data = torchvision.datasets.ImageFolder(folder, v2.Compose([*steps, v2.RandomErasing(0.25)]))
    batches = torch.utils.data.DataLoader(data, batch_size, shuffle=True, num_workers=1, persistent_workers=True)
    classes = len(data.classes)
    mix = v2.RandomChoice([v2.CutMix(num_classes=classes), v2.MixUp(num_classes=classes)])
    model = torchvision.models.resnet18(num_classes=classes).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05, fused=True)
    for epoch in range(epochs):
        print(f"Epoch {epoch + 1}/{epochs}", flush=True)
        for images, labels in batches:
            images, labels = mix(images, labels) if random.random() < 0.5 else (images, labels)
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "mixed_bfloat16"):
                logits = model(images.contiguous(memory_format=torch.channels_last))
            torch.nn.functional.cross_entropy(logits.float(), labels, label_smoothing=0.1).backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:5]), sys.argv[5])
