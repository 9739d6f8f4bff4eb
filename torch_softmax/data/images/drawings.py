"""Normalisation of a drawing, or a photo of one, to MNIST's format: centred light ink on a black background.

"Ink" is the foreground: the pixels of the strokes, or as an array, their contrast with the background.
"""

__lazy_modules__ = ["scipy"]

import math

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

# A pixel whose contrast is at most this fraction of the maximum contrast is treated as background.
MIN_INK_FRACTION = 0.2
# The estimated background is clamped to at least this fraction of the brightest pixel, so darker regions count as ink.
MIN_BACKGROUND_FRACTION = 0.25
# A line drawing whose longer side exceeds this is downsampled first, which bounds the running time.
MAX_WORKING_SIZE_PIXELS = 400
# The threshold for ink is at least this multiple of the noise level, up to half of the maximum contrast.
MIN_SIGNAL_TO_NOISE = 3
# A connected component is kept if its distance from those already kept is at most this fraction of its own length.
MAX_GAP_FRACTION = 0.75
# These are stroke widths as a fraction of the drawing's longer side. Strokes that are thinner than the minimum are
# dilated to the target, which is typical of MNIST.
TARGET_STROKE_FRACTION = 0.11
MIN_STROKE_FRACTION = 0.1


def normalize_drawing(gray: Image.Image, height: int, width: int, drawing_size: int) -> np.ndarray:
    """Return a (height, width) array of light ink on black, with the ink's centre of mass in the middle.

    The longer side of the ink's bounding box is scaled to `drawing_size` pixels. An image that already has the output
    size is returned unchanged if its background is pure black, and only inverted if its background is pure white.
    """
    if gray.size == (width, height):
        pixels = np.asarray(gray)
        background = np.median(_get_border_pixels(pixels))
        if background in (0, 255):
            return 255 - pixels if background else pixels
    # If `drawing_size` leaves no margin, the model takes photos of objects, as in FashionMNIST, so keep their shading.
    is_line_drawing = drawing_size < min(height, width)
    ink = _extract_strokes(gray) if is_line_drawing else _subtract_uniform_background(np.asarray(gray))
    canvas = Image.new("L", (width, height))
    if ink.any():
        drawing = _resize_to_box(Image.fromarray(ink.astype(np.uint8)), drawing_size)
        mass = np.asarray(drawing) + 1e-6
        center_x = np.average(range(drawing.width), weights=mass.sum(0))
        center_y = np.average(range(drawing.height), weights=mass.sum(1))
        canvas.paste(drawing, (round(width / 2 - center_x), round(height / 2 - center_y)))
    return np.asarray(canvas)


def _get_border_pixels(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _subtract_uniform_background(gray: np.ndarray) -> np.ndarray:
    """Return the ink in 0..255, with the median of the border pixels as the background."""
    background = float(np.median(_get_border_pixels(gray)))
    is_ink_light = gray.max() - background > background - gray.min()
    ink = gray - background if is_ink_light else background - gray
    return np.where(ink > MIN_INK_FRACTION * ink.max(), ink * (255 / max(ink.max(), 1)), 0)


def _resize_to_box(drawing: Image.Image, box_size: int) -> Image.Image:
    """Crop `drawing` to its ink, scale its longer side to `box_size` pixels, and stretch its contrast."""
    drawing = drawing.crop(drawing.getbbox())
    longer_side = max(drawing.size)
    width = max(1, round(drawing.width * box_size / longer_side))
    height = max(1, round(drawing.height * box_size / longer_side))
    return ImageOps.autocontrast(drawing.resize((width, height), Image.Resampling.LANCZOS))


def _extract_strokes(page: Image.Image) -> np.ndarray:
    """Return the ink on `page` in 0..255, with shadows and speckles removed and thin strokes dilated."""
    downsample_factor = math.ceil(max(page.size) / MAX_WORKING_SIZE_PIXELS)
    gray = _reduce_noise(np.asarray(page.reduce(downsample_factor), np.float32))
    ink = _remove_speckles(_compute_contrast(gray))
    bounding_box = Image.fromarray(ink > 0).getbbox()
    if bounding_box is None:
        return ink
    left, top, right, bottom = bounding_box
    ink_size = max(right - left, bottom - top)
    if downsample_factor > 1 and ink_size < MAX_WORKING_SIZE_PIXELS / 8:
        # The drawing is small for its page, so repeat on a crop, which is downsampled less.
        crop_box = np.array([left - ink_size, top - ink_size, right + ink_size, bottom + ink_size]) * downsample_factor
        return _extract_strokes(page.crop(tuple(crop_box.clip(0, [*page.size, *page.size]).tolist())))
    return 255 * _dilate_thin_strokes(ink[top:bottom, left:right] / ink.max())


def _reduce_noise(gray: np.ndarray) -> np.ndarray:
    """Blur `gray` if its noise is strong enough to be mistaken for ink."""
    neighbor_differences = np.abs(np.diff(gray[::3].ravel(), prepend=gray[0, 0]))
    is_noisy = np.median(neighbor_differences) > np.ptp(gray) / 100
    return ndimage.gaussian_filter(gray, min(1, max(gray.shape) / 150)) if is_noisy else gray


def _compute_contrast(gray: np.ndarray) -> np.ndarray:
    """Return (background - gray) / background for each pixel. Light ink on a dark background is inverted first.

    A tightly cropped image has no margin from which to estimate the illumination, so its background is taken to be
    uniform, and its contrast is scaled to a maximum of 1.
    """
    if _is_tightly_cropped(gray):
        return _subtract_uniform_background(gray) / 255
    background = _estimate_background(gray)
    inverted_background = _estimate_background(255 - gray)
    # With the wrong polarity the strokes remain in the estimated background, so select the smoother estimate.
    if _compute_gradient_energy(inverted_background) < _compute_gradient_energy(background):
        gray = 255 - gray
        background = inverted_background
    background = np.maximum(background, MIN_BACKGROUND_FRACTION * gray.max())
    return (background - gray) / np.maximum(background, 1)


def _is_tightly_cropped(gray: np.ndarray) -> bool:
    """Return whether ink touches all four edges.

    An illumination gradient alone cannot span 60% of the image's value range along every edge.
    """
    edges = gray[0], gray[-1], gray[:, 0], gray[:, -1]
    return all(np.ptp(edge) > 0.6 * np.ptp(gray) for edge in edges)


def _estimate_background(gray: np.ndarray) -> np.ndarray:
    """Return `gray` with its dark ink filled in.

    Ink has brighter pixels in all four directions. A shadow extends to an edge, so it remains in the background.
    """
    max_above = np.maximum.accumulate(gray, axis=0)
    max_below = np.maximum.accumulate(gray[::-1], axis=0)[::-1]
    max_left = np.maximum.accumulate(gray, axis=1)
    max_right = np.maximum.accumulate(gray[:, ::-1], axis=1)[:, ::-1]
    vertical = np.minimum(max_above, max_below)
    horizontal = np.minimum(max_left, max_right)
    background = np.minimum(vertical, horizontal)
    may_touch_edge = _get_border_pixels(gray).min() < gray.min() + np.ptp(gray) / 4
    if may_touch_edge:  # ink at an edge has three brighter directions, so take the second smallest of the four maxima
        min_of_axis_maxima = np.minimum(np.maximum(max_above, max_below), np.maximum(max_left, max_right))
        background = np.minimum(np.maximum(vertical, horizontal), min_of_axis_maxima)
    return background


def _compute_gradient_energy(pixels: np.ndarray) -> float:
    return float(np.square(np.diff(pixels, axis=0)).sum() + np.square(np.diff(pixels, axis=1)).sum())


def _remove_speckles(contrast: np.ndarray) -> np.ndarray:
    """Return `contrast` with only the longest connected component and those near it, such as a 5's detached bar."""
    # The background is estimated from its brightest noise, so most pixels without ink have a positive contrast.
    noise_level = np.quantile(contrast[::3, ::3], 0.25)
    ink = contrast - noise_level
    # A speckle may be darker than the strokes, so this first threshold is low.
    threshold = max(MIN_INK_FRACTION / 2 * ink.max(), min(MIN_SIGNAL_TO_NOISE * noise_level, ink.max() / 2))
    component_ids, component_count = ndimage.label(ink > threshold, structure=np.ones((3, 3)))
    if component_count == 0:
        return np.zeros_like(ink)
    bounding_boxes = ndimage.find_objects(component_ids)
    # The diagonal of each bounding box, indexed by component ID. ID 0 is the background.
    component_lengths = np.array([0, *(math.hypot(*component_ids[box].shape) for box in bounding_boxes)])
    is_selected = component_lengths == component_lengths.max()
    is_ink = component_ids > 0
    while not is_selected[1:].all():
        distances = ndimage.distance_transform_edt(~is_selected[component_ids])
        is_near = is_ink & (distances <= MAX_GAP_FRACTION * component_lengths[component_ids])
        if is_selected[component_ids[is_near]].all():
            break
        is_selected[component_ids[is_near]] = True
    ink = np.where(is_selected[component_ids], ink, 0)
    return np.where(ink > MIN_INK_FRACTION * ink.max(), ink, 0)


def _dilate_thin_strokes(ink: np.ndarray) -> np.ndarray:
    """Dilate `ink`, which is in 0..1, to MNIST's stroke width. Thick strokes and filled shapes are unchanged."""
    longer_side = max(ink.shape)
    gradient_y, gradient_x = np.gradient(np.pad(ink, 2))
    perimeter = np.hypot(gradient_y, gradient_x).sum()
    stroke_width = 2 * ink.sum() / perimeter  # a stroke's area is its width times half its perimeter
    is_filled = np.count_nonzero(ink) > longer_side**2 / 3  # a filled shape's texture would resemble thin strokes
    if is_filled or stroke_width >= MIN_STROKE_FRACTION * longer_side:
        return ink
    # The denominator allows for the dilation also enlarging the drawing.
    radius = (TARGET_STROKE_FRACTION * longer_side - stroke_width) / (2 * (1 - TARGET_STROKE_FRACTION))
    ink = np.pad(ink, math.ceil(radius) + 1)
    # Threshold at half the local maximum, not the global one, since pen pressure varies.
    is_stroke = ink > ndimage.maximum_filter(ink, 2 * math.ceil(stroke_width) + 1) / 2
    return np.clip(radius + 1 - ndimage.distance_transform_edt(~is_stroke), 0, 1)
