"""Time of a full training step of a fused model and of the original model, with the same training loop.

python benchmarks/fused_models.py [small vision language log-probs gpt2 segmentation recommender]
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from measure import StepFunction, measure_interleaved
from report import add_device_flag, describe_machine, format_duration, format_table, parse_args_with_suites
from torch import Tensor, nn

import torch_softmax as ts


class ModelBenchmark(NamedTuple):
    name: str
    model: nn.Module
    create_step: Callable[[nn.Module], StepFunction]
    fuse: Callable[[nn.Module], nn.Module] = ts.fuse


def make_classifier_step_factory(
    x: Tensor, labels: Tensor, *, with_accuracy: bool = False
) -> Callable[[nn.Module], StepFunction]:
    def create_step(model: nn.Module) -> StepFunction:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

        def run_step() -> None:
            optimizer.zero_grad()
            logits = model(x)
            F.cross_entropy(logits, labels).backward()
            optimizer.step()
            if with_accuracy:
                (logits.max(1).indices == labels).sum().item()

        return run_step

    return create_step


def iter_classifier_benchmarks(
    name: str, model: nn.Module, input_shape: tuple[int, ...], class_count: int, device: str
) -> Iterator[ModelBenchmark]:
    x = torch.randn(input_shape, device=device)
    labels = torch.randint(class_count, input_shape[:1], device=device)
    name = f"{name}, {class_count} classes, batch {input_shape[0]}"
    yield ModelBenchmark(name, model, make_classifier_step_factory(x, labels))
    yield ModelBenchmark(f"{name}, with accuracy", model, make_classifier_step_factory(x, labels, with_accuracy=True))


def iter_mlp_benchmarks(device: str) -> Iterator[ModelBenchmark]:
    for row_count, feature_count, hidden_size, class_count in [
        (32, 20, 32, 10),
        (128, 784, 256, 10),
        (4096, 20, 784, 10),
        (32, 20, 32, 100),
        (128, 512, 256, 100),
        (200, 20, 40, 700),
        (2048, 20, 256, 100),
        (8, 256, 512, 8000),
        (256, 256, 256, 100000),
    ]:
        model = nn.Sequential(nn.Linear(feature_count, hidden_size), nn.ReLU(), nn.Linear(hidden_size, class_count))
        yield from iter_classifier_benchmarks(
            f"MLP {feature_count}-{hidden_size}", model, (row_count, feature_count), class_count, device
        )


def iter_vision_benchmarks(device: str) -> Iterator[ModelBenchmark]:
    import torchvision

    for class_count in 10, 1000:
        model = torchvision.models.resnet18(num_classes=class_count)
        yield from iter_classifier_benchmarks("ResNet-18", model, (32, 3, 32, 32), class_count, device)


class Upsampled(nn.Module):
    """A segmentation network whose logits are interpolated to the size of its input."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return F.interpolate(self.network(images), images.shape[2:], mode="bilinear")


def iter_segmentation_benchmarks(device: str) -> Iterator[ModelBenchmark]:
    """Yield one convolution and a 1x1 head, so that the head and its loss take most of the step."""
    class_count, batch_size, image_size = 150, 4, 128
    images = torch.randn(batch_size, 3, image_size, image_size, device=device)
    labels = torch.randint(class_count, (batch_size, image_size, image_size), device=device)
    for channel_count, stride in (64, 1), (128, 1), (256, 1), (64, 4), (128, 4), (256, 4):
        network = nn.Sequential(
            nn.Conv2d(3, channel_count, 3, stride, padding=1), nn.ReLU(), nn.Conv2d(channel_count, class_count, 1)
        )
        name = f"1x1 head, {channel_count} channels, {class_count} classes, {batch_size} x {image_size}² pixels"
        name, model = (name, network) if stride == 1 else (f"{name}, upsampled {stride}x", Upsampled(network))
        yield ModelBenchmark(name, model, make_classifier_step_factory(images, labels))


class Recommender(nn.Module):
    """A causal transformer that scores every item at every position, with the table that embeds its input."""

    def __init__(self, item_count: int, feature_count: int) -> None:
        super().__init__()
        self.items = nn.Embedding(item_count + 1, feature_count, padding_idx=0)
        nn.init.normal_(self.items.weight, std=0.02)
        self.encoder = nn.TransformerEncoderLayer(feature_count, 2, 4 * feature_count, batch_first=True)

    def forward(self, history: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(history.shape[1], history.device)
        hidden = self.encoder(self.items(history), mask, is_causal=True)
        return hidden.flatten(0, 1) @ self.items.weight[1:].T


def iter_recommender_benchmarks(device: str) -> Iterator[ModelBenchmark]:
    batch_size, history_length, feature_count = 32, 50, 64
    for item_count in 10000, 50000:
        history = torch.randint(1, item_count + 1, (batch_size, history_length), device=device)
        labels = torch.randint(item_count, (history.numel(),), device=device)
        name = f"SASRec with D = {feature_count}, {item_count} items, {batch_size} x {history_length} positions"
        yield ModelBenchmark(
            name, Recommender(item_count, feature_count), make_classifier_step_factory(history, labels)
        )


def make_language_step_factory(tokens: Tensor, labels: Tensor) -> Callable[[nn.Module], StepFunction]:
    def create_step(model: nn.Module) -> StepFunction:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)

        def run_step() -> None:
            optimizer.zero_grad()
            model(input_ids=tokens, labels=labels).loss.backward()
            optimizer.step()

        return run_step

    return create_step


def make_log_prob_step_factory(tokens: Tensor) -> Callable[[nn.Module], StepFunction]:
    """Return a factory of steps that backpropagate the tokens' log-probabilities. Fused models use `hf.log_probs`."""
    from torch_softmax import hf

    def create_step(model: nn.Module) -> StepFunction:
        def run_step() -> None:
            model.zero_grad()
            if isinstance(model.get_output_embeddings(), ts.SoftmaxLinear):
                log_probs = hf.log_probs(model, input_ids=tokens, labels=tokens).log_prob
            else:
                log_probs = model(tokens).logits[:, :-1].log_softmax(2).gather(2, tokens[:, 1:, None])
            log_probs.sum().backward()

        return run_step

    return create_step


def iter_log_prob_benchmarks(device: str) -> Iterator[ModelBenchmark]:
    import transformers

    from torch_softmax import hf

    gpt = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    for batch_size, sequence_length in (1, 23), (5, 211):
        tokens = torch.randint(50257, (batch_size, sequence_length), device=device)
        yield ModelBenchmark(
            f"distilgpt2, `hf.log_probs` of {batch_size} x {sequence_length} tokens, no optimiser",
            gpt,
            make_log_prob_step_factory(tokens),
            hf.fuse,
        )


def iter_language_benchmarks(device: str) -> Iterator[ModelBenchmark]:
    import peft
    import transformers

    from torch_softmax import hf

    tokens = torch.randint(1000, 30000, (8, 128), device=device)
    masked_labels = tokens.masked_fill(torch.rand(8, 128, device=device) > 0.15, -100)
    create_masked_step = make_language_step_factory(tokens, masked_labels)
    bert = transformers.AutoModelForMaskedLM.from_pretrained("distilbert/distilbert-base-uncased")
    yield ModelBenchmark("distilbert, 15% masked, `hf.fuse`", bert, create_masked_step, hf.fuse)
    yield ModelBenchmark("distilbert, 15% masked, `ts.fuse`", bert, create_masked_step)

    create_all_tokens_step = make_language_step_factory(tokens, tokens)
    t5 = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    yield ModelBenchmark("t5-small", t5, create_all_tokens_step, hf.fuse)
    gpt = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    lora_model = peft.get_peft_model(gpt, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn", "lm_head"]))
    yield ModelBenchmark("distilgpt2, LoRA on the head too", lora_model, create_all_tokens_step, hf.fuse)


def iter_random_gpt2_benchmarks(device: str) -> Iterator[ModelBenchmark]:
    """Yield GPT-2 with random weights, which needs no download: in bfloat16 on a GPU, and scaled down on a CPU."""
    import transformers

    from torch_softmax import hf

    is_gpu = device == "cuda"
    config = transformers.GPT2Config() if is_gpu else transformers.GPT2Config(n_embd=48, n_layer=1)
    model = transformers.GPT2LMHeadModel(config).to(torch.bfloat16 if is_gpu else torch.float32)
    batch_size, sequence_length = (16, 1024) if is_gpu else (2, 16)
    tokens = torch.randint(config.vocab_size, (batch_size, sequence_length), device=device)
    name = f"GPT-2 with D = {config.n_embd}, {batch_size} x {sequence_length} tokens"
    yield ModelBenchmark(name, model, make_language_step_factory(tokens, tokens), hf.fuse)


SUITES = {
    "small": iter_mlp_benchmarks,
    "vision": iter_vision_benchmarks,
    "language": iter_language_benchmarks,
    "log-probs": iter_log_prob_benchmarks,
    "gpt2": iter_random_gpt2_benchmarks,
    "segmentation": iter_segmentation_benchmarks,
    "recommender": iter_recommender_benchmarks,
}


def run_benchmark(benchmark: ModelBenchmark, args: argparse.Namespace) -> list[str]:
    original_model = copy.deepcopy(benchmark.model).to(args.device).train()
    fused_model = benchmark.fuse(copy.deepcopy(original_model))
    steps = {"fused": benchmark.create_step(fused_model), "original": benchmark.create_step(original_model)}
    times = measure_interleaved(steps, args.device, args.seconds)
    speedup = times["original"] / times["fused"]
    return [benchmark.name, format_duration(times["fused"]), format_duration(times["original"]), f"{speedup:.2f}x"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_device_flag(parser)
    parser.add_argument("--seconds", type=float, default=3.0, help="time to spend on each model")
    args = parse_args_with_suites(parser, SUITES, argv)

    torch.manual_seed(0)
    table_rows = [
        run_benchmark(benchmark, args) for suite in args.suites or SUITES for benchmark in SUITES[suite](args.device)
    ]
    print(
        describe_machine(args.device), format_table(["model", "fused", "original", "speed-up"], table_rows), sep="\n\n"
    )


if __name__ == "__main__":
    main()
