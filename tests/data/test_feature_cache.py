"""The cache of a backbone's features: a valid file is a hit, and a corrupt file is a miss."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.transforms import ToTensor

from torch_softmax.data import read_dataset
from torch_softmax.data.dataset import ReadOptions
from torch_softmax.data.images import backbone
from torch_softmax.data.images.backbone_base import Backbone
from torch_softmax.data.recipe import Recipe


@pytest.fixture
def model(monkeypatch):
    """A small model that replaces the backbone. Its `batch_count` shows whether features were computed."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    model.batch_count = 0

    def count_batch(*_):
        model.batch_count += 1

    model.register_forward_hook(count_batch)
    stub_backbone = Backbone(model, ToTensor(), config=None)
    monkeypatch.setattr(backbone, "load_backbone", lambda name, weights_file, config: stub_backbone)
    return model


@pytest.fixture
def read_features(tmp_path, model):
    images = torch.randint(256, (40, 8, 8, 3), dtype=torch.uint8)
    np.savez(tmp_path / "images.npz", x=images, y=np.arange(40) % 2)
    return lambda: read_dataset(tmp_path / "images.npz", ReadOptions(Recipe(backbone="resnet18"))).x


def zero_bytes(contents, start, stop):
    return contents[:start] + bytes(stop - start) + contents[stop:]


CORRUPTIONS = {
    "empty": lambda contents: b"",
    "four zero bytes": lambda contents: bytes(4),
    "truncated header": lambda contents: contents[:50],
    "truncated features": lambda contents: contents[:1000],
    "one byte short": lambda contents: contents[:-1],
    "zeroed header": lambda contents: zero_bytes(contents, 0, 128),
    "zeroed features": lambda contents: zero_bytes(contents, 512, 1024),
    "zeroed end": lambda contents: zero_bytes(contents, 1024, len(contents)),
    "all zeroed": lambda contents: bytes(len(contents)),
    "wrong shape": lambda contents: contents.replace(b"(40, 12)", b"(40, 11)"),
}


def test_valid_file_is_memory_mapped_and_not_recomputed(read_features, model):
    expected = np.array(read_features())
    model.batch_count = 0
    features = read_features()
    assert model.batch_count == 0
    assert isinstance(features, np.memmap)
    assert np.array_equal(features, expected)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_file_is_recomputed_once(read_features, model, corruption):
    features = read_features()
    path = Path(features.filename)
    expected = np.array(features)
    del features  # a mapped file cannot be rewritten on every operating system
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))

    assert np.array_equal(read_features(), expected)
    model.batch_count = 0
    assert np.array_equal(read_features(), expected)
    assert model.batch_count == 0
