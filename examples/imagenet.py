"""Train and validate on a folder laid out like ImageNet: `python examples/imagenet.py ROOT`.

ROOT holds `train` and `val`, each with a folder of images for each class. The batches stay uint8
until they are on the device, which moves a quarter of the bytes of float32.

It needs feedline's `torch` and `images` extras.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import feedline
from feedline.datasets import ImageFolder
from feedline.images import CenterCrop, RandomResizedCrop


class Normalize(nn.Module):
    """Turns uint8 images into normalised floats, on whichever device the model is."""

    def __init__(self, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1))

    def forward(self, images):
        return (images - self.mean) / self.std


def small_network(classes):
    """Put your own model in its place."""
    layers = []
    for before, after in [(3, 32), (32, 64), (64, 128), (128, 256)]:
        layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, classes))


def train_epoch(model, loader, optimizer, schedule):
    model.train()
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    correct = sum((model(images).argmax(1) == labels).sum() for images, labels in loader)
    return float(correct / len(loader.dataset))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--size", type=int, default=224, help="the side of a crop")
    args = parser.parse_args()

    train = ImageFolder(args.root / "train", RandomResizedCrop(args.size, flip=0.5))
    val = ImageFolder(args.root / "val", CenterCrop(args.size, resize=args.size * 8 // 7))
    if train.classes != val.classes:
        parser.error("train and val must have the same class folders")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"batch_size": args.batch_size, "framework": "torch", "device": device}
    train_loader = feedline.DataLoader(train, shuffle=True, seed=0, progress=True, **options)
    val_loader = feedline.DataLoader(val, **options)

    torch.manual_seed(0)
    model = nn.Sequential(Normalize(), small_network(len(train.classes))).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    steps = args.epochs * len(train_loader)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=steps)
    for epoch in range(args.epochs):
        train_epoch(model, train_loader, optimizer, schedule)
        print(f"Epoch {epoch + 1}: validation accuracy {accuracy(model, val_loader):.1%}")
    print(train_loader.report())


if __name__ == "__main__":
    main()
