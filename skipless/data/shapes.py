"""Generated pictures to calibrate on when there are no photos: overlapping shapes, known as dead leaves."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from skipless.data.listing import Listing

PIXELS_A_SHAPE = 12
CORNERS = 5
SMALLEST_RADIUS = 1.5


class Shapes(Listing):
    def __init__(self, count: int, size: tuple[int, int]) -> None:
        super().__init__(np.zeros(count, int))
        self.size = size

    def place(self, position: int) -> str:
        return f"generated image {position}"

    def open(self, position: int) -> Image.Image:
        """Radii follow a power law, as in photos. Each picture has a palette, a contrast and a blur of its own."""
        random, (height, width) = np.random.default_rng(position), self.size
        count = max(20, int(height * width / PIXELS_A_SHAPE * random.uniform(0.1, 1)))
        radii = np.minimum(SMALLEST_RADIUS / random.uniform(size=count) ** random.uniform(0.5, 0.9), max(self.size) / 2)
        angles = np.sort(random.uniform(0, 2 * np.pi, (count, CORNERS)))
        corners = np.stack([np.cos(angles), np.sin(angles)], 2) * radii[:, None, None]
        corners += random.uniform(size=(count, 1, 2)) * (width, height)
        palette = random.uniform(0, 255, (12, 1)) + random.normal(0, random.uniform(10, 60), (12, 3))
        colours = palette[random.integers(12, size=count)] + random.normal(0, random.uniform(5, 40), (count, 1))
        fills = list(map(tuple, colours.clip(0, 255).astype(int).tolist()))
        draw = ImageDraw.Draw(image := Image.new("RGB", (width, height), fills[-1]))
        for outline, fill in zip(corners.reshape(count, -1).tolist(), fills, strict=True):
            draw.polygon(outline, fill)
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 1.0)))
