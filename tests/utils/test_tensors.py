"""Batches of any container reach the model as they were made, with their tensors on its device."""

import collections
import dataclasses
import types
from collections.abc import Mapping, MutableMapping
from typing import NamedTuple

import attrs
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

from engine import SimpleTrainer, comm
from engine.config import get_cfg
from engine.data import build_train_loader
from engine.data.readers.digests import digest
from engine.evaluation import inference_on_dataset
from engine.parallel import build_strategy
from engine.parallel.splitting import split_batch
from engine.utils import map_tensors, to_device
from engine.utils.tensors import tensors_in
from tests.runs import two_gpus


class Tagged:
    """Gives a collection a required argument and attributes of its own."""

    def __init__(self, tag, content):
        super().__init__(content)
        self.tag = tag


class TaggedDict(Tagged, dict): ...


class TaggedList(Tagged, list): ...


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class ItemAttributes(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    def __reduce__(self):
        return type(self), (dict(self),)


class ReadOnly(Mapping):
    def __init__(self, tag, items):
        self.tag, self._items = tag, items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Writable(ReadOnly, MutableMapping):
    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]


class Typed(NamedTuple):
    x: torch.Tensor
    name: str = "typed"


class Padded(NamedTuple):
    x: torch.Tensor
    lengths: torch.Tensor

    def to(self, device):
        return self._replace(x=self.x.to(device))


class Derived(collections.namedtuple("Derived", "x twice")):
    def __new__(cls, x):
        self = super().__new__(cls, x, 2 * x)
        self.thrice = 3 * x
        return self

    def __getnewargs__(self):
        return (self.x,)


class Spread(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)

    def __getnewargs__(self):
        return tuple(self)


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Frozen:
    x: torch.Tensor


@dataclasses.dataclass
class Computed:
    x: torch.Tensor
    scale: dataclasses.InitVar[int]
    unset: torch.Tensor = dataclasses.field(init=False, repr=False)
    constant: torch.Tensor = dataclasses.field(init=False, default=torch.ones(()))

    def __post_init__(self, scale):
        self.x, self.mask = self.x * scale, self.x > 1


@dataclasses.dataclass
class Fields(ReadOnly):
    x: torch.Tensor
    _items = property(vars)


@attrs.frozen
class Declared:
    x: torch.Tensor = attrs.field(converter=torch.neg)


class Node:
    def __init__(self, x):
        self.x = x


def encoding(x):
    from transformers import BatchEncoding

    return BatchEncoding({"x": x}, n_sequences=2)


def model_output(x):
    from transformers.utils import ModelOutput

    return ModelOutput(x=x)


# How to make each batch from a tensor, and how a model reads its tensors and other values.
BATCHES = {
    "OrderedDict": (lambda x: collections.OrderedDict(z=1, x=x), lambda b: [*b, b["x"]]),
    "defaultdict": (
        lambda x: collections.defaultdict(list, x=x),
        lambda b: [b["x"], b.default_factory],
    ),
    "Counter": (lambda x: [x, collections.Counter("aab")], lambda b: [b[0], b[1].most_common()]),
    "dict subclass": (lambda x: TaggedDict(-x, {"x": x}), lambda b: [b.tag, b["x"]]),
    "own __dict__": (lambda x: OwnAttributes(x=x), lambda b: [b.x, vars(b) is b]),
    "__getattr__": (lambda x: ItemAttributes(x=x), lambda b: [b.x, *b]),
    "UserDict": (lambda x: collections.UserDict(x=x), lambda b: [b["x"]]),
    "ChainMap": (
        lambda x: collections.ChainMap({"x": x}, {"y": -x}),
        lambda b: [b["x"], b.maps[1]["y"]],
    ),
    "Mapping": (lambda x: ReadOnly("tag", {"x": x}), lambda b: [b.tag, b["x"]]),
    "MutableMapping": (lambda x: Writable("tag", {"x": x}), lambda b: [b.tag, b["x"]]),
    "MappingProxyType": (lambda x: types.MappingProxyType({"x": x}), lambda b: [b["x"]]),
    "list subclass": (lambda x: TaggedList(-x, [x]), lambda b: [b.tag, *b]),
    "UserList": (lambda x: collections.UserList([x]), list),
    "tuple subclass": (lambda x: Spread(x, -x), list),
    "NamedTuple": (Typed, list),
    "own to": (lambda x: Padded(x, -x), lambda b: [b.x, b.lengths.tolist(), b.lengths.is_cpu]),
    "own __new__": (Derived, lambda b: [*b, b.thrice]),
    "return_types": (lambda x: x.max(1), lambda b: [b.values, b.indices]),
    "deque": (lambda x: collections.deque([x], 3), lambda b: [*b, b.maxlen]),
    "set": (lambda x: (x, {x}, frozenset([-x])), lambda b: [*b[1], *b[2], *map(type, b)]),
    "SimpleNamespace": (
        lambda x: types.SimpleNamespace(x=x, s=x.shape[1:]),
        lambda b: [b.x, repr(b.s)],
    ),
    "frozen": (lambda x: Frozen(x=x), lambda b: [b.x]),
    "InitVar": (lambda x: Computed(x, 2), lambda b: [b.x, b.mask, b.constant, hasattr(b, "unset")]),
    "data class and Mapping": (Fields, lambda b: [b.x, b["x"] is b.x]),
    "attrs": (Declared, lambda b: [b.x]),
    "twice": (lambda x: {"x": x, "y": (x,)}, lambda b: [b["x"]]),
    "expanded": (lambda x: [x[:1].expand(4, 2)], list),
    "packed": (lambda x: pack_sequence(list(x)), lambda b: [b.data, b.batch_sizes.is_cpu]),
    "sparse": (lambda x: [x.to_sparse()], lambda b: [b[0].values(), b[0].layout]),
    "nested": (
        lambda x: [torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)],
        lambda b: [b[0].values()],
    ),
}
HUGGING_FACE = {
    "BatchEncoding": (encoding, lambda b: [b.x, b.n_sequences]),
    "ModelOutput": (model_output, lambda b: [b[0], b["x"] is b.x]),
}
ALL = BATCHES | HUGGING_FACE
PICKLABLE = [kind for kind in BATCHES if kind not in ("own __dict__", "MappingProxyType")]
X = torch.arange(8.0).view(4, 2)


def make(kind):
    return ALL[kind][0](X.clone())


def assert_as_made(kind, batch, device, x=X):
    read, made = ALL[kind][1], ALL[kind][0](x)
    assert type(batch) is type(made), kind
    for got, expected in zip(read(batch), read(made), strict=True):
        if isinstance(expected, torch.Tensor):
            assert got.device.type == device and (got.is_meta or got.cpu().equal(expected)), kind
        else:
            assert got == expected, kind


class Checks(nn.Linear):
    """Expects a batch of each of `kinds`, in turn."""

    def __init__(self, kinds):
        super().__init__(1, 1)
        self.kinds, self.calls = kinds, 0

    def forward(self, batch):
        assert_as_made(self.kinds[self.calls % len(self.kinds)], batch, self.weight.device.type)
        self.calls += 1
        return self.weight.sum() + self.bias.sum()


def train_and_evaluate(model, loader):
    steps = len(model.kinds)
    SimpleTrainer(model, loader, torch.optim.SGD(model.parameters(), lr=0.1)).train(0, steps)
    inference_on_dataset(model, loader, None)
    assert model.calls == 2 * steps


@pytest.mark.parametrize("kind", ALL)
def test_a_batch_moves_as_it_was_made_and_the_users_own_stays(kind):
    batch = make(kind)
    assert_as_made(kind, to_device(batch, "meta"), "meta")
    assert_as_made(kind, batch, "cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("workers", [0, 1])
def test_through_torchs_loader_with_pinning(device, workers):
    kinds = PICKLABLE if workers else list(BATCHES)
    options = {"collate_fn": make, "num_workers": workers, "pin_memory": device == "cuda"}
    train_and_evaluate(Checks(kinds).to(device), DataLoader(kinds, None, **options))


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_through_our_loader(workers):
    kinds = PICKLABLE if workers else list(BATCHES)
    cfg, remaining = get_cfg(), iter(kinds * 2)
    cfg.merge_from_list(["SEED", 0, "SOLVER.IMS_PER_BATCH", 1, "DATALOADER.NUM_WORKERS", workers])
    loader = build_train_loader(cfg, dataset=[0], collate_fn=lambda _: make(next(remaining)))
    model = Checks(kinds).cuda()
    SimpleTrainer(model, loader, torch.optim.SGD(model.parameters(), lr=0.1)).train(0, len(kinds))
    assert model.calls == len(kinds)


def under_each_strategy():
    for strategy in ("ddp", "fsdp"):
        cfg = get_cfg()
        cfg.merge_from_list(["PARALLEL.STRATEGY", strategy, "MODEL.DEVICE", "cuda"])
        model = build_strategy(cfg).prepare(Checks(list(BATCHES)).cuda())
        train_and_evaluate(model, list(map(make, BATCHES)))
    return comm.get_rank()


@pytest.mark.cuda
@two_gpus
def test_through_the_wrappers_of_two_ranks(run_ranks):
    assert run_ranks(under_each_strategy, 2, device="cuda") == [0, 1]


@pytest.mark.parametrize("kind", sorted(ALL.keys() - {"packed", "sparse", "nested", "expanded"}))
def test_dp_splits_a_batch_as_if_its_halves_had_been_made(kind):
    for share, half in zip(split_batch(make(kind), 2), X.chunk(2), strict=True):
        assert_as_made(kind, share, "cpu", half)


def test_dp_splits_the_lists_of_samples_in_any_container():
    samples = [{"x": x} for x in X]
    batch = types.SimpleNamespace(x=X, names=list("abcd"), samples=samples, axes=["x", "y"])
    _, share = split_batch(batch, 2)
    assert (share.names, share.samples, share.axes) == (["c", "d"], samples[2:], ["x", "y"])
    _, share = split_batch(TaggedList("tag", samples), 2)
    assert (share, share.tag) == (samples[2:], "tag")


@pytest.mark.parametrize("kind", ["attrs", "deque", "frozen"])
def test_checksums_tell_batches_apart(kind):
    assert digest(make(kind)) == digest(make(kind)) != digest(BATCHES[kind][0](X + 1))


def test_a_tensor_that_occurs_twice_stays_one():
    moved = to_device(make("twice"), "meta")
    assert moved["x"] is moved["y"][0] and len(tensors_in(moved)) == 2


def test_any_other_object_is_passed_as_it_is():
    node = Node(X)
    moved = to_device({"nodes": [node], "labels": {node: X}}, "meta")
    assert moved["nodes"][0] is node and moved["labels"][node].is_meta and node.x is X


def test_only_data_is_searched_and_cycles_and_long_chains_end():
    chain = None
    for _ in range(2000):
        chain = types.SimpleNamespace(rest=chain)
    batch = types.SimpleNamespace(x=X, chain=chain, dataset=TensorDataset(X), library=torch)
    batch.itself = batch
    moved = to_device(batch, "meta")
    assert moved.x.is_meta and moved.chain is chain and moved.dataset is batch.dataset
    assert to_device(batch, "cpu") is batch


def test_a_mapping_that_computes_its_values_becomes_a_dict_only_if_they_must_change():
    class Lazy(ReadOnly):
        def __getitem__(self, key):
            return torch.tensor(self._items[key])

    batch = Lazy("tag", {"x": [1.0]})
    assert type(to_device(batch, "cpu")) is Lazy and to_device(batch, "meta")["x"].is_meta


@pytest.mark.parametrize("kind", ["OrderedDict", "UserDict", "MutableMapping", "dict subclass"])
def test_a_model_that_pops_from_its_batch_leaves_the_users_own(kind):
    batch = make(kind)
    map_tensors(lambda tensor: tensor, batch).pop("x")
    assert "x" in batch
