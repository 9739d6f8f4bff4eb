"""A fused model trains like the original under transformers' `Trainer` and under Accelerate."""

import accelerate
import pytest
import torch
import torch.nn.functional as F
import transformers
from language_models import (
    TOKENS,
    assert_fused_step_matches,
    compute_regularized_loss,
    make_causal_lm,
    make_fused_copy,
    run_step,
)
from reference import assert_close
from reference.buffers import LogitsRecorder

from torch_softmax.hf import fuse

pytestmark = pytest.mark.filterwarnings("error:.*(builds its logits|is not fused)")


@pytest.fixture
def reset_accelerator_state():
    """Reset `AcceleratorState`, a singleton that otherwise keeps the first `mixed_precision` for the whole process."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_loss_options_apply_after_accelerate_prepares_and_unwraps_model(reset_accelerator_state):
    original = make_causal_lm()
    model = make_fused_copy(original, label_smoothing=0.1, z_loss=0.01)
    original.loss_function = compute_regularized_loss
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    model = accelerator.prepare(model)
    assert run_step(model).logits is None
    assert_fused_step_matches(original, accelerator.unwrap_model(model, keep_fp32_wrapper=False))


def test_trainer_with_gradient_accumulation_matches_original(tmp_path):
    dataset = []
    for index, tokens in enumerate(torch.randint(3, 97, (16, 9))):
        is_prompt = torch.arange(9) < index % 7
        dataset.append({"input_ids": tokens, "labels": tokens.masked_fill(is_prompt, -100)})

    original = make_causal_lm()
    model = make_fused_copy(original)
    untrained_weight = model.lm_head.weight.detach().clone()
    recorded_logits = []
    model.register_forward_hook(lambda module, inputs, output: recorded_logits.append(output.logits))

    training_options = dict(
        per_device_train_batch_size=2, gradient_accumulation_steps=4, optim="sgd", learning_rate=0.5
    )
    for trained_model in original, model:
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=True, save_strategy="no", report_to=[], **training_options
        )
        transformers.Trainer(trained_model, arguments, train_dataset=dataset).train()

    assert recorded_logits
    assert all(logits is None for logits in recorded_logits)
    assert not torch.allclose(model.lm_head.weight, untrained_weight, atol=1e-3)
    assert_close(list(model.parameters()), list(original.parameters()))


def make_trainer(model, output_directory, compute_loss_func=None, **training_options):
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]
    arguments = transformers.TrainingArguments(
        output_directory, use_cpu=True, save_strategy="no", report_to=[], max_steps=2, **training_options
    )
    return transformers.Trainer(model, arguments, train_dataset=dataset, compute_loss_func=compute_loss_func)


def test_trainer_with_custom_loss_function_is_fused(tmp_path):
    def compute_loss(output, labels, num_items_in_batch):
        return F.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:])

    original = make_causal_lm()
    with LogitsRecorder(97) as recorder:
        actual = make_trainer(make_fused_copy(original), tmp_path, compute_loss).train().training_loss
    assert recorder.shapes == []
    assert actual == pytest.approx(make_trainer(original, tmp_path, compute_loss).train().training_loss)


def test_trainer_label_smoothing_warns_with_advice(tmp_path):
    with pytest.warns(UserWarning, match="pass label_smoothing to hf.fuse"):
        make_trainer(fuse(make_causal_lm()), tmp_path, label_smoothing_factor=0.1).train()


@pytest.mark.parametrize("uses_bfloat16", [False, True], ids=["float32", "bfloat16"])
def test_trainer_predict_raises_with_evaluation_true(tmp_path, uses_bfloat16, reset_accelerator_state):
    trainer = make_trainer(fuse(make_causal_lm(), evaluation=True), tmp_path, bf16=uses_bfloat16)
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] > 0
    with pytest.raises(RuntimeError, match="evaluation=False"):
        trainer.predict(trainer.train_dataset)
