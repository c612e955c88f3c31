"""Runs a model on fake tensors, which have shapes but take no memory.

`FakeTensor` is private. The public `meta` device would not select the CPU's or CUDA's kernels.
"""

from contextlib import suppress
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

from .torch_internals import OperatorMode, flatten_tensors, result_types, writes_in_place

_SMALL_BYTES = 64 * 1024
_META = torch.device("meta")
_COPY = torch.ops.aten.copy_.default
_COMMON_VIEWS = {
    getattr(torch.ops.aten, name).default
    for name in ("as_strided", "detach", "permute", "t", "view")
} | {torch.ops.aten.slice.Tensor}
_READ_VALUE = torch.ops.aten._local_scalar_dense.default


class FakeLargeTensors(OperatorMode):
    """A context in which large or uninitialized tensors, and results computed from them, are fake.

    Small tensors stay real, because torch keeps state in them: DDP's bucket order, a device mesh,
    an optimizer's step count. Reading the values of a fake tensor raises an error.

    Attributes:
        building: while this is set, the truth value of a fake tensor is False instead of an error.
            Initializers such as `trunc_normal_` draw again until no value is out of range.
    """

    def __init__(self) -> None:
        super().__init__()
        self.building = True
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._real_calls: set[Any] = set()  # a trial in the fake mode takes milliseconds

    def like(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A new fake tensor with the shape, strides and dtype of `tensor`."""
        # A tracker ignores operators inside the fake mode, but it sees the clone.
        return self._faked(torch.empty_like, (tensor,), {"device": device}).clone()

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._result(operator, args, kwargs)
        # `Module.to` swaps fake parameters, which fails while this memo refers to them.
        self._fake_mode.fake_tensor_converter.tensor_memo.clear()
        return result

    def _result(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = flatten_tensors(*args, *kwargs.values())
        if any(map(is_fake, inputs)):
            if operator is _READ_VALUE and self.building and inputs[0].dtype == torch.bool:
                return False
            if writes_in_place(operator) and not result_types(operator):
                return None  # there are no values to change, and not all such kernels can be faked
            if operator is _COPY and is_fake(args[0]):
                return args[0]
            if operator in _COMMON_VIEWS and args[0].layout == torch.strided:
                return self._view(operator, args, kwargs)
        elif _makes_tensors(operator) and not _stays_on_meta(inputs, kwargs):
            return self._new_tensors(operator, inputs, args, kwargs)
        return operator(*args, **kwargs)

    def _new_tensors(
        self, operator: Any, inputs: list[torch.Tensor], args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        """Return the result for real inputs, which is fake if it is large or uninitialized."""
        if (call := _signature(operator, args, kwargs)) not in self._real_calls:
            with suppress(RuntimeError, NotImplementedError):  # its shape depends on the values
                result = self._faked(operator, args, kwargs)
                if _is_worth_faking(operator, inputs, flatten_tensors(result)):
                    return result
            self._real_calls.add(call)
        return operator(*args, **kwargs)

    def _view(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FakeTensor:
        """Half of a sharded model's operators are views, which are the same on every device."""
        with in_kernel_invocation_manager(args[0].fake_mode):
            on_meta = operator(*args, **kwargs)
        return FakeTensor(args[0].fake_mode, on_meta, args[0].fake_device)

    def _faked(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._fake_mode:
            return function(*args, **kwargs)


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def _signature(*values: Any) -> tuple[Any, ...]:
    """Return a key that is equal for calls whose results have the same sizes."""

    def of(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return (value.dtype, value.device, None if value.is_nested else value.shape)
        if isinstance(value, dict):
            return _signature(*value.items())
        return _signature(*value) if isinstance(value, list | tuple) else repr(value)

    return tuple(map(of, values))


def _makes_tensors(operator: Any) -> bool:
    if operator.namespace != "aten" or operator.is_view or writes_in_place(operator):
        return False
    return any("Tensor" in kind for kind in result_types(operator))


def _stays_on_meta(inputs: list[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    """A model that was built on meta gets its storage from calls such as `empty_like(device=)`."""
    return any(tensor.is_meta for tensor in inputs) and kwargs.get("device") in (None, _META)


def _is_worth_faking(operator: Any, inputs: list[torch.Tensor], made: list[torch.Tensor]) -> bool:
    if any(tensor.is_meta for tensor in made):
        return False
    if "empty" in operator.__name__ and made[0].is_floating_point():
        return True
    # Real data that a model reads as it is built, such as labels to count, must keep its values.
    data_bytes = sum(_bytes(tensor) for tensor in inputs if not tensor.is_floating_point())
    return sum(map(_bytes, made)) > max(_SMALL_BYTES, 8 * data_bytes)


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
