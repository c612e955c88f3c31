"""Loaders of the kinds that users bring, and a small training run on any of them.

Each sample is a pair of numbers: its index, and what its augmentation has drawn.
"""

import collections
import itertools
import logging
import os
import random
import signal
import warnings
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)

from engine import SimpleTrainer, comm, create_ddp_model
from engine.checkpoint import DetectionCheckpointer
from engine.config import get_cfg
from engine.data import build_train_loader
from engine.hooks import CallbackHook, PeriodicCheckpointer
from engine.utils import seed_all_rng

SIZE = 22  # in batches of 4, the last one is short


def noise():
    return torch.rand(()).item() + random.random() + np.random.randn()


def pair(index, drawn=0.0):
    return torch.tensor([index, drawn], dtype=torch.float32)


class Samples(Dataset):
    def __init__(self, draw=noise):
        self.draw, self.reads = draw, []

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.reads.append(index)
        return pair(index, self.draw())


class OwnNoise(Samples):
    def __init__(self):
        super().__init__(np.random.default_rng().random)


class LateNoise(Samples):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or random.Random(os.getpid())
        return pair(index, self.generator.random())


class WithEpoch(Samples):
    def set_epoch(self, epoch):
        self.draw = lambda: epoch


class Buckets:
    """A batch sampler that shuffles its buckets in place, each when it gets to it."""

    def __init__(self, shuffle):
        self.shuffle = shuffle
        self.buckets = [list(range(start, SIZE, 3)) for start in range(3)]

    def __len__(self):
        return 6

    def __iter__(self):
        for bucket in self.buckets:
            self.shuffle(bucket)
            yield from (bucket[:4], bucket[4:])


def torch_shuffle(items):
    items[:] = [items[index] for index in torch.randperm(len(items))]


class Eager:
    """A sampler that draws as soon as it is asked for an iterator, and counts its epochs."""

    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return SIZE

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(np.random.permutation(SIZE), self.epoch).tolist())


class Endless:
    def __iter__(self):
        while True:
            yield int(torch.randint(SIZE, ()))


class Unseeded(Eager):
    def __iter__(self):
        return iter(random.Random().sample(range(SIZE), SIZE))


def own_indices(size=SIZE):
    worker = get_worker_info()
    own = range(comm.get_rank(), size, comm.get_world_size())
    return list(own[worker.id :: worker.num_workers] if worker else own)


class Stream(IterableDataset):
    """It has no state, and shuffles with a global generator."""

    def __iter__(self):
        indices = own_indices()
        while indices:
            yield pair(indices.pop(random.randrange(len(indices))), noise())


class Positioned(IterableDataset):
    """It returns to its start at the end of a pass."""

    def __init__(self):
        self.position, self.reads = 0, []

    def __iter__(self):
        for index in own_indices()[self.position :]:
            self.position += 1
            self.reads.append(index)
            yield pair(index, noise())
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Restarting(Positioned):
    """It returns to its start when a pass begins, unless a state has just been loaded."""

    loaded = 0

    def __iter__(self):
        self.position, self.loaded = self.loaded, 0
        for index in own_indices()[self.position :]:
            self.position += 1
            yield pair(index, noise())

    def load_state_dict(self, state):
        self.loaded = state["position"]


class Buffered(Positioned):
    """Its state leaves out its shuffle buffer."""

    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) > 3:
                yield buffer.pop(random.randrange(4))
        yield from buffer


class Named(DataLoader):
    def __init__(self, name):
        super().__init__(Samples(), 4, shuffle=True, num_workers=1)
        self.name = name


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def forever(loader):
    while True:
        yield from loader


def built(workers=0, **arguments):
    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", workers])
    cfg.SOLVER.IMS_PER_BATCH = 2 * comm.get_world_size()
    return build_train_loader(cfg, **arguments)


def torchdata_loader(*args, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return StatefulDataLoader(*args, **options)


def distributed(**options):
    sampler = DistributedSampler(range(SIZE), comm.get_world_size(), comm.get_rank())
    return DataLoader(Samples(), 2, sampler=sampler, **options)


def shuffled(dataset=None, **options):
    return DataLoader(Samples() if dataset is None else dataset, 4, shuffle=True, **options)


def streaming(shuffle=False, **options):
    import datasets
    from datasets.distributed import split_dataset_by_node

    stream = datasets.Dataset.from_dict({"index": range(SIZE)}).to_iterable_dataset(4)
    stream = stream.shuffle(seed=0, buffer_size=6) if shuffle else stream
    stream = split_dataset_by_node(stream, comm.get_rank(), comm.get_world_size())
    return DataLoader(stream, 2, collate_fn=collate_records, **options)


def collate_records(records):
    return torch.stack([pair(int(record["index"]), noise()) for record in records])


def shards(folder, shuffle, **options):
    import webdataset

    paths = [f"{folder}/shard-{comm.get_rank()}-{number}.tar" for number in range(4)]
    for number, path in enumerate(paths):
        with webdataset.TarWriter(path) as shard:
            for index in range(number, SIZE, 4):
                shard.write({"__key__": str(index), "index": str(index).encode()})
    split = webdataset.split_by_node
    stream = webdataset.WebDataset(paths, shardshuffle=4, detshuffle=True, nodesplitter=split)
    stream = stream.shuffle(6) if shuffle == "clock" else stream.compose(webdataset.detshuffle(6))
    return DataLoader(stream, 2, collate_fn=collate_records, **options)


ONE, TWO = {"num_workers": 1}, {"num_workers": 2}
KEPT = TWO | {"persistent_workers": True}

# Each function takes a folder for its files.
MAP_STYLE = {
    "shuffled": lambda _: shuffled(),
    "shuffled, workers": lambda _: shuffled(**TWO),
    "shuffled, persistent": lambda _: shuffled(**KEPT),
    "own generator": lambda _: shuffled(generator=torch.Generator().manual_seed(comm.get_rank())),
    "own generator, workers": lambda _: shuffled(generator=torch.Generator().manual_seed(1), **ONE),
    "no batch size": lambda _: DataLoader(Samples(), None, shuffle=True),
    "distributed": lambda _: distributed(**ONE),
    "weighted": lambda _: DataLoader(Samples(), 4, sampler=WeightedRandomSampler(range(SIZE), 18)),
    "buckets, torch": lambda _: DataLoader(Samples(), batch_sampler=Buckets(torch_shuffle)),
    "buckets, torch, workers": lambda _: DataLoader(
        Samples(), batch_sampler=Buckets(torch_shuffle), **ONE
    ),
    "buckets, Python": lambda _: DataLoader(Samples(), batch_sampler=Buckets(random.shuffle)),
    "buckets, NumPy": lambda _: DataLoader(Samples(), batch_sampler=Buckets(np.random.shuffle)),
    "buckets, own generator": lambda _: DataLoader(
        Samples(), batch_sampler=Buckets(np.random.default_rng(3).shuffle)
    ),
    "eager": lambda _: DataLoader(Samples(), 4, sampler=Eager()),
    "eager, persistent": lambda _: DataLoader(Samples(), 4, sampler=Eager(), **KEPT),
    "endless": lambda _: DataLoader(Samples(), 4, sampler=Endless()),
    "data set's generator": lambda _: shuffled(Samples(random.Random(0).random)),
    "data set's generator, workers": lambda _: shuffled(OwnNoise(), **TWO),
    "late generator, workers": lambda _: shuffled(LateNoise(), **ONE),
    "set_epoch, persistent": lambda _: shuffled(WithEpoch(), **KEPT),
    "subclass": lambda _: Named("mine"),
    "torchdata": lambda _: torchdata_loader(Samples(), 4, shuffle=True, **ONE),
    "built, sampler": lambda _: built(1, dataset=Samples(), sampler=Eager()),
}
WITH_STATE = {
    "state": lambda _: DataLoader(Positioned(), 4),
    "state, workers": lambda _: DataLoader(Positioned(), 4, **TWO),
    "state, restarting": lambda _: DataLoader(Restarting(), 4),
    "state, restarting, persistent": lambda _: DataLoader(Restarting(), 4, **KEPT),
    "state, torchdata": lambda _: torchdata_loader(Positioned(), 4, **TWO),
    "state, built": lambda _: built(2, dataset=Positioned()),
}
WOUND = {
    "stream": lambda _: DataLoader(Stream(), 4),
    "stream, workers": lambda _: DataLoader(Stream(), 4, **TWO),
    "stream, torchdata": lambda _: torchdata_loader(Stream(), 4),
    "stream, built": lambda _: built(2, dataset=Stream()),
    "list": lambda _: [pair(index) for index in own_indices(10)],
    "generator": lambda _: forever(shuffled()),
    "cycle": lambda _: itertools.cycle(shuffled()),
    "wrapper": lambda _: Wrapper(shuffled(**ONE)),
    "wrapper, persistent": lambda _: Wrapper(shuffled(Samples(float), **KEPT)),
    "own __iter__": lambda _: Doubling(Samples(), 4, shuffle=True),
}
LIBRARIES = {
    "datasets": lambda _: streaming(),
    "datasets, workers": lambda _: streaming(**TWO),
    "datasets, persistent": lambda _: streaming(**KEPT),
    "webdataset": lambda folder: shards(folder, "seed"),
    "webdataset, persistent": lambda folder: shards(folder, "seed", **KEPT),
}
EXACT = MAP_STYLE | WITH_STATE | WOUND | LIBRARIES

# With each, words of its warning, and whether the first launch knows it.
INEXACT = {
    "out of order": (lambda _: shuffled(in_order=False, **TWO), "in_order=False", True),
    "buffer": (lambda _: DataLoader(Buffered(), 2), "shuffle buffer", True),
    "buffer, workers": (lambda _: DataLoader(Buffered(), 2, **ONE), "shuffle buffer", True),
    "datasets, shuffled": (lambda _: streaming(shuffle=True), "shuffle buffer", True),
    "webdataset, unseeded": (lambda folder: shards(folder, "clock"), "from the clock", True),
    "unseeded": (lambda _: DataLoader(Samples(), 4, sampler=Unseeded()), "not seeded", False),
    "wrapper, augmented": (lambda _: Wrapper(shuffled(**KEPT)), "persistent workers", False),
}


class Network(nn.Module):
    """It keeps the batches that it gets, and its dropout draws between them."""

    def __init__(self, dropout=0.5):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.Dropout(dropout), nn.Linear(4, 1))
        self.seen = []

    def forward(self, batch):
        self.seen.append(batch.reshape(-1, 2).tolist())
        return self.layers(batch / SIZE).square().mean()


class Outcome(NamedTuple):
    seen: list
    weights: list
    epochs: int
    warnings: str


@contextmanager
def collected_warnings():
    messages, handler = collections.deque(), logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("engine.data").addHandler(handler)
    logging.getLogger("engine.loop").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("engine.data").removeHandler(handler)
        logging.getLogger("engine.loop").removeHandler(handler)


def train(make_loader, steps, folder="", *hooks, dropout=0.5, period=0, **options):
    """Train up to `steps`. With a `folder`, resume from it and save in it."""
    seed_all_rng(comm.get_rank())
    network = Network(dropout)
    loader = make_loader()
    optimizer = torch.optim.SGD(network.parameters(), 0.05, momentum=0.9)
    with collected_warnings() as messages:
        trainer = SimpleTrainer(create_ddp_model(network), loader, optimizer, **options)
        trainer.register_hooks(hooks)
        if folder:
            saver = DetectionCheckpointer(trainer.model, folder, trainer=trainer)
            trainer.register_hooks([PeriodicCheckpointer(saver, period)])
            saver.resume_or_load("")
        trainer.train(trainer.finished_iter + 1, steps)
    weights = [each.tolist() for each in network.parameters()]
    return Outcome(network.seen, weights, trainer.finished_epochs, "\n".join(messages))


def indices_in(batches):
    return [[int(index) for index, _ in batch] for batch in batches]


def saved_trainer(folder):
    name = (folder / "last_checkpoint").read_text()
    return torch.load(folder / name, weights_only=True)["trainer"]


def killing_at(iteration):
    def kill(trainer):
        if trainer.iter == iteration:
            os.kill(os.getpid(), signal.SIGKILL)

    return CallbackHook(after_backward=kill)
