"""Drawing of heatmaps and grids of image tiles for TensorBoard.

Every image has the size of a card, the frame in which TensorBoard's Time Series tab shows an image. The tab rescales an
image of any other size, which makes the text in the image illegible.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ...runtime.integers import ceil_div
from . import text_layout

CARD_WIDTH_PIXELS = 340
CARD_HEIGHT_PIXELS = 215
LINE_HEIGHT_PIXELS = 13
COLORBAR_HEIGHT_PIXELS = 18
MAX_HEATMAP_ROWS = 12
MAX_ROW_LABEL_WIDTH_PIXELS = 130
MIN_CELL_WIDTH_PIXELS = 20


class ImageTile(NamedTuple):
    image: Image.Image
    caption_lines: list[str]


class Heatmap(NamedTuple):
    """A matrix of coloured, annotated cells.

    `row_names` and `column_names` map class or feature indices to names. The index is shown if a name does not fit.
    """

    title: str
    row_names: Mapping[int, object]
    column_names: Mapping[int, object]
    colors: np.ndarray  # RGB, with shape (row_count, column_count, 3)
    annotations: list[list[list[str]]]  # for each cell, candidate strings; the first that fits in the cell is drawn


class CardCanvas:
    """An image with the size of a TensorBoard card, and the methods that draw on it."""

    def __init__(self) -> None:
        self.image = Image.new("RGB", (CARD_WIDTH_PIXELS, CARD_HEIGHT_PIXELS), "white")
        self._draw = ImageDraw.Draw(self.image)

    def draw_text(self, x: float, y: float, text: str, anchor: str = "mm", color: str = "black") -> None:
        self._draw.text((round(x), round(y)), text, color, text_layout.select_font(text), anchor=anchor)

    def draw_heatmap(self, heatmap: Heatmap, height: int = CARD_HEIGHT_PIXELS) -> None:
        self.draw_text(2, LINE_HEIGHT_PIXELS / 2, heatmap.title, anchor="lm")
        column_count = len(heatmap.column_names)
        max_label_width = min(MAX_ROW_LABEL_WIDTH_PIXELS, CARD_WIDTH_PIXELS - 6 - MIN_CELL_WIDTH_PIXELS * column_count)
        row_labels = text_layout.shorten_names(heatmap.row_names, max_label_width)
        left = 6 + int(max(map(text_layout.measure_text_width, row_labels.values())))
        cell_width = (CARD_WIDTH_PIXELS - left) // column_count
        column_labels = text_layout.shorten_names(heatmap.column_names, cell_width - 3)
        # `shorten_names` falls back to an index, such as "#3", for a name that it cannot shorten or render.
        has_index_labels = any(label.startswith("#") for label in column_labels.values())
        if heatmap.row_names == heatmap.column_names and has_index_labels:
            # Label every column by its index, and prefix each row label with its index to serve as the legend.
            column_labels = {index: f"#{index}" for index in column_labels}
            row_labels = text_layout.prefix_names_with_indices(heatmap.row_names, max_label_width)
            left = 6 + int(max(map(text_layout.measure_text_width, row_labels.values())))
            cell_width = (CARD_WIDTH_PIXELS - left) // column_count
        top = 2 * LINE_HEIGHT_PIXELS + 2
        cell_height = min(40, (height - top) // len(row_labels))
        for column_index, label in enumerate(column_labels.values()):
            self.draw_text(left + (column_index + 0.5) * cell_width, top - LINE_HEIGHT_PIXELS / 2, label)
        for row_index, label in enumerate(row_labels.values()):
            y = top + row_index * cell_height
            self.draw_text(left - 4, y + cell_height / 2, label, anchor="rm")
            for column_index, annotations in enumerate(heatmap.annotations[row_index]):
                x = left + column_index * cell_width
                box = (x, y, x + cell_width - 2, y + cell_height - 2)
                self._draw_cell(box, heatmap.colors[row_index, column_index], annotations)

    def _draw_cell(self, box: tuple[int, int, int, int], color: np.ndarray, annotations: list[str]) -> None:
        """Fill `box` with `color`, and draw the first of `annotations` that fits in it, if any does."""
        left, top, right, bottom = box
        self._draw.rectangle(box, tuple(color.tolist()))
        text = next((text for text in annotations if text_layout.measure_text_width(text) <= right - left + 1), "")
        is_dark = color @ [0.3, 0.6, 0.1] < 130  # approximate luminance, from 0 to 255
        self.draw_text((left + right + 1) / 2, (top + bottom + 1) / 2, text, color="white" if is_dark else "black")

    def draw_tiles(self, tiles: list[ImageTile], column_count: int, height: int = CARD_HEIGHT_PIXELS) -> None:
        column_width = CARD_WIDTH_PIXELS // column_count
        caption_height = LINE_HEIGHT_PIXELS * len(tiles[0].caption_lines) + 3
        tile_size = min(column_width - 4, height // ceil_div(len(tiles), column_count) - caption_height)
        for tile_index, tile in enumerate(tiles):
            row_index, column_index = divmod(tile_index, column_count)
            x = column_index * column_width
            y = row_index * (tile_size + caption_height)
            resized_image = tile.image.resize((tile_size, tile_size), Image.Resampling.BOX)
            self.image.paste(resized_image, (x + (column_width - tile_size) // 2, y))
            for line_index, text in enumerate(tile.caption_lines):
                self.draw_text(x + column_width / 2, y + tile_size + (line_index + 0.5) * LINE_HEIGHT_PIXELS, text)

    def draw_colorbar(self, limit: float) -> None:
        """Draw the diverging colour scale from -`limit` to `limit` along the bottom edge."""
        # The end labels say what a weight's sign means. With a negative weight (blue), a larger feature value lowers
        # the class's logit, so it is evidence "against" the class. With a positive weight (red), it is evidence "for".
        gradient = apply_diverging_colormap(np.linspace(-1, 1, 120))[None].repeat(9, axis=0)
        self.image.paste(Image.fromarray(gradient), (CARD_WIDTH_PIXELS // 2 - 60, CARD_HEIGHT_PIXELS - 12))
        self.draw_text(CARD_WIDTH_PIXELS / 2 - 64, CARD_HEIGHT_PIXELS - 8, f"against, {-limit:.2g}", anchor="rm")
        self.draw_text(CARD_WIDTH_PIXELS / 2 + 64, CARD_HEIGHT_PIXELS - 8, f"{limit:+.2g}, for", anchor="lm")


def apply_diverging_colormap(values: np.ndarray) -> np.ndarray:
    """Return RGB colours that are blue at −1, white at 0 and red at 1. They are quantised to keep the PNG small."""
    values = (values.clip(-1, 1) * 31).round() / 31
    red = 1 + values.clip(max=0)
    green = 1 - np.abs(values)
    blue = 1 - values.clip(min=0)
    return (255 * np.stack([red, green, blue], -1)).astype(np.uint8)


def apply_sequential_colormap(fractions: np.ndarray) -> np.ndarray:
    """Return RGB colours that are white at 0 and dark blue at 1."""
    return (255 - np.sqrt(fractions)[..., None] * [235, 175, 95]).astype(np.uint8)
