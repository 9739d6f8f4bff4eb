"""The TensorBoard images and tables of a run's results. Of many classes, only those with the most errors are shown."""

from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from ...data.classes import Label
from ...data.dataset import Dataset
from ...data.images.reader import open_image
from ..callbacks import ScoredSplit
from . import image_grids, text_layout
from .event_writer import EventWriter
from .image_grids import CARD_WIDTH_PIXELS, MAX_HEATMAP_ROWS, CardCanvas, Heatmap, ImageTile

MAX_CONFUSION_TABLE_CLASSES = 30
MAX_ACCURACY_TABLE_ROWS = 100
MAX_MISTAKE_TABLE_ROWS = 20
MAX_MISTAKE_TILES = 10
TILE_COLUMN_COUNT = 5


def log_results(writer: EventWriter, split: ScoredSplit, classes: list[Label], step: int) -> None:
    """Log the confusion matrix, the per-class accuracy and the most confident mistakes on `split`."""
    labels = split.scores.labels.numpy()
    predictions = split.scores.prediction.numpy()
    writer.add_image(f"confusion_matrix/{split.name}", _render_confusion_matrix(labels, predictions, classes), step)
    writer.add_table(f"confusion_matrix/{split.name}", _build_confusion_table(labels, predictions, classes), step)
    writer.add_table(f"per_class_accuracy/{split.name}", _build_accuracy_table(labels, predictions, classes), step)
    _log_confident_mistakes(writer, split, classes, step)


def _build_accuracy_table(labels: np.ndarray, predictions: np.ndarray, classes: list[Label]) -> list[list[str]]:
    row_counts = np.bincount(labels, minlength=len(classes))
    error_rates = np.bincount(labels[labels != predictions], minlength=len(classes)) / np.maximum(row_counts, 1)
    class_indices = [k for k in np.argsort(-error_rates, kind="stable") if row_counts[k]]
    table = [["#", "class, worst first", "rows", "accuracy"]]
    for k in class_indices[:MAX_ACCURACY_TABLE_ROWS]:
        table.append([str(k), str(classes[k]), str(row_counts[k]), f"{1 - error_rates[k]:.1%}"])
    return table


def _log_confident_mistakes(writer: EventWriter, split: ScoredSplit, classes: list[Label], step: int) -> None:
    labels = split.scores.labels.numpy()
    predictions = split.scores.prediction.numpy()
    confidence = split.scores.confidence.numpy()
    mistake_indices = np.flatnonzero(labels != predictions)
    shown_indices = mistake_indices[np.argsort(-confidence[mistake_indices], kind="stable")][:MAX_MISTAKE_TABLE_ROWS]
    class_names = {k: classes[k] for k in [*labels[shown_indices].tolist(), *predictions[shown_indices].tolist()]}
    # A tile's caption shows the prediction as "as <name>", so the name must leave space for that prefix.
    max_name_width = CARD_WIDTH_PIXELS // TILE_COLUMN_COUNT - text_layout.measure_text_width("as  ")
    short_names = text_layout.shorten_names(class_names, max_name_width)
    table = [["input", "label", "prediction", "probability"]]
    tiles: list[ImageTile] = []
    for index in shown_indices:
        row_index = split.row_indices[index]
        label = labels[index]
        prediction = predictions[index]
        probability = f"{confidence[index]:.1%}"
        table.append([split.data.get_row_name(row_index), str(classes[label]), str(classes[prediction]), probability])
        image = _load_row_image(split.data, row_index) if len(tiles) < MAX_MISTAKE_TILES else None
        if image is not None:
            tiles.append(ImageTile(image, [short_names[label], f"as {short_names[prediction]}", probability]))
    writer.add_table(f"confident_mistakes/{split.name}", table, step)
    if tiles:
        canvas = CardCanvas()
        canvas.draw_tiles(tiles, TILE_COLUMN_COUNT)
        writer.add_image(f"confident_mistakes/{split.name}_images", canvas.image, step)


def _load_row_image(data: Dataset, row_index: int) -> Image.Image | None:
    """Return the image that a row came from, or None if `data` has neither 8-bit pixels nor image files."""
    if data.recipe.image_shape and data.x.dtype == np.uint8:
        return Image.fromarray(data.x[row_index].reshape(data.recipe.image_shape))
    if data.image_paths:
        # `levels` holds the pixel values that map to black and to white, in images that are not 8-bit.
        return open_image(Path(data.image_paths[row_index]), data.recipe.levels)
    return None


def _select_confused_classes(
    labels: np.ndarray, predictions: np.ndarray, class_count: int, max_class_count: int
) -> list[int]:
    """Return up to `max_class_count` class indices, in ascending order.

    The classes in the most frequent incorrect (label, prediction) pairs are selected first, then the lowest indices.
    """
    if class_count <= max_class_count:
        return list(range(class_count))
    is_mistake = labels != predictions
    mistake_counts = Counter(zip(labels[is_mistake].tolist(), predictions[is_mistake].tolist()))
    candidates = []
    for (label, prediction), _ in mistake_counts.most_common(max_class_count**2):
        candidates += [label, prediction]
    candidates += range(class_count)
    unique_candidates = list(dict.fromkeys(candidates))
    return sorted(unique_candidates[:max_class_count])


def _count_confusions(
    labels: np.ndarray, predictions: np.ndarray, class_count: int, class_indices: list[int]
) -> np.ndarray:
    """Return the confusion matrix's rows at `class_indices`, with shape (len(class_indices), class_count)."""
    return np.stack([np.bincount(predictions[labels == k], minlength=class_count) for k in class_indices])


def _render_confusion_matrix(labels: np.ndarray, predictions: np.ndarray, classes: list[Label]) -> Image.Image:
    class_indices = _select_confused_classes(labels, predictions, len(classes), MAX_HEATMAP_ROWS)
    confusion_counts = _count_confusions(labels, predictions, len(classes), class_indices)
    fractions = confusion_counts[:, class_indices] / np.maximum(1, confusion_counts.sum(1, keepdims=True))
    title = "rows: label, columns: prediction"
    if len(class_indices) < len(classes):
        title += f"; {len(class_indices)} most confused of {len(classes)}"
    names = {k: classes[k] for k in class_indices}
    heatmap = Heatmap(
        title,
        row_names=names,
        column_names=names,
        colors=image_grids.apply_sequential_colormap(fractions),
        annotations=[list(map(_format_cell_count, row)) for row in confusion_counts[:, class_indices].tolist()],
    )
    canvas = CardCanvas()
    canvas.draw_heatmap(heatmap)
    return canvas.image


def _format_cell_count(row_count: int) -> list[str]:
    """Return a heatmap cell's candidate strings: `row_count` in full, in thousands and in millions, or [] for 0."""
    return [str(row_count), f"{row_count / 1e3:.0f}k", f"{row_count / 1e6:.1f}M"] if row_count else []


def _build_confusion_table(labels: np.ndarray, predictions: np.ndarray, classes: list[Label]) -> list[list[str]]:
    class_indices = _select_confused_classes(labels, predictions, len(classes), MAX_CONFUSION_TABLE_CLASSES)
    confusion_counts = _count_confusions(labels, predictions, len(classes), class_indices)[:, class_indices]
    header = ["#", "label", *(f"as {classes[k]}" for k in class_indices)]
    body = [[str(k), str(classes[k]), *map(str, row)] for k, row in zip(class_indices, confusion_counts.tolist())]
    return [header, *body]
