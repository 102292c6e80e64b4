"""Makes pictures that cost a decoder what photographs do: shapes, texture and sensor noise.

python -m benchmarks.photos FOLDER COUNT
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

# Width and height, as they are common in ImageNet and COCO.
SIZES = [(500, 375), (640, 480), (375, 500), (500, 333), (640, 427), (800, 600)]


def photo(seed: int) -> Image.Image:
    rng = np.random.default_rng(seed)
    size = SIZES[seed % len(SIZES)]

    def clouds(cells: int) -> Image.Image:
        levels = rng.integers(0, 256, (cells, cells, 3), np.uint8)
        return Image.fromarray(levels).resize(size, Image.Resampling.BICUBIC)

    image = clouds(4)
    draw = ImageDraw.Draw(image)
    for _ in range(25):
        x, y = rng.integers(0, size)
        width, height = rng.integers(10, 200, 2)
        shape = draw.ellipse if rng.random() < 0.6 else draw.rectangle
        shape([x - width, y - height, x + width, y + height], tuple(rng.integers(0, 256, 3)))
    image = Image.blend(image.filter(ImageFilter.BoxBlur(1)), clouds(90), 0.2)
    grain = Image.fromarray(rng.integers(0, 256, size[::-1], np.uint8)).convert("RGB")
    return Image.blend(image, grain, 0.08)


def main(folder: str, count: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for seed in range(int(count)):
        path = Path(folder, f"{seed:05}.jpg")
        if not path.exists():
            photo(seed).save(path.with_suffix(".partial"), "JPEG", quality=90)
            path.with_suffix(".partial").rename(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
