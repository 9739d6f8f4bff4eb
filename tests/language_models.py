"""Tiny transformers models with random weights, and helpers that compare a fused copy with the original."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from reference import assert_close
from reference.buffers import LogitsRecorder

from torch_softmax.hf import fuse

# A `*_CONFIG` holds keyword arguments for a transformers configuration. A `*_CONFIGS` has one for each model type.
COMMON_CONFIG = dict(
    vocab_size=97,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
ATTENTION_CONFIG = dict(num_key_value_heads=2, head_dim=8)
CAUSAL_CONFIGS = {
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "olmo2", "starcoder2"], ATTENTION_CONFIG
    ),
    **dict.fromkeys(["gpt2", "gpt_neox", "bloom", "falcon", "phi", "phi3"], {}),
    "opt": dict(ffn_dim=48, word_embed_proj_dim=32),
    "gemma2": ATTENTION_CONFIG | dict(final_logit_softcapping=0.3),
    "cohere": dict(logit_scale=3.0),
    "granite": dict(logits_scaling=0.2),
    "mixtral": ATTENTION_CONFIG | dict(num_local_experts=4, output_router_logits=True),
    "qwen3_moe": ATTENTION_CONFIG | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "mamba": dict(state_size=4),
}
TOKENS = torch.randint(3, 97, (2, 9), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(torch.arange(9) < 3, -100)
T5_CONFIG = dict(d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, decoder_start_token_id=0)
BART_CONFIG = dict(
    d_model=32,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=48,
    decoder_ffn_dim=48,
    decoder_start_token_id=1,
)
MASKED_LM_CONFIGS = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "electra", "albert", "deberta-v2", "mpnet"], {}),
    "distilbert": dict(hidden_dim=48),
    "modernbert": dict(cls_token_id=1, sep_token_id=2),
    "esm": dict(mask_token_id=3),
}
SEQ2SEQ_CONFIGS = {
    **dict.fromkeys(["t5", "mt5"], T5_CONFIG),
    **dict.fromkeys(["bart", "mbart", "pegasus", "marian", "m2m_100"], BART_CONFIG),
}


def make_causal_lm(model_type="llama", **overrides):
    config = transformers.AutoConfig.for_model(
        model_type, **COMMON_CONFIG | CAUSAL_CONFIGS.get(model_type, {}) | overrides
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def make_masked_lm(model_type):
    config = transformers.AutoConfig.for_model(model_type, **COMMON_CONFIG | MASKED_LM_CONFIGS[model_type])
    return transformers.AutoModelForMaskedLM.from_config(config).train()


def make_seq2seq_lm(model_type):
    vocabulary_config = dict(vocab_size=97, pad_token_id=0, eos_token_id=2)
    config = transformers.AutoConfig.for_model(model_type, **vocabulary_config | SEQ2SEQ_CONFIGS[model_type])
    return transformers.AutoModelForSeq2SeqLM.from_config(config).train()


def make_fused_copy(model, **options):
    return fuse(copy.deepcopy(model), **options)


class StepResult(NamedTuple):
    logits: torch.Tensor | None
    loss_and_gradients: list[torch.Tensor]


def run_step(model, inputs=TOKENS, **model_kwargs):
    """Run forward with `LABELS` and then backward, without updating the weights."""
    torch.manual_seed(1)
    output = model(inputs, labels=LABELS, **model_kwargs)
    model.zero_grad()
    output.loss.backward()
    # Compare gradients per layer, not per parameter: that of the key projection's bias is zero up to rounding error.
    gradients = []
    for layer in model.modules():
        parameters = [parameter for parameter in layer.parameters(recurse=False) if parameter.grad is not None]
        if parameters:
            gradients.append(torch.cat([parameter.grad.flatten() for parameter in parameters]))
    return StepResult(output.logits, [output.loss, *gradients])


def assert_fused_step_matches(original, model, tolerance=1e-5, **model_kwargs):
    """Assert that a step of `model` materialises no logits, and gives the loss and gradients of `original`."""
    with LogitsRecorder(97) as recorder:
        actual = run_step(model, **model_kwargs)
    expected = run_step(original, **model_kwargs)
    assert recorder.shapes == []
    assert actual.logits is None
    assert_close(actual.loss_and_gradients, expected.loss_and_gradients, tolerance)


def compute_regularized_loss(logits, labels, **_):
    """Return the reference causal loss for `label_smoothing=0.1` and `z_loss=0.01`."""
    logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    z_loss = logits.logsumexp(1)[labels != -100].square().mean()
    return F.cross_entropy(logits, labels, label_smoothing=0.1) + 0.01 * z_loss
