"""The layers of a GPT. Each initialises itself in `reset_parameters`, so it can start on `meta`."""

import torch
from torch import nn

_SPREAD = 0.02


class _Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, spread: float = _SPREAD) -> None:
        self.spread = spread
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.spread)


class Embedding(nn.Module):
    """From tokens to vectors that also say where the tokens stand."""

    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(vocabulary, width))
        self.positions = nn.Parameter(torch.empty(context, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.tokens, std=_SPREAD)
        nn.init.normal_(self.positions, std=_SPREAD)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return nn.functional.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]


class Block(nn.Module):
    """Causal self-attention, then a perceptron, each normalised first and added to its input."""

    def __init__(self, width: int, heads: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        spread = _SPREAD / (2 * depth) ** 0.5  # the sum of all blocks keeps its size at any depth
        self.attention_norm = nn.LayerNorm(width)
        self.queries_keys_values = _Linear(width, 3 * width)
        self.attention_out = _Linear(width, width, spread)
        self.perceptron_norm = nn.LayerNorm(width)
        self.widen = _Linear(width, 4 * width)
        self.narrow = _Linear(4 * width, width, spread)
        self.dropout = nn.Dropout(dropout)

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        projected = self.queries_keys_values(self.attention_norm(stream))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        stream = stream + self.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)))
        hidden = nn.functional.gelu(self.widen(self.perceptron_norm(stream)))
        return stream + self.dropout(self.narrow(hidden))


class Head(nn.Module):
    """Scores each possible next token against its embedding, whose weights it shares."""

    def __init__(self, embedding: Embedding) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(embedding.tokens.shape[1])
        self.tokens = embedding.tokens

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(self.norm(stream), self.tokens)
