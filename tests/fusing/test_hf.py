"""`hf.fuse` gives the original model's loss and gradients, and warns if it cannot fuse the loss."""

import copy
import pickle
import warnings
from types import MethodType
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from language_models import (
    BART_CONFIG,
    CAUSAL_CONFIGS,
    COMMON_CONFIG,
    LABELS,
    MASKED_LM_CONFIGS,
    SEQ2SEQ_CONFIGS,
    TOKENS,
    assert_fused_step_matches,
    compute_regularized_loss,
    make_causal_lm,
    make_fused_copy,
    make_masked_lm,
    make_seq2seq_lm,
    run_step,
)
from reference import assert_close
from reference.buffers import LogitsRecorder

from torch_softmax.fusing import deferral
from torch_softmax.hf import fuse, log_probs
from torch_softmax.schedules import sizing

pytestmark = pytest.mark.filterwarnings("error:.*(builds its logits|is not fused)")


def assert_correct_but_unfused(original, reason, customize):
    """Assert that after `customize`, a fused copy gives the results of `original`, and one warning with `reason`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = customize(make_fused_copy(original))
        run_step(model)
        actual = run_step(model)
    expected = run_step(customize(original))
    assert type(actual.logits) is torch.Tensor
    assert_close([actual.logits], [expected.logits])
    assert_close(actual.loss_and_gradients, expected.loss_and_gradients)

    (message,) = [str(warning.message) for warning in caught if "not fused" in str(warning.message)]
    assert reason in message


@pytest.mark.parametrize("model_type", CAUSAL_CONFIGS)
def test_causal_model_is_fused(model_type):
    original = make_causal_lm(model_type)
    assert_fused_step_matches(original, make_fused_copy(original))


@pytest.mark.parametrize("model_type", [*MASKED_LM_CONFIGS, *SEQ2SEQ_CONFIGS])
def test_masked_or_seq2seq_model_is_fused(model_type):
    original = make_masked_lm(model_type) if model_type in MASKED_LM_CONFIGS else make_seq2seq_lm(model_type)
    assert_fused_step_matches(original, make_fused_copy(original))


def test_speech_model_is_fused():
    config = dict(
        vocab_size=97, num_mel_bins=8, max_source_positions=10, pad_token_id=0, bos_token_id=1, eos_token_id=2
    )
    original = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**config | BART_CONFIG)).train()
    assert_fused_step_matches(original, make_fused_copy(original), inputs=torch.randn(2, 8, 20))


def test_vision_language_model_is_fused():
    vision_sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision_sizes, image_size=8, patch_size=8),
        text_config=transformers.LlamaConfig(**COMMON_CONFIG),
        image_token_index=1,
    )
    original = transformers.LlavaForConditionalGeneration(config).train()
    tokens = TOKENS.index_fill(1, torch.tensor([0]), 1)
    assert_fused_step_matches(original, make_fused_copy(original), inputs=tokens, pixel_values=torch.rand(2, 3, 8, 8))


def rebind_forward(model):
    model.forward = MethodType(type(model).forward, model)
    return model


@pytest.mark.parametrize(
    "transform",
    [lambda model: pickle.loads(pickle.dumps(model)), rebind_forward, fuse],
    ids=["pickled", "forward rebound", "fused twice"],
)
def test_model_stays_fused_after_pickling_rebinding_or_fusing_again(transform):
    original = make_causal_lm()
    model = transform(make_fused_copy(original))
    assert_fused_step_matches(original, model)
    assert model.lm_head.weight is not original.lm_head.weight


def test_model_with_device_map_is_fused(tmp_path):
    original = make_causal_lm().eval()
    original.save_pretrained(tmp_path)
    device_map = {"model": "cpu", "lm_head": "disk"}
    model = type(original).from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "offloaded")
    fuse(model, evaluation=True)
    with LogitsRecorder(97) as recorder:
        output = model(TOKENS, labels=LABELS)
    assert recorder.shapes == []
    assert_close([output.loss], [original(TOKENS, labels=LABELS).loss])


def test_label_smoothing_and_z_loss_match_reference():
    original = make_causal_lm()
    model = make_fused_copy(original, label_smoothing=0.1, z_loss=0.01)
    original.loss_function = compute_regularized_loss
    assert_fused_step_matches(original, model)
    actual, expected = model.eval()(TOKENS, labels=LABELS), original.eval()(TOKENS, labels=LABELS)
    assert_close([actual.loss, actual.logits], [expected.loss, expected.logits])


def test_loss_options_apply_after_forward_is_reassigned():
    original = make_causal_lm()
    model = make_fused_copy(original, label_smoothing=0.1, z_loss=0.01)
    original.loss_function = compute_regularized_loss
    model.forward = MethodType(type(original).forward, model)
    for _ in range(2000):
        model.forward = model.forward
    assert_fused_step_matches(original, copy.deepcopy(model))


def test_loss_options_raise_if_invalid_or_if_loss_is_unfusable():
    with pytest.raises(RuntimeError, match="label_smoothing"), pytest.warns(UserWarning, match="`square`"):
        run_step(set_custom_loss(fuse(make_causal_lm(), label_smoothing=0.1)))
    with pytest.raises(ValueError, match="z_loss"):
        fuse(make_causal_lm(), z_loss=-1)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("model_type, shift", [("gemma2", 1), ("bert", 0), ("bart", 0)])
def test_log_probs_are_aligned_with_labels(model_type, shift, is_fused):
    make_model = {"gemma2": make_causal_lm, "bert": make_masked_lm, "bart": make_seq2seq_lm}[model_type]
    original = make_model(model_type).eval()
    model = make_fused_copy(original) if is_fused else copy.deepcopy(original)
    labels = TOKENS.masked_fill(TOKENS % 3 == 0, -100)
    with LogitsRecorder(97) as recorder:
        actual = log_probs(model, input_ids=TOKENS, labels=labels, temperature=0.7)
    assert recorder.shapes == []

    log_softmax = (original(TOKENS, labels=labels).logits / 0.7).log_softmax(-1).roll(shift, 1)
    is_valid = (labels != -100) & (torch.arange(9) >= shift)
    log_prob = log_softmax.gather(2, TOKENS[..., None])[..., 0] * is_valid
    entropy = -(log_softmax.exp() * log_softmax).sum(2) * is_valid
    assert_close([actual.log_prob, actual.entropy], [log_prob, entropy])
    assert torch.equal(actual.prediction, log_softmax.argmax(2).masked_fill(~is_valid, -1))
    (actual.log_prob + actual.entropy).sum().backward()
    (log_prob + entropy).sum().backward()
    assert_close([model.get_input_embeddings().weight.grad], [original.get_input_embeddings().weight.grad])
    assert (model.train()(TOKENS, labels=labels).logits is None) == is_fused


@pytest.mark.parametrize("is_fused", [False, True])
def test_log_probs_honor_logits_dtype(is_fused):
    model = make_causal_lm().bfloat16().eval()
    model.lm_head.weight.data *= 100  # logits near 30, which bfloat16 rounds by up to 0.125
    hidden = model.model(TOKENS).last_hidden_state
    expected = (hidden.double() @ model.lm_head.weight.double().T).log_softmax(-1)[:, :-1]
    expected = expected.gather(2, TOKENS[:, 1:, None])[..., 0]
    model = fuse(model) if is_fused else model
    with mock.patch.object(sizing, "has_native_bfloat16", lambda: True):  # otherwise the CPU never rounds the logits
        actual = log_probs(model, input_ids=TOKENS, labels=TOKENS, logits_dtype=torch.float32)
    torch.testing.assert_close(actual.log_prob[:, 1:].double(), expected, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="logits_dtype"):
        log_probs(model, input_ids=TOKENS, labels=TOKENS, logits_dtype=torch.float16)


def test_log_probs_honor_shift_labels():
    model = make_causal_lm().eval()
    expected = log_probs(model, input_ids=TOKENS, labels=LABELS)
    shift_labels = F.pad(LABELS[:, 1:], (0, 1), value=-100)
    for shift_labels_argument in None, shift_labels:
        torch.testing.assert_close(
            log_probs(model, input_ids=TOKENS, labels=LABELS, shift_labels=shift_labels_argument), expected
        )

    shift_labels[:, -1] = 5  # the first token of the next shard of a long sequence
    with pytest.raises(ValueError, match="shift_labels without labels"):
        log_probs(model, input_ids=TOKENS, labels=LABELS, shift_labels=shift_labels)
    actual = log_probs(model, input_ids=TOKENS, shift_labels=shift_labels).log_prob
    assert_close([actual], [-F.cross_entropy(model(TOKENS).logits.mT, shift_labels, reduction="none")])


def test_pretrained_model_is_fused_in_its_default_eval_mode(tmp_path):
    make_causal_lm("gemma2").save_pretrained(tmp_path)
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model = make_fused_copy(original)
    assert not model.training
    with LogitsRecorder(97) as recorder:
        actual = run_step(model)
    assert recorder.shapes == []
    expected = run_step(original)
    assert_close(actual.loss_and_gradients, expected.loss_and_gradients)
    model.lm_head.weight.data.zero_()  # simulates an optimiser step
    with pytest.warns(UserWarning, match="fuses its loss, but"):
        assert_close([actual.logits + 0], [expected.logits])
    with torch.no_grad():
        assert type(model(TOKENS, labels=LABELS).logits) is torch.Tensor


def test_eval_mode_returns_real_logits_at_weight_copy_limit(monkeypatch):
    monkeypatch.setattr(deferral, "WEIGHT_COPY_COUNT_THRESHOLD", 0)
    original = make_causal_lm().eval()
    with pytest.warns(UserWarning, match="fuses its loss, but builds"):
        actual = run_step(make_fused_copy(original))
    expected = run_step(original)
    assert type(actual.logits) is torch.Tensor
    assert_close([actual.logits, *actual.loss_and_gradients], [expected.logits, *expected.loss_and_gradients])


def test_eval_mode_compiles_as_one_graph_and_exports():
    torch.compiler.reset()
    original = make_causal_lm(num_hidden_layers=1, use_cache=False).eval()
    model = make_fused_copy(original)
    expected = original(TOKENS).logits
    with pytest.warns(UserWarning, match="fullgraph"):
        assert_close([torch.compile(model, backend="eager", fullgraph=True)(TOKENS).logits], [expected])
    assert_close([torch.export.export(model, (TOKENS,)).module()(TOKENS).logits], [expected])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
def test_fused_model_can_be_quantized_dynamically():
    original = make_causal_lm().eval()
    expected, actual = (
        torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})(TOKENS).logits
        for model in (original, make_fused_copy(original))
    )
    assert torch.equal(actual, expected)


def test_torch_func_gets_original_gradients_without_warning():
    def compute_gradients(model):
        def compute_loss(parameters):
            return torch.func.functional_call(model, parameters, (TOKENS,), {"labels": LABELS}).loss

        return list(torch.func.grad(compute_loss)(dict(model.named_parameters())).values())

    original = make_causal_lm(num_hidden_layers=1).eval()
    assert_close(compute_gradients(make_fused_copy(original)), compute_gradients(original))


def test_model_stays_fused_with_loss_arguments_autocast_checkpointing_and_resizing():
    original = make_causal_lm("gemma2")
    model = copy.deepcopy(make_fused_copy(original))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_fused_step_matches(original, model, num_items_in_batch=torch.tensor(50), shift_labels=TOKENS)
    with torch.autocast("cpu", torch.bfloat16):
        assert_fused_step_matches(original, model, tolerance=2**-5)
    model.activation_checkpointing_enable()
    assert_fused_step_matches(original, model, use_cache=False)
    for resized_model in original, model:
        torch.manual_seed(0)
        resized_model.resize_token_embeddings(120, mean_resizing=False)
    assert_fused_step_matches(original, model, use_cache=False)


def test_class_count_comes_from_weight_shape():
    """A head whose weight is replaced by one of another size keeps its old `out_features`."""
    original = make_causal_lm()
    model = make_fused_copy(original)
    model.lm_head.out_features = 50
    assert_fused_step_matches(original, model)


def test_fusing_does_not_change_eval_logits_or_generated_tokens_or_saved_model(tmp_path):
    original = make_causal_lm("cohere").eval()
    model = make_fused_copy(original)
    original_logits = original(TOKENS).logits
    assert torch.equal(model(TOKENS, labels=LABELS).logits, original_logits)

    generate_options = dict(max_new_tokens=4, do_sample=False)
    assert torch.equal(model.generate(TOKENS, **generate_options), original.generate(TOKENS, **generate_options))

    model.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(reloaded(TOKENS).logits, original_logits)


def test_evaluation_option_discards_logits_in_eval_mode():
    original = make_causal_lm("cohere").eval()
    model = fuse(make_fused_copy(original), evaluation=True)
    assert_fused_step_matches(original, model)

    loss, *_other_outputs = model(TOKENS, labels=LABELS, return_dict=False)
    assert_close([loss], [original(TOKENS, labels=LABELS).loss])


def test_forward_that_never_calls_head_warns():
    model = fuse(make_causal_lm())
    model.forward = lambda input_ids: model.model(input_ids).last_hidden_state @ model.lm_head.weight.T
    with pytest.warns(UserWarning, match="never calls the head.*TRL has its own chunked head") as caught:
        model(TOKENS)
    assert "builds its logits" not in str(caught[0].message)


def test_loss_that_bypasses_head_warns_with_advice():
    model = fuse(make_causal_lm())
    model.forward = lambda input_ids, labels: model.model(input_ids).last_hidden_state.sum()
    with pytest.warns(UserWarning, match="bypasses the head.*TRL has its own chunked head") as caught:
        model(TOKENS, labels=LABELS)
    assert "builds its logits" not in str(caught[0].message)


def add_lora(model, target_modules=("q_proj",), **lora_options):
    torch.manual_seed(2)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=list(target_modules), init_lora_weights=False, **lora_options
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    "lora_options",
    [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}],
    ids=["LoRA on attention", "trainable copy of head", "LoRA on head"],
)
def test_model_is_fused_whether_lora_is_added_before_or_after_fuse(lora_options):
    base = make_causal_lm()
    adapted_first = fuse(add_lora(copy.deepcopy(base), **lora_options))
    fused_first = add_lora(make_fused_copy(base), **lora_options)
    original = add_lora(base, **lora_options)
    assert_fused_step_matches(original, adapted_first)
    assert_fused_step_matches(original, fused_first)


def test_log_probs_omit_virtual_tokens_of_prompt_tuning():
    model = peft.get_peft_model(make_causal_lm(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    actual = log_probs(model, input_ids=TOKENS, labels=LABELS)
    assert_close([-actual.log_prob[LABELS != -100].mean()], [model(TOKENS, labels=LABELS).loss])


def set_custom_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


def add_logits_relu_hook(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.relu())
    return model


@pytest.mark.parametrize("customize, reason", [(set_custom_loss, "`square`"), (add_logits_relu_hook, "`relu`")])
def test_unfusable_model_is_correct_and_warns_once(customize, reason):
    assert_correct_but_unfused(make_causal_lm(), reason, customize)


def test_logits_stored_by_hook_are_unchanged_by_weight_update():
    original = make_causal_lm()
    model = make_fused_copy(original)
    stored_logits = []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: stored_logits.append(logits))
    assert_fused_step_matches(original, model)
    model.lm_head.weight.data.zero_()
    assert_close(stored_logits[0].topk(3), run_step(original).logits.topk(3))


def test_compiled_model_is_fused():
    original = make_causal_lm("gemma2", num_hidden_layers=1)
    actual = run_step(torch.compile(make_fused_copy(original), backend="aot_eager"))
    assert actual.logits is None
    assert_close(actual.loss_and_gradients, run_step(original).loss_and_gradients)


def test_data_parallel_replica_has_its_own_forward():
    model = copy.deepcopy(fuse(make_causal_lm()))
    replica = model._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica
    assert model.forward.__self__ is model


def test_setting_a_loss_option_on_the_head_raises():
    model = fuse(make_causal_lm())
    model.lm_head.label_smoothing = 0.1
    with pytest.raises(ValueError, match="no loss options"):
        run_step(model)


def test_model_without_language_model_head_raises():
    with pytest.raises(TypeError, match="language-model head"):
        fuse(torch.nn.Linear(2, 2))
