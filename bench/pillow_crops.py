"""torchvision's ImageNet transforms, written out in Pillow and torch, with no spare copies."""

from __future__ import annotations

import io
import math
import random
from typing import Any

import numpy as np
import torch
from PIL import Image

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MEAN, _STD = torch.tensor(MEAN)[:, None, None], torch.tensor(STD)[:, None, None]


def decode(file: str | bytes) -> Image.Image:
    image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)
    return image if image.mode == "RGB" else image.convert("RGB")


def random_resized_crop(
    image: Image.Image, size: int, least: float = 0.08, flip: float = 0.5
) -> Any:
    image = image.crop(_random_box(*image.size, least))
    image = image.resize((size, size), Image.Resampling.BILINEAR)
    if random.random() < flip:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return _normalised(image)


def center_crop(image: Image.Image, size: int, resize: int) -> Any:
    width, height = (side * resize // min(image.size) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return _normalised(image.crop((left, top, left + size, top + size)))


def _random_box(width: int, height: int, least: float) -> tuple[int, int, int, int]:
    for _ in range(10):
        area = width * height * random.uniform(least, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if w <= width and h <= height:
            x, y = random.randint(0, width - w), random.randint(0, height - h)
            return x, y, x + w, y + h
    return 0, 0, width, height


def _normalised(image: Image.Image) -> Any:
    planes = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
    return planes.float().div_(255).sub_(_MEAN).div_(_STD)
