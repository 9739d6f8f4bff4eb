"""A synchronous writer of TensorBoard event files.

`SummaryWriter` writes from a background thread. `EventWriter` writes each event before it returns, so that a full disk
raises an error in the caller, and a checkpoint can record the exact size of the file.
"""

import io
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto import summary_pb2
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from ..saving import FAILURE_STATUSES
from .descriptions import get_tag_description

PLUGIN_DATA_CLASSES = {
    "scalars": summary_pb2.DATA_CLASS_SCALAR,
    "histograms": summary_pb2.DATA_CLASS_TENSOR,
    "text": summary_pb2.DATA_CLASS_TENSOR,
    "images": summary_pb2.DATA_CLASS_BLOB_SEQUENCE,
}
MULTILINE_CHARTS = {"loss": ["loss/train", "loss/val"], "accuracy": ["accuracy/train", "accuracy/val"]}
MAX_HISTOGRAM_VALUES = 2**20


class EventWriter:
    """Writes a new event file in `directory`, which TensorBoard shows as one run."""

    def __init__(self, directory: Path, checkpoint_step: int = 0) -> None:
        """Create the file. `checkpoint_step` is the last step that a resumed run has completed, or 0 for a new run."""
        directory.mkdir(exist_ok=True)
        self.path = directory / f"events.out.tfevents.{time.time():.6f}"
        self._described_tags: set[str] = set()
        self._write_event(file_version="brain.Event:2")
        if checkpoint_step:
            # A running TensorBoard may have loaded events from after the checkpoint. A START event makes it purge them.
            self._write_event(step=checkpoint_step + 1, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, values: dict[str, float], step: int) -> None:
        entries = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._write_summary(Summary(value=entries), "scalars", step)

    def add_custom_scalars_layout(self) -> None:
        """Add charts that overlay the training and validation curves, on the Custom Scalars tab."""
        charts = {title: ["Multiline", tags] for title, tags in MULTILINE_CHARTS.items()}
        self._write_event(summary=summary.custom_scalars({"training and validation": charts}))

    def add_image(self, tag: str, image: Image.Image, step: int) -> None:
        png = io.BytesIO()
        image.save(png, "PNG")
        encoded_image = {
            "height": image.height,
            "width": image.width,
            "colorspace": 3,  # RGB
            "encoded_image_string": png.getvalue(),
        }
        self._write_summary(Summary(value=[{"tag": tag, "image": encoded_image}]), "images", step)

    def add_histogram(self, tag: str, values: Tensor, step: int) -> None:
        """Add a histogram of the finite `values`, if there are any, subsampled to at most `MAX_HISTOGRAM_VALUES`."""
        stride = 1 + values.numel() // MAX_HISTOGRAM_VALUES
        sample = values.detach().flatten()[::stride].float()
        finite_values = sample[sample.isfinite()]
        if finite_values.numel():
            histogram = summary.histogram(tag, finite_values.cpu().double().numpy(), bins=40)
            self._write_summary(histogram, "histograms", step)

    def add_table(self, tag: str, rows: list[list[str]], step: int) -> None:
        """Add a Markdown table, whose header is the first of `rows`."""
        header, *body = rows
        separator = " | ".join("---" for _ in header)
        lines = [f"| {line} |" for line in (_format_table_row(header), separator, *map(_format_table_row, body))]
        self._write_summary(summary.text(tag, "\n".join(lines)), "text", step)

    def add_hparams(
        self, hyperparameters: dict[str, Any], metrics: dict[str, float], step: int, column_tags: Collection[str] = ()
    ) -> None:
        """Add `hyperparameters` and `metrics` to this run. `SummaryWriter.add_hparams` would start a new run.

        Args:
            column_tags: the metrics to declare as columns of the HParams tab. The default is the validation and
                test accuracies and losses or, if `metrics` has no such tags, all of `metrics`. The tab takes its
                columns from an arbitrary run and plots only the runs that have every column, so a sweep's final model
                must declare only the metrics that the trials also have.
        """
        # All values of a column must have one type, and `standardize` is a boolean or "auto".
        hyperparameters = hyperparameters | {"standardize": str(hyperparameters["standardize"])}
        # The HParams tab shows five hyperparameters by default. "run" (a label such as "C=1") is among them and
        # "status" is not, so a failure status is appended to "run".
        if hyperparameters["status"] in FAILURE_STATUSES:
            hyperparameters["run"] += f", {hyperparameters['status']}"
        default_tags = [
            tag for tag in metrics if re.fullmatch(r"result/(val|test)_(accuracy|(weighted_)?log_loss)", tag)
        ]
        declared_metrics = {tag: metrics[tag] for tag in column_tags or default_tags or metrics}
        experiment, session_start, session_end = summary.hparams(hyperparameters, declared_metrics)
        for hparams_summary in experiment, session_start, session_end:
            self._write_event(step=step, summary=hparams_summary)
        self.add_scalars(metrics, step)

    def _write_summary(self, entries: Summary, plugin_name: str, step: int) -> None:
        """Write `entries`. The first entry of each tag in this file also gets the tag's metadata and description."""
        for entry in entries.value:
            if entry.tag not in self._described_tags:
                self._described_tags.add(entry.tag)
                entry.metadata.plugin_data.plugin_name = plugin_name
                # Without a data class, TensorBoard's fast loader drops the description.
                entry.metadata.data_class = PLUGIN_DATA_CLASSES[plugin_name]
                entry.metadata.summary_description = get_tag_description(entry.tag.removesuffix("/text_summary"))
        self._write_event(step=step, summary=entries)

    def _write_event(self, **fields: Any) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def _format_table_row(cells: list[str]) -> str:
    """Join `cells` with pipes, escaping each cell so that it renders as literal text and never as Markdown or HTML."""
    return " | ".join(re.sub(r"[^\w .,%]|_", lambda match: f"&#{ord(match.group())};", cell) for cell in cells)
