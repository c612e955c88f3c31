"""Rows of tokens of very unequal length, and their batches for a transformers model."""

import torch
from torch import nn


def rows(count=12):
    generator = torch.Generator().manual_seed(1)
    lengths = [2, 3, 40, 2, 5, 31, 4, 3, 2, 25, 7, 3][:count]
    return [torch.randint(3, 32, (length,), generator=generator) for length in lengths]


def collate(rows):
    from transformers import BatchEncoding

    labels = nn.utils.rnn.pad_sequence(rows, True, -100)
    return BatchEncoding(
        {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}
    )
