"""Softmax regression on MNIST, as an ordinary PyTorch loop."""

import argparse

import torch
from torch.utils.tensorboard import SummaryWriter

import torch_softmax as ts
from torch_softmax.data import mnist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()

torch.manual_seed(0)
x, y, x_test, y_test = (tensor.to(args.device) for tensor in mnist())
x_train, x_val = x.split([55000, 5000])
y_train, y_val = y.split([55000, 5000])

head = ts.SoftmaxLinear(784, 10, device=args.device)
optimizer = torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-5)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=args.epochs)


def compute_accuracy(images: torch.Tensor, labels: torch.Tensor) -> float:
    predictions = head(images).argmax(1)
    return (predictions == labels).float().mean().item()


with SummaryWriter(comment="-mnist") as writer:  # a new directory under runs/
    for epoch in range(1, args.epochs + 1):
        for indices in torch.randperm(len(x_train), device=args.device).split(128):
            loss = head(x_train[indices], y_train[indices])  # replaces F.cross_entropy(linear(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scheduler.step()
        val_accuracy = compute_accuracy(x_val, y_val)
        writer.add_scalar("loss/last_batch", loss.item(), epoch)
        writer.add_scalar("accuracy/val", val_accuracy, epoch)
        print(f"epoch {epoch:2}: validation accuracy {val_accuracy:.2%}")

print(f"test accuracy {compute_accuracy(x_test, y_test):.2%}")
