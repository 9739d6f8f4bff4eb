"""Bar charts of the time and memory of each method, with one pair of charts per case that has peers."""

from pathlib import Path

from cases import OUR_METHOD
from comparison import CaseComparison
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def plot_comparisons(comparisons: list[CaseComparison], path: Path) -> None:
    comparisons_with_peers = [comparison for comparison in comparisons if comparison.peer_costs]
    if not comparisons_with_peers:
        return
    figure = Figure(figsize=(9, 1.6 * len(comparisons_with_peers)), layout="constrained")
    subfigures = figure.subfigures(len(comparisons_with_peers), squeeze=False).flat
    for subfigure, comparison in zip(subfigures, comparisons_with_peers, strict=True):
        subfigure.suptitle(f"{comparison.case}: time (ms) and working memory (MB)", fontsize=10)
        time_axes, memory_axes = subfigure.subplots(1, 2, sharey=True)
        costs = {OUR_METHOD: comparison.our_cost} | comparison.peer_costs
        _draw_bars(time_axes, {name: cost.seconds * 1e3 for name, cost in costs.items()})
        _draw_bars(memory_axes, {name: cost.working_bytes / 1e6 for name, cost in costs.items()})
    figure.savefig(path, dpi=100)


def _draw_bars(axes: Axes, values: dict[str, float]) -> None:
    colors = ["tab:orange" if name == OUR_METHOD else "silver" for name in values]
    bars = axes.barh(list(values), list(values.values()), color=colors)
    axes.bar_label(bars, fmt=_format_bar_label, fontsize=8, padding=2)
    axes.set(xticks=[], frame_on=False, ylim=(len(values) - 0.5, -0.5), xmargin=0.12)
    axes.tick_params(labelsize=8, length=0)


def _format_bar_label(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2f}"
