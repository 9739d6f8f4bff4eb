"""A small GPT with a tied head, which returns its logits and, given targets, its loss too."""

import torch
import torch.nn.functional as F
from torch import nn

K = 53  # the vocabulary size
TOKENS = torch.randint(K, (2, 9), generator=torch.Generator().manual_seed(0))


class TransformerBlock(nn.Module):
    def __init__(self, feature_count):
        super().__init__()
        self.norm = nn.LayerNorm(feature_count)
        self.attention = nn.Linear(feature_count, 3 * feature_count)
        self.projection = nn.Linear(feature_count, feature_count)
        self.mlp = nn.Sequential(
            nn.Linear(feature_count, 4 * feature_count), nn.GELU(), nn.Linear(4 * feature_count, feature_count)
        )

    def forward(self, x):
        query, key, value = self.attention(self.norm(x)).chunk(3, dim=-1)
        x = x + self.projection(F.scaled_dot_product_attention(query, key, value, is_causal=True))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, feature_count=16):
        super().__init__()
        self.embedding = nn.Embedding(K, feature_count)
        self.blocks = nn.ModuleList([TransformerBlock(feature_count), TransformerBlock(feature_count)])
        self.lm_head = nn.Linear(feature_count, K, bias=False)
        self.embedding.weight = self.lm_head.weight

    def forward(self, tokens, targets=None):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        logits = self.lm_head(x)
        if targets is None:
            return logits
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.reshape(-1), ignore_index=-1)


def compute_loss_in_forward(model, tokens=TOKENS):
    """Return the next-token loss, computed inside the model's `forward`."""
    _, loss = model(tokens[:, :-1], tokens[:, 1:])
    return loss


def compute_loss_after_forward(model, tokens=TOKENS):
    """Return the next-token loss, computed from the logits that the model returns."""
    return nn.CrossEntropyLoss()(model(tokens)[:, :-1].transpose(1, 2), tokens[:, 1:])
