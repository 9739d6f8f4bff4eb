"""Text labels for images: names shortened to fit, kept distinct, and limited to glyphs that an installed font has."""

import functools
import itertools
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any

from PIL import ImageFont

FONT_SIZE_PIXELS = 11
# Pillow's default font has few non-ASCII glyphs. These fallback fonts are looked up on the system by file name.
FALLBACK_FONT_FILES = """DejaVuSans.ttf arial.ttf Arial.ttf NotoSansCJK-Regular.ttc msyh.ttc YuGothR.ttc malgun.ttf
PingFang.ttc AppleSDGothicNeo.ttc DroidSansFallbackFull.ttf wqy-microhei.ttc ipag.ttf unifont.otf""".split()
_NONCHARACTER = "\U0010ffff"  # no font has a glyph for it


def shorten_names(names: Mapping[int, object], max_width: float) -> dict[int, str]:
    """Return a label of at most `max_width` pixels for each name, with the same keys as `names`.

    If truncation gives duplicate labels, a common prefix of more than 3 characters is replaced by "..". A name that
    cannot be rendered or whose label is still not unique is labelled with its index, as in "#3" or "#3: name".
    """
    texts = {index: _to_renderable_text(_collapse_whitespace(name)) for index, name in names.items()}
    labels = {index: _truncate_middle(text, max_width) for index, text in texts.items()}
    if len(set(labels.values())) < len(labels):
        prefix_length = _get_common_prefix_length([text for text in texts.values() if text])
        if prefix_length > 3:
            labels = {
                index: text and _truncate_middle(".." + text[prefix_length:], max_width)
                for index, text in texts.items()
            }
    label_counts = Counter(labels.values())
    for index, label in labels.items():
        if not label or label_counts[label] > 1:
            labels[index] = _prefix_with_index(index, texts[index], max_width)
    return labels


def prefix_names_with_indices(names: Mapping[int, object], max_width: float) -> dict[int, str]:
    """Return a label such as "#3: name", of at most `max_width` pixels, for each name."""
    return {
        index: _prefix_with_index(index, _to_renderable_text(_collapse_whitespace(name)), max_width)
        for index, name in names.items()
    }


def _get_common_prefix_length(texts: list[str]) -> int:
    common_prefix = itertools.takewhile(lambda characters: len(set(characters)) == 1, zip(*texts))
    return len(list(common_prefix))


def _prefix_with_index(index: int, text: str, max_width: float) -> str:
    prefix = f"#{index}: "
    truncated_text = _truncate_middle(text, max_width - measure_text_width(prefix))
    return prefix + truncated_text if truncated_text else f"#{index}"


def _collapse_whitespace(name: object) -> str:
    return " ".join(str(name).split())


def measure_text_width(text: str) -> float:
    return select_font(text).getlength(text)


def _truncate_middle(text: str, max_width: float) -> str:
    """Return `text` if it fits in `max_width` pixels, and otherwise `text` with its middle replaced by "..".

    Both ends are retained because names often differ only there. If fewer than four characters would be retained,
    return an empty string.
    """
    text = text if len(text) < 200 else text[:100] + text[-100:]  # bounds the cost of measuring a long `text`
    if measure_text_width(text) <= max_width:
        return text
    for character_count in range(min(len(text) - 1, int(max_width) // 3), 3, -1):
        truncated_text = f"{text[: (character_count + 1) // 2]}..{text[-(character_count // 2) :]}"
        if measure_text_width(truncated_text) <= max_width:
            return truncated_text
    return ""


def _to_renderable_text(text: str) -> str:
    """Return `text` if an installed font can render it, or else `text` without accents if a font can render that.

    If no font can render either, return an empty string.
    """
    decomposed_text = unicodedata.normalize("NFKD", text)
    unaccented_text = "".join(character for character in decomposed_text if not unicodedata.combining(character))
    return next((candidate for candidate in (text, unaccented_text) if _find_font(candidate)), "")


def select_font(text: str) -> Any:
    return _find_font(text) or _load_font(filename=None)


def _find_font(text: str) -> Any:
    """Return a font that has a glyph for every character of `text`, or None."""
    if text.isascii():
        return _load_font(filename=None) if text.isprintable() else None
    filenames = (
        filename
        for filename in FALLBACK_FONT_FILES
        if _load_font(filename) and all(_has_glyph(filename, character) for character in set(text))
    )
    return next(map(_load_font, filenames), None)


@functools.cache
def _load_font(filename: str | None) -> Any:
    """Return the font in `filename`, or None if it is not installed. `filename=None` loads Pillow's default font."""
    try:
        if filename is None:
            return ImageFont.load_default(FONT_SIZE_PIXELS)
        return ImageFont.truetype(filename, FONT_SIZE_PIXELS)
    except OSError:
        return None


@functools.lru_cache(maxsize=4096)
def _has_glyph(filename: str, character: str) -> bool:
    """Return whether the font renders `character` differently from its placeholder for missing glyphs."""
    font = _load_font(filename)
    return character == " " or bytes(font.getmask(character)) != bytes(font.getmask(_NONCHARACTER))
