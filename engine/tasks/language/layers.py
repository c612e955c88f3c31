"""The layers of a GPT. Each has `reset_parameters`, so it can be built on the meta device."""

import torch
from torch import nn

_INIT_STD = 0.02


class _Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, std: float = _INIT_STD) -> None:
        self.std = std
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)


class Embedding(nn.Module):
    """The sum of learned token and position embeddings."""

    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(vocabulary, width))
        self.positions = nn.Parameter(torch.empty(context, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.tokens, std=_INIT_STD)
        nn.init.normal_(self.positions, std=_INIT_STD)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return nn.functional.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]


class Block(nn.Module):
    """A pre-norm transformer block: causal self-attention and an MLP, each with a residual."""

    def __init__(self, width: int, heads: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, width // heads
        std = _INIT_STD / (2 * depth) ** 0.5  # the residual sum keeps its variance at any depth
        self.attention_norm = nn.LayerNorm(width)
        self.queries_keys_values = _Linear(width, 3 * width)
        self.attention_out = _Linear(width, width, std)
        self.perceptron_norm = nn.LayerNorm(width)
        self.widen = _Linear(width, 4 * width)
        self.narrow = _Linear(4 * width, width, std)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = self.queries_keys_values(self.attention_norm(x))
        # Under tensor parallelism, a rank has only some of the heads.
        query, key, value = projected.unflatten(-1, (3, -1, self.head_dim)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)))
        hidden = nn.functional.gelu(self.widen(self.perceptron_norm(x)))
        return x + self.dropout(self.narrow(hidden))


class Head(nn.Module):
    """The output layer, whose weights are tied to the token embedding."""

    def __init__(self, embedding: Embedding) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(embedding.tokens.shape[1])
        self.tokens = embedding.tokens

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(self.norm(x), self.tokens)
