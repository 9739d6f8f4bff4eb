"""Fine-tunes a language model and a fused copy in alternating steps, and prints their losses, times and peak memory."""

import argparse
import copy
import functools
import statistics

from example_scripts import import_example_script
from measure import StepFunction, measure_cold_peak_bytes, measure_seconds
from torch.utils.tensorboard import SummaryWriter

from torch_softmax.hf import fuse
from torch_softmax.monitor import HeadMonitor


def create_step(args: argparse.Namespace, *, is_fused: bool) -> StepFunction:
    """Return a training step, after a warm-up on a few tokens that loads the code and creates the optimiser state."""
    finetune_lm = import_example_script("finetune_lm")
    model = finetune_lm.load_model(args)
    first_batch, *_ = batches = finetune_lm.read_batches(args)
    trainer = finetune_lm.LanguageModelTrainer(fuse(model) if is_fused else model, [first_batch[:1, :8], *batches])
    trainer.step()
    return trainer.step


def main() -> None:
    finetune_lm = import_example_script("finetune_lm")
    args = finetune_lm.parse_arguments(__doc__)
    batches = finetune_lm.read_batches(args)
    model = finetune_lm.load_model(args)
    original_trainer = finetune_lm.LanguageModelTrainer(copy.deepcopy(model), batches)
    fused_trainer = finetune_lm.LanguageModelTrainer(fuse(model), batches)

    trainers = {"original": original_trainer, "fused": fused_trainer}
    times: dict[str, list[float]] = {name: [] for name in trainers}
    with SummaryWriter(comment="-lm") as writer, HeadMonitor(model.get_output_embeddings(), writer, every=5):
        for step in range(1, args.steps + 1):
            for name, trainer in trainers.items():
                times[name].append(measure_seconds(trainer.step, args.device))
            losses = " ".join(f"{name} {trainer.losses[-1]:.5f}" for name, trainer in trainers.items())
            print(f"step {step:3}: {losses}", flush=True)

    if args.save:
        model.save_pretrained(args.save)
    for name in trainers:
        peak_bytes = measure_cold_peak_bytes(
            functools.partial(create_step, args, is_fused=name == "fused"), args.device
        )
        print(f"{name}: {statistics.median(times[name]):.2f} s a step, and {peak_bytes / 1e9:.2f} GB at its peak")


if __name__ == "__main__":
    main()
