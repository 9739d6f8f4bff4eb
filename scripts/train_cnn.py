"""A small CNN on MNIST with the fused head, mixed precision and TensorBoard."""

import argparse
import math

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import torch_softmax as ts
from torch_softmax.data import mnist
from torch_softmax.monitor import HeadMonitor

BATCH_SIZE = 128


class SmallCNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 16, kernel_size=5),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, kernel_size=5),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(512, 128),
            nn.ReLU(),
        )
        self.head = ts.SoftmaxLinear(128, 10, label_smoothing=0.1)

    def forward(self, images: torch.Tensor, labels: torch.Tensor | None = None) -> torch.Tensor:
        """Return the loss, or the logits if `labels` is None."""
        features = self.body(images.view(-1, 1, 28, 28))
        return self.head(features, labels)


@torch.no_grad()
def compute_accuracy(model: SmallCNN, x: torch.Tensor, y: torch.Tensor) -> float:
    model.eval()
    predictions = torch.cat([model(images).argmax(1) for images in x.split(1000)])
    return (predictions == y).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--rows", type=int, default=60000, help="training images to use")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: float16 on CUDA, else float32"
    )
    args = parser.parse_args()
    default_dtype = "float16" if args.device == "cuda" else "float32"
    dtype = getattr(torch, args.dtype or default_dtype)

    torch.manual_seed(0)
    x, y, x_test, y_test = (tensor.to(args.device) for tensor in mnist())
    x, y = x[: args.rows], y[: args.rows]
    model = SmallCNN().to(args.device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    total_steps = args.epochs * math.ceil(len(x) / BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=total_steps)
    scaler = torch.amp.GradScaler(args.device, enabled=dtype == torch.float16)

    with SummaryWriter(comment="-cnn") as writer, HeadMonitor(model.head, writer):
        print(f"To see the curves: tensorboard --logdir {writer.log_dir}")
        for epoch in range(1, args.epochs + 1):
            model.train()
            for indices in torch.randperm(len(x), device=args.device).split(BATCH_SIZE):
                with torch.autocast(args.device, dtype, enabled=dtype != torch.float32):
                    loss = model(x[indices], y[indices])
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
            test_accuracy = compute_accuracy(model, x_test, y_test)
            writer.add_scalar("test/accuracy", test_accuracy, scheduler.last_epoch)
            print(f"epoch {epoch}: loss {loss.item():.4f}, test accuracy {test_accuracy:.2%}")


if __name__ == "__main__":
    main()
