"""`HeadMonitor` logs metrics that match a reference, and a CNN trains identically with a `SoftmaxLinear` head."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from reference import FakeSummaryWriter, make_inputs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.checkpoint import checkpoint
from torch.utils.tensorboard import SummaryWriter
from train_cnn import SmallCNN

import torch_softmax as ts
from torch_softmax.monitor import HeadMonitor


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_metrics_match_reference_on_valid_rows(reduction):
    head = ts.SoftmaxLinear(20, 15, reduction=reduction)
    writer = FakeSummaryWriter()
    x, _, labels, _ = make_inputs(row_count=40)
    labels[30:] = -100
    with HeadMonitor(head, writer, every=2):
        for _ in range(3):
            (head(x, labels).sum() * 1024).backward()
            with torch.no_grad():
                head(x, labels)
    for _ in range(2):  # a monitor that was still attached would log one of these calls
        head(x, labels)

    z = head(x[:30])
    valid_labels = labels[:30]
    loss = F.cross_entropy(z, valid_labels)
    (dw,) = torch.autograd.grad(loss, head.weight)
    expected = {
        "loss": loss,
        "perplexity": loss.exp(),
        "top1_accuracy": (z.argmax(1) == valid_labels).float().mean(),
        "top5_accuracy": (z.topk(5).indices == valid_labels[:, None]).sum() / 30,
        "entropy": torch.special.entr(z.softmax(1)).sum(1).mean(),
        "logsumexp": z.logsumexp(1).mean(),
        "logsumexp_drift": torch.tensor(0.0),
        "weight_norm": head.weight.norm(),
        "gradient_norm": dw.norm(),
    }
    assert writer.keys() == expected.keys()
    for tag, value in expected.items():
        assert writer[tag] == pytest.approx({0: value.item(), 2: value.item()}, rel=1e-5), tag


@pytest.mark.parametrize("class_count", [3, 15])
def test_logged_accuracy_is_zero_for_nan_logits(class_count):
    head = ts.SoftmaxLinear(4, class_count)
    writer = FakeSummaryWriter()
    with HeadMonitor(head, writer):
        head(torch.full((3, 4), torch.nan), torch.arange(3))
    assert writer["top1_accuracy"] == writer["top5_accuracy"] == {0: 0}


def test_tensorboard_gets_every_step_and_tag_description(tmp_path):
    head = ts.SoftmaxLinear(20, 15)
    x, _, labels, _ = make_inputs()
    with SummaryWriter(tmp_path) as writer, HeadMonitor(head, writer, every=1):
        for _ in range(2):
            head(x, labels).backward()
    events = EventAccumulator(str(tmp_path)).Reload()
    assert len(events.Tags()["scalars"]) == 9
    for tag in events.Tags()["scalars"]:
        assert [point.step for point in events.Scalars(tag)] == [0, 1]
        assert events.SummaryMetadata(tag).summary_description


def test_each_training_call_counts_as_one_step():
    """A checkpointed or compiled call counts once, and a call of a copy of the head does not count."""
    head = ts.SoftmaxLinear(20, 15)
    writer = FakeSummaryWriter()
    x, _, labels, _ = make_inputs()
    monitor = HeadMonitor(head, writer, every=1)
    checkpoint(head, x, labels, use_reentrant=False).backward()
    torch.compile(head, backend="aot_eager")(x, labels).backward()
    copy.deepcopy(head)(x, labels)
    assert monitor.step == 2
    assert list(writer["gradient_norm"]) == [0, 1]
    assert math.isfinite(writer["loss"][1])


def compute_training_losses(net, compute_loss):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.02)
    losses = []
    for _ in range(8):
        optimizer.zero_grad()
        loss = compute_loss(net)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_cnn_training_losses_match_unfused_head():
    images = torch.rand(64, 784)
    labels = torch.randint(10, (64,))
    fused_net = SmallCNN()
    unfused_net = copy.deepcopy(fused_net)
    expected = compute_training_losses(
        unfused_net, lambda net: F.cross_entropy(net(images), labels, label_smoothing=0.1)
    )
    actual = compute_training_losses(fused_net, lambda net: net(images, labels))
    assert actual == pytest.approx(expected, rel=1e-4)
