"""Traversal of a directory of images, with a record of every path that is skipped."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..tables.cells import format_count
from .formats import should_read_as_image

TRAIN_DIRECTORY_NAMES = ("train", "training")
TEST_DIRECTORY_NAMES = ("test", "testing", "val", "valid", "validation")
SYSTEM_FILE_NAMES = ("__macosx", "thumbs.db", "desktop.ini")  # created by archivers and file managers


@dataclass
class SkippedPaths:
    """The paths that were not read, collected over all splits so that each field causes at most one warning."""

    non_image_files: list[Path] = field(default_factory=list)
    empty_class_directories: list[Path] = field(default_factory=list)
    outside_splits: list[Path] = field(default_factory=list)  # siblings of the training and test directories

    def describe_non_image_files(self) -> str:
        suffix_counts = Counter(path.suffix.lower() or "without a suffix" for path in self.non_image_files)
        summary = ", ".join(f"{file_count} {suffix}" for suffix, file_count in suffix_counts.most_common(5))
        return f"{format_count(len(self.non_image_files), 'file')} that cannot be read as images ({summary})"

    def emit_warnings(self, root_directory: Path) -> None:
        empty_count = len(self.empty_class_directories)
        noun = "directory" if empty_count == 1 else "directories"
        outside_count = len(self.outside_splits)
        categories = (
            (self.non_image_files, self.describe_non_image_files()),
            (self.empty_class_directories, f"{empty_count} class {noun} without images"),
            (self.outside_splits, f"{format_count(outside_count, 'item')} outside the training and test directories"),
        )
        for paths, description in categories:
            if paths:
                names = [str(path.relative_to(root_directory)) for path in paths]
                warnings.warn(f"{root_directory}: skipped {description}: {format_first_names(names)}", stacklevel=2)


def format_first_names(names: Sequence[str]) -> str:
    """Join the first three `names`, and append an ellipsis if there are more."""
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def list_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, except for hidden entries and `SYSTEM_FILE_NAMES`."""
    visible_paths = [path for path in directory.iterdir() if not path.name.startswith(".")]
    return sorted(path for path in visible_paths if path.name.lower() not in SYSTEM_FILE_NAMES)


def list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in list_entries(directory) if path.is_dir()]


def find_subdirectory(directory: Path, names: Sequence[str]) -> Path | None:
    """Return the subdirectory that matches the earliest of the lower-case `names`, ignoring case, or None."""
    paths_by_name = {path.name.lower(): path for path in list_subdirectories(directory)}
    return next((paths_by_name[name] for name in names if name in paths_by_name), None)


def collect_image_files(directory: Path, skipped: SkippedPaths) -> list[Path]:
    """Return the image files at any depth below `directory`, and add other visible files to `skipped`."""
    image_paths = []
    for path in list_entries(directory):
        if path.is_dir():
            image_paths += collect_image_files(path, skipped)
        elif should_read_as_image(path):
            image_paths.append(path)
        else:
            skipped.non_image_files.append(path)
    return image_paths
