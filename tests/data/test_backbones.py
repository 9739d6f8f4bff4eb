"""A backbone computes the same features in training and when it is loaded from the run directory."""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from cli_assertions import assert_single_line_error, assert_success, parse_predictions
from PIL import Image
from torch import nn

import torch_softmax as ts
from torch_softmax.data.dataset import DataError, ReadOptions
from torch_softmax.data.images import backbone, backbone_torchvision, reader
from torch_softmax.data.recipe import Recipe
from torch_softmax.migrations import backbones_v1
from torch_softmax.training.saving import write_tensors

TIMM_RESNET = "timm/resnet18.a1_in1k"


@pytest.fixture
def images():
    rng = np.random.default_rng(0)
    return [Image.fromarray(rng.integers(256, size=(20, 30, 3), dtype=np.uint8)) for _ in range(2)]


@pytest.fixture
def stripes_directory(tmp_path):
    """An image directory with the classes "horizontal" and "vertical", of four images each."""
    for period in range(4, 8):
        pattern = np.tile(255 * (np.arange(48) // period % 2), (48, 1)).astype(np.uint8)
        for class_name, pixels in ("vertical", pattern), ("horizontal", pattern.T):
            (tmp_path / "stripes" / class_name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "stripes" / class_name / f"{period}.png")
    return tmp_path / "stripes"


@pytest.fixture(scope="module")
def get_random_weights():
    """A function that returns a random state dict for a torchvision model, created once for each name."""

    @functools.cache
    def create_state_dict(name):
        model_kwargs = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        model = torchvision.models.get_model(name, **model_kwargs)
        for module in model.modules():
            if isinstance(module, nn.Conv2d):  # with the default init, all models' features are near zero
                nn.init.kaiming_normal_(module.weight)
        return model.state_dict()

    return create_state_dict


@pytest.fixture
def mock_published_weights(get_random_weights, monkeypatch):
    """A function that replaces torchvision's download of a model's weights with random weights, and returns them."""

    def patch_download(name):
        state_dict = get_random_weights(name)
        monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state_dict)
        return state_dict

    return patch_download


def read_images(images, recipe, weights_file=None, *, is_recipe_fitted=False):
    weights_file = weights_file and str(weights_file)
    options = ReadOptions(recipe, is_recipe_fitted=is_recipe_fitted, requires_labels=False, weights_file=weights_file)
    return reader.read_pil_images("images", images, options)


def compute_reloaded_features(images, recipe, directory, weights_file=None):
    """Return the features after a round trip of the weights and the recipe through the formats that `train` saves."""
    weights_path = directory / "backbone.safetensors"
    write_tensors(weights_path, backbone.build_backbone_model(recipe.backbone, weights_file).state_dict(), metadata={})
    recipe = Recipe(**json.loads(json.dumps(vars(recipe))))
    return read_images(images, recipe, weights_path, is_recipe_fitted=True).x


@pytest.mark.parametrize("name", ["inception_v3", "googlenet", "mnasnet0_5"])
def test_downloaded_saved_and_local_weights_give_equal_features(name, mock_published_weights, images, tmp_path):
    torch.save(mock_published_weights(name), tmp_path / "published.pth")
    data = read_images(images, Recipe(backbone=name))
    assert not np.allclose(*data.x)
    assert (data.recipe.backbone_config is None) == (name == "mnasnet0_5")
    assert np.array_equal(compute_reloaded_features(images, data.recipe, tmp_path), data.x)
    assert np.array_equal(read_images(images, Recipe(backbone=name), tmp_path / "published.pth").x, data.x)


@pytest.mark.parametrize("weights_flag", [None, "custom.pth"])
def test_version_1_model_reproduces_training_features(weights_flag, mock_published_weights, images, tmp_path):
    """Version 1 trained with `transform_input` only if it used the published weights."""
    state_dict = mock_published_weights("inception_v3")
    model = torchvision.models.inception_v3(transform_input=weights_flag is None, init_weights=False).eval()
    model.load_state_dict(state_dict)
    model.fc = nn.Identity()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "backbone.safetensors")
    (tmp_path / "run.json").write_text(json.dumps({"inputs": {"weights": weights_flag}}))
    with torch.no_grad():
        expected = model(torchvision.models.Inception_V3_Weights.DEFAULT.transforms()(images[0])[None]).numpy()
    features = read_images(
        images[:1], Recipe(backbone="inception_v3"), tmp_path / "backbone.safetensors", is_recipe_fitted=True
    ).x
    assert np.abs(features - expected).max() < 1e-4 * np.abs(expected).max()


def test_version_1_model_without_run_json_warns_and_assumes_published_weights(tmp_path):
    with pytest.warns(UserWarning, match="run.json.*published weights"):
        config = backbones_v1.infer_backbone_config("googlenet", str(tmp_path / "backbone.safetensors"))
    assert config == {"transform_input": True}


@pytest.mark.filterwarnings("ignore:.*meta parameter")
@pytest.mark.parametrize("image_size", [224, 518])
def test_vit_infers_image_size_from_weights(image_size, monkeypatch, images):
    with torch.device("meta"):
        state_dict = torchvision.models.vit_h_14(image_size=image_size).state_dict()
        monkeypatch.setattr(backbone_torchvision, "read_state_dict", lambda _: state_dict)
        loaded = backbone.load_backbone("vit_h_14", "vit.pth", config=None)
    assert loaded.model.image_size == image_size
    assert loaded.transform(images[0]).shape == (3, image_size, image_size)


def test_densenet_accepts_published_key_names(mock_published_weights, tmp_path):
    state_dict = mock_published_weights("densenet121")
    published_state_dict = {
        key.replace(".norm1.", ".norm.1.").replace(".conv2.", ".conv.2."): state_dict[key] for key in state_dict
    }
    torch.save(published_state_dict, tmp_path / "published.pth")
    model = backbone.build_backbone_model("densenet121", str(tmp_path / "published.pth"))
    assert all(torch.equal(value, state_dict[key]) for key, value in model.state_dict().items())


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


def test_timm_run_with_downloaded_weights_predicts_offline(timm, run_cli, stripes_directory, monkeypatch):
    try:
        reference = timm.create_model(TIMM_RESNET.removeprefix("timm/"), pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"{TIMM_RESNET} cannot be downloaded: {error}")
    assert_success(run_cli("train", stripes_directory, "--backbone", TIMM_RESNET, "--out", "run"))

    monkeypatch.setattr(
        timm.models._builder, "load_pretrained", lambda *_, **__: pytest.fail("predict tried to download the weights")
    )
    rows = parse_predictions(run_cli("predict", "run", stripes_directory))
    assert [row["class"] for row in rows] == 4 * ["horizontal"] + 4 * ["vertical"]

    image = Image.open(stripes_directory / "horizontal/5.png").convert("RGB")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    with torch.no_grad():
        expected = reference.forward_head(reference.forward_features(transform(image)[None]), pre_logits=True)
    features = reader.read_pil_images("image", [image], ts.load("run").make_read_options(requires_labels=False)).x
    np.testing.assert_allclose(features, expected, atol=1e-4)


def test_timm_run_with_weights_file_predicts_without_that_file(timm, run_cli, stripes_directory):
    torch.save(timm.create_model("test_resnet", num_classes=7).state_dict(), "custom.pt")
    assert_single_line_error(
        run_cli("train", stripes_directory, "--backbone", TIMM_RESNET, "--weights", "custom.pt"),
        f"does not match {TIMM_RESNET}",
    )
    assert_success(
        run_cli("train", stripes_directory, "--backbone", "timm/test_resnet", "--weights", "custom.pt", "--out", "run")
    )
    assert ts.load("run").recipe.backbone_config["model"] == "test_resnet.r160_in1k"
    Path("custom.pt").unlink()
    rows = parse_predictions(run_cli("predict", "run", stripes_directory))
    assert [row["class"] for row in rows] == 4 * ["horizontal"] + 4 * ["vertical"]


@pytest.mark.parametrize("name", ["fbnetc_100", "coat_lite_tiny"], ids=["pretrained bn_eps", "shared layers"])
def test_timm_saved_and_downloaded_weights_give_equal_features(timm, name, images, tmp_path, monkeypatch):
    state_dict = timm.create_model(name, num_classes=0).state_dict()
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda model, **_: model.load_state_dict(state_dict))
    data = read_images(images, Recipe(backbone=f"timm/{name}"))
    assert not np.array_equal(*data.x)
    assert np.array_equal(compute_reloaded_features(images, data.recipe, tmp_path), data.x)


@pytest.mark.parametrize(
    "name, expected_message",
    [
        ("resnet17", "not one of timm's models"),
        ("resnet18.a9", "resnet18.a1_in1k"),
        ("", "not one of timm's models"),
        ("local-dir:.", "not one of timm's models"),
        ("hf-hub:timm/resnet18.a1_in1k", "not one of timm's models"),
    ],
)
def test_names_outside_timm_registry_are_rejected(
    timm, run_cli, stripes_directory, monkeypatch, name, expected_message
):
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: pytest.fail("the name reached timm"))
    assert_single_line_error(run_cli("train", stripes_directory, "--backbone", f"timm/{name}"), expected_message)
    with pytest.raises(DataError, match=expected_message):
        backbone.load_backbone(TIMM_RESNET, "backbone.safetensors", config={"model": name})


def test_failed_download_causes_a_single_line_error(timm, run_cli, stripes_directory, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no route\nto the host")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", raise_connection_error)
    assert_single_line_error(
        run_cli("train", stripes_directory, "--backbone", "timm/test_resnet"), "could not be downloaded", "--weights"
    )


def test_error_without_timm_names_the_extra_to_install(run_cli, stripes_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setitem(sys.modules, "timm.data", None)
    assert_single_line_error(run_cli("train", stripes_directory, "--backbone", TIMM_RESNET), "[timm]")


@pytest.mark.parametrize("default_dtype", [torch.float64, torch.bfloat16])
def test_features_do_not_depend_on_default_dtype(mock_published_weights, images, default_dtype):
    mock_published_weights("resnet18")
    expected = read_images(images, Recipe(backbone="resnet18")).x
    torch.set_default_dtype(default_dtype)
    try:
        actual = read_images(images, Recipe(backbone="resnet18")).x
        assert torch.get_default_dtype() == default_dtype
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(actual, expected, strict=True)
