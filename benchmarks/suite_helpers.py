"""Helpers for the suites of interfaces.py: timing against a peer, running a subprocess, and synthetic datasets."""

import os
import subprocess
import sys

import numpy as np
import scipy.sparse
from measure import StepFunction, measure_interleaved
from report import JobRow, format_duration

TABLE_SHAPES = [(300, 12), (40000, 150)]  # (row_count, feature_count)
BAG_OF_WORDS_SHAPES = [(300, 2000), (50000, 90000)]  # (row_count, vocabulary_size)


def compare_with_peer(job_name: str, our_step: StepFunction, peer_name: str, peer_step: StepFunction) -> JobRow:
    times = measure_interleaved({"ours": our_step, "peer": peer_step}, budget_seconds=0.5)
    ratio = f"{times['peer'] / times['ours']:.2f}x"
    return JobRow(job_name, format_duration(times["ours"]), peer_name, format_duration(times["peer"]), ratio)


def run_python(*arguments: object, **environment: str) -> str:
    """Run Python with `arguments` and extra `environment` variables, and return its standard output."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


def make_random_table(row_count: int, feature_count: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).normal(size=(row_count, feature_count)).astype(np.float32)
    y = x[:, :7].argmax(1)
    return x, y


def make_random_bag_of_words(row_count: int, vocabulary_size: int) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Return a sparse matrix and its labels. Each row has about 40 words, from a long-tailed distribution."""
    rng = np.random.default_rng(0)
    y = rng.integers(9, size=row_count)
    word_ranks = vocabulary_size * rng.random((row_count, 40)) ** 4
    column_indices = (word_ranks + y[:, None]).astype(np.int32) % vocabulary_size
    coordinates = np.repeat(np.arange(row_count, dtype=np.int32), 40), column_indices.ravel()
    values = rng.random(40 * row_count).round(4) / 4
    return scipy.sparse.csr_array((values, coordinates), shape=(row_count, vocabulary_size)), y
