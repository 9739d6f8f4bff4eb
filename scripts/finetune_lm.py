"""Fine-tunes a pretrained causal language model through the fused head."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.tensorboard import SummaryWriter
from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_softmax.hf import fuse
from torch_softmax.monitor import HeadMonitor


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on (default: Python's own reference manual)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", type=Path, help="a directory for the fine-tuned model")
    return parser.parse_args()


def read_batches(args: argparse.Namespace) -> torch.Tensor:
    """Return the tokenised text, with shape (batch count, batch size, length)."""
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=args.device)
    tokens_per_batch = args.batch_size * args.length
    batch_count = len(tokens) // tokens_per_batch
    if batch_count == 0:
        raise SystemExit(f"the text has {len(tokens)} tokens, but --batch-size * --length is {tokens_per_batch}")
    return tokens[: batch_count * tokens_per_batch].view(batch_count, args.batch_size, args.length)


def load_model(args: argparse.Namespace) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)


class LanguageModelTrainer:
    """The training state of a model, fused or not. Each `step` trains on the next of `batches`."""

    def __init__(self, model: torch.nn.Module, batches: torch.Tensor) -> None:
        self.model = model.train()
        self.batches = batches
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        self.losses: list[float] = []

    def step(self) -> None:
        step_index = len(self.losses)
        torch.manual_seed(step_index)  # so that every run uses the same dropout masks
        tokens = self.batches[step_index % len(self.batches)]
        loss = self.model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())


def main() -> None:
    args = parse_arguments(__doc__)
    batches = read_batches(args)
    model = fuse(load_model(args))  # the one line that differs from ordinary fine-tuning
    trainer = LanguageModelTrainer(model, batches)

    with SummaryWriter(comment="-lm") as writer, HeadMonitor(model.get_output_embeddings(), writer, every=5):
        for step in range(1, args.steps + 1):
            trainer.step()
            print(f"step {step:3}: loss {trainer.losses[-1]:.5f}", flush=True)

    if args.save:
        model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
