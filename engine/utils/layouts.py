"""How a tensor's elements lie in memory."""

import torch


def is_strided(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is neither sparse, nested nor quantized."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether the elements fill one block of memory, in any order. A slice's may not."""
    if not is_strided(tensor):
        return False
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous()


def is_expanded(tensor: torch.Tensor) -> bool:
    """Return whether several elements share their memory, as after `expand`."""
    return is_strided(tensor) and 0 in strides_of(tensor)


def strides_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the strides that matter, which are those of the dimensions longer than 1."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple(stride for size, stride in pairs if size > 1 and tensor.numel())
