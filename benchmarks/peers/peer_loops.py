"""The training loops of the hand-written baseline and of each peer. Each job runs this script.

It must not import Hookline, which would count toward the peers' memory and start-up time, and which
Detectron2's environment need not have.
"""

import argparse
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate


class StepTimer:
    """Blocks a training loop until `Job.run_steps` asks for steps, and reports their time."""

    def __init__(self, address: str, model: nn.Module) -> None:
        self._control = Client(address, "AF_UNIX")
        self._last_layer = list(model.parameters())[-2:]
        self._initial = self._weights()
        self._steps_left = self._timed_steps = 0
        self._start = 0.0

    def wait_for_turn(self, untimed_steps: int = 0) -> None:
        """Block until the job's next turn. Call this once before the first step."""
        self._timed_steps = self._control.recv()
        self._steps_left = self._timed_steps + untimed_steps
        self._start = time.perf_counter()

    def step(self) -> None:
        """Count a finished step. At the end of a turn, report it and wait for the next."""
        self._steps_left -= 1
        if self._steps_left == self._timed_steps:
            torch.cuda.synchronize()
            self._start = time.perf_counter()
        if self._steps_left:
            return
        weight_change = float((self._weights() - self._initial).norm())  # this waits for the GPU
        seconds, on_gpu = time.perf_counter() - self._start, self._last_layer[0].is_cuda
        if on_gpu:  # The next job needs the memory. An untimed step allocates it again.
            torch.cuda.empty_cache()
        self._control.send((seconds, weight_change))
        self.wait_for_turn(untimed_steps=int(on_gpu))

    def _weights(self) -> torch.Tensor:
        return parameters_to_vector(self._last_layer).detach().cpu()


class RankWorkload:
    """The model, batches and optimizer that `Workload` saved, loaded for one rank."""

    def __init__(self, args: argparse.Namespace, rank: int) -> None:
        saved = torch.load(args.workload, weights_only=False)  # our own file, with a whole module
        self.args, self.rank = args, rank
        self.device = torch.device("cpu")
        if saved["cuda"]:
            self.device = torch.device("cuda", rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        self.model: nn.Module = saved["model"].to(self.device)
        self.bfloat16: bool = saved["bfloat16"] and not getattr(args, "float32", False)
        self._optimizer = saved["optimizer"]
        self.batch_size: int = saved["batch_size"] // args.ranks
        self._cached = saved["batches"]
        self.timer = StepTimer(args.control_socket, self.model)

    def batches(self) -> Iterator[Any]:
        """Cycle through this rank's part of the cached batches."""
        return replay_share(self._cached, self.rank, self.args.ranks, self.device)

    def loader(self) -> DataLoader[Any]:
        """Return a shuffling loader of this rank's part of the cached samples."""
        inputs, targets = map(torch.cat, zip(*self._cached, strict=True))
        samples = TensorDataset(inputs, targets.view(len(inputs), -1).squeeze(1))
        sampler: Any = DistributedSampler(samples, self.args.ranks, self.rank)
        collate = _collate_tokens if len(targets) > len(inputs) else None
        return DataLoader(samples, self.batch_size, sampler=sampler, collate_fn=collate)

    def distributed(self, model: nn.Module, **options: Any) -> nn.Module:
        return DistributedDataParallel(model, **options) if self.args.ranks > 1 else model

    def optimizer(self, **options: Any) -> torch.optim.Optimizer:
        return self._optimizer(self.model.parameters(), **options)

    def loss(self, model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if not self.bfloat16:  # even a disabled autocast would slow a tiny model down
            return cross_entropy(model(inputs), targets)
        with torch.autocast(self.device.type, torch.bfloat16):
            return cross_entropy(model(inputs), targets)

    def loop(self, model: nn.Module, optimizer: torch.optim.Optimizer, data: Iterable[Any]) -> None:
        """Train without a schedule, logging or checks."""
        self.timer.wait_for_turn()
        for inputs, targets in data:
            optimizer.zero_grad()
            self.loss(model, inputs, targets).backward()
            optimizer.step()
            self.timer.step()


def _collate_tokens(samples: list[Any]) -> list[torch.Tensor]:
    """A language model gives one row of scores for each token, so its targets are flattened."""
    inputs, targets = default_collate(samples)
    return [inputs, targets.flatten()]


def replay_share(
    batches: list[list[torch.Tensor]], rank: int, ranks: int, device: torch.device
) -> Iterator[list[torch.Tensor]]:
    """Move one rank's part of each batch to `device`, and cycle through the parts."""
    return itertools.cycle([[t.chunk(ranks)[rank].to(device) for t in batch] for batch in batches])


def hand_written(work: RankWorkload) -> None:
    work.loop(work.distributed(work.model), work.optimizer(), work.batches())


def on_data_loader(work: RankWorkload) -> None:
    """The hand-written loop, on a `DataLoader` in place of the cached batches."""

    def epochs(loader: Any) -> Iterator[list[torch.Tensor]]:
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                yield [tensor.to(work.device) for tensor in batch]

    work.loop(work.distributed(work.model), work.optimizer(), epochs(work.loader()))


def tuned(work: RankWorkload) -> None:
    model = work.distributed(work.model, gradient_as_bucket_view=True)
    work.loop(model, work.optimizer(fused=True), work.batches())


def all_switches(work: RankWorkload) -> None:
    """The `tuned` loop with channels-last, cuDNN's autotuner, `torch.compile` and CUDA graphs."""
    torch.backends.cudnn.benchmark = True
    work.model.to(memory_format=torch.channels_last)
    work.loss = torch.compile(work.loss, mode="reduce-overhead")  # type: ignore[method-assign]
    tuned(work)


def no_communication(work: RankWorkload) -> None:
    work.loop(work.model, work.optimizer(fused=True), work.batches())


def torchvision_loader(work: RankWorkload) -> None:
    from torchvision import datasets, transforms

    transform = transforms.Compose(
        [transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(0.29, 0.35)]
    )
    loader = torch.utils.data.DataLoader(
        datasets.FashionMNIST(work.args.workload.parent, transform=transform),
        work.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=work.args.workers,
        persistent_workers=work.args.workers > 0,
        pin_memory=work.device.type == "cuda",
    )
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    batches = ([tensor.to(work.device, non_blocking=True) for tensor in batch] for batch in epochs)
    work.loop(work.model, work.optimizer(), batches)


def accelerate(work: RankWorkload) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(
        cpu=work.device.type == "cpu", mixed_precision="bf16" if work.bfloat16 else "no"
    )
    model, optimizer = accelerator.prepare(work.model, work.optimizer())
    work.timer.wait_for_turn()
    for inputs, targets in work.batches():
        optimizer.zero_grad()
        accelerator.backward(cross_entropy(model(inputs), targets))
        optimizer.step()
        work.timer.step()


def lightning(work: RankWorkload) -> None:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer()

        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            loss = cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *_: Any, **__: Any) -> None:
            work.timer.step()

    trainer = Trainer(
        accelerator=work.device.type,
        devices=work.args.ranks,
        precision="bf16-mixed" if work.bfloat16 else "32-true",
        max_epochs=1,
    )
    work.timer.wait_for_turn()
    trainer.fit(Module(), work.batches())


def detectron2(work: RankWorkload) -> None:
    from detectron2.engine import SimpleTrainer, hooks
    from detectron2.utils.events import CommonMetricPrinter, JSONWriter

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model

        def forward(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
            return {"loss": work.loss(self.model, *batch)}

    # DefaultTrainer cannot wrap a model on CPU, so its hooks are put together here.
    optimizer, length = work.optimizer(), 10**9
    model = work.distributed(Model(), broadcast_buffers=False)
    trainer = SimpleTrainer(model, work.batches(), optimizer)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [])
    trainer.register_hooks([hooks.IterationTimer(), hooks.LRScheduler(optimizer, schedule)])
    if work.rank == 0:
        writers = [CommonMetricPrinter(length), JSONWriter("./metrics.json")]
        trainer.register_hooks([hooks.PeriodicWriter(writers)])
    trainer.register_hooks([hooks.CallbackHook(after_step=lambda _: work.timer.step())])
    work.timer.wait_for_turn()
    trainer.train(0, length)


LOOPS: dict[str, Callable[[RankWorkload], None]] = {
    loop.__name__: loop
    for loop in (
        hand_written,
        on_data_loader,
        tuned,
        all_switches,
        no_communication,
        torchvision_loader,
        accelerate,
        lightning,
        detectron2,
    )
}


def run_rank(rank: int, args: argparse.Namespace) -> None:
    work = RankWorkload(args, rank)
    if args.ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(args.ranks))
        os.environ.update(LOCAL_WORLD_SIZE=str(args.ranks), MASTER_ADDR="127.0.0.1")
        # The peers reuse this group. Their own would listen on a network port.
        own_gpus = work.device.type == "cuda" and args.ranks <= torch.cuda.device_count()
        backend = "nccl" if own_gpus else "gloo"
        store = Path("store").absolute().as_uri()
        dist.init_process_group(backend, store, rank=rank, world_size=args.ranks)
    LOOPS[args.loop](work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("loop", choices=LOOPS)
    parser.add_argument("--workload", type=Path, required=True)
    parser.add_argument("--control-socket", required=True)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--rank", type=int, help="by default, spawn all ranks")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--float32", action="store_true", help="turn mixed precision off")
    arguments = parser.parse_args()
    if arguments.rank is None:
        torch.multiprocessing.spawn(run_rank, (arguments,), arguments.ranks)
    else:
        run_rank(arguments.rank, arguments)
