"""The TensorBoard views of the weights: an image per class for image inputs, and otherwise a heatmap and a table."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from ...data.classes import Label
from . import image_grids, text_layout
from .image_grids import (
    CARD_HEIGHT_PIXELS,
    CARD_WIDTH_PIXELS,
    COLORBAR_HEIGHT_PIXELS,
    MAX_HEATMAP_ROWS,
    CardCanvas,
    Heatmap,
    ImageTile,
)

MAX_IMAGE_CLASSES = 21  # the maximum number of classes in the grid of weight images
MAX_HEATMAP_CLASSES = 8
MAX_TABLE_CLASSES = 20
MAX_TABLE_ROWS = 100
# In the weight images, the colour scale saturates at this quantile of the absolute weights. If it saturated at the
# maximum, a few outliers would make all other weights nearly white. The maximum is used only if the quantile is 0.
SATURATION_QUANTILE = 0.99


class FeatureInfo(NamedTuple):
    standard_deviations: np.ndarray  # of the features as they are scaled for the solver
    get_name: Callable[[int], str]  # takes a feature index


def render_weight_images(weight: Tensor, classes: list[Label], image_shape: list[int]) -> Image.Image:
    """Return a grid of images of the first `MAX_IMAGE_CLASSES` classes' weights, averaged over the channels."""
    height, width, *_ = image_shape
    shown_weight_rows = _to_finite_array(weight[:MAX_IMAGE_CLASSES])
    weight_images = shown_weight_rows.reshape(len(shown_weight_rows), height, width, -1).mean(3)
    magnitudes = np.abs(weight_images)
    color_limit = max(float(np.quantile(magnitudes, SATURATION_QUANTILE) or magnitudes.max()), 1e-30)
    column_count = 5 if len(weight_images) <= 15 else 7
    class_names = dict(enumerate(classes[:MAX_IMAGE_CLASSES]))
    captions = text_layout.shorten_names(class_names, CARD_WIDTH_PIXELS // column_count - 2)
    colors = image_grids.apply_diverging_colormap(weight_images / color_limit)
    tiles = [ImageTile(Image.fromarray(pixels), [caption]) for pixels, caption in zip(colors, captions.values())]
    canvas = CardCanvas()
    canvas.draw_tiles(tiles, column_count, height=CARD_HEIGHT_PIXELS - COLORBAR_HEIGHT_PIXELS)
    canvas.draw_colorbar(color_limit)
    return canvas.image


def render_weight_heatmap(weight: Tensor, classes: list[Label], feature_info: FeatureInfo) -> Image.Image:
    """Return a heatmap of the features with the largest effects on the first `MAX_HEATMAP_CLASSES` classes.

    An effect is a weight times its feature's standard deviation.
    """
    feature_indices, effects = _select_top_features(weight[:MAX_HEATMAP_CLASSES], feature_info, MAX_HEATMAP_ROWS)
    color_limit = max(float(np.abs(effects).max()), 1e-30)
    title = "change in logit for one standard deviation"
    if len(feature_indices) < weight.shape[1]:
        title += f"; top {len(feature_indices)} of {weight.shape[1]}"
    heatmap = Heatmap(
        title,
        row_names={index: feature_info.get_name(index) for index in feature_indices},
        column_names=dict(enumerate(classes[:MAX_HEATMAP_CLASSES])),
        colors=image_grids.apply_diverging_colormap(effects / color_limit),
        annotations=[[[f"{value:+.2f}", f"{value:+.1f}", f"{value:.0g}"] for value in row] for row in effects.tolist()],
    )
    canvas = CardCanvas()
    canvas.draw_heatmap(heatmap, height=CARD_HEIGHT_PIXELS - COLORBAR_HEIGHT_PIXELS)
    canvas.draw_colorbar(color_limit)
    return canvas.image


def build_weight_table(weight: Tensor, classes: list[Label], feature_info: FeatureInfo) -> list[list[str]]:
    """Return a table like `render_weight_heatmap`, with more features and classes, full names and a header row."""
    feature_indices, effects = _select_top_features(weight[:MAX_TABLE_CLASSES], feature_info, MAX_TABLE_ROWS)
    table = [["#", "feature", *map(str, classes[:MAX_TABLE_CLASSES])]]
    for index, row in zip(feature_indices, effects.tolist()):
        table.append([str(index), feature_info.get_name(index), *(f"{value:+.3g}" for value in row)])
    return table


def _select_top_features(
    weight: Tensor, feature_info: FeatureInfo, max_feature_count: int
) -> tuple[list[int], np.ndarray]:
    """Return the indices of the features with the largest absolute effects, and the effects of those features.

    An effect is a weight times its feature's standard deviation. The effects have shape (len(indices), class_count).
    """
    effects = _to_finite_array(weight).T * feature_info.standard_deviations[:, None]
    feature_indices = np.argsort(-np.abs(effects).max(1), kind="stable")[:max_feature_count]
    return feature_indices.tolist(), effects[feature_indices]


def _to_finite_array(weight: Tensor) -> np.ndarray:
    return weight.detach().cpu().nan_to_num(0, 0, 0).numpy()
