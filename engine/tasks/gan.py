"""A generative adversarial network: two networks, each with its own loss and optimizer."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.optim import Optimizer

from engine import comm
from engine.config import CfgNode, define_key
from engine.evaluation import DatasetEvaluator
from engine.events import get_event_storage
from engine.modeling import META_ARCH_REGISTRY
from engine.parallel import Objective
from engine.utils import InputError

# fmt: off
define_key("MODEL.GAN.SHAPE", (1, 8, 8), "GAN: an image's channels, height and width.", items=int)
define_key("MODEL.GAN.NOISE", 16, "GAN: the size of the generator's noise vector.", minimum=1)
define_key("MODEL.GAN.WIDTH", 128, "GAN: the width of both networks.", minimum=1)
define_key("MODEL.GAN.GENERATOR_PERIOD", 1, "GAN: discriminator steps per generator step.",
           minimum=1)
define_key("MODEL.GAN.IMAGE_PERIOD", 500, "GAN: iterations between logged samples; 0 for none.",
           minimum=0)
# fmt: on

Batch = Sequence[torch.Tensor]  # images with values from 0 to 1, and unused labels


@META_ARCH_REGISTRY.register()
class GAN(nn.Module):
    """A generator and a discriminator, both MLPs, trained with the non-saturating loss."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.settings = settings = cfg.MODEL.GAN
        pixels, width = math.prod(settings.SHAPE), settings.WIDTH
        self.generator = nn.Sequential(
            *_mlp(settings.NOISE, width, width, pixels),
            nn.Sigmoid(),
            nn.Unflatten(1, settings.SHAPE),
        )
        self.discriminator = nn.Sequential(nn.Flatten(), *_mlp(pixels, width, width, 1))

    def objectives(self, build_optimizer: Callable[[nn.Module], Optimizer]) -> list[Objective]:
        discriminator, generator = self.discriminator, self.generator
        return [
            Objective(
                self.discriminator_loss,
                build_optimizer(discriminator),
                [discriminator],
                name="discriminator",
            ),
            Objective(
                self.generator_loss,
                build_optimizer(generator),
                [generator],
                name="generator",
                period=self.settings.GENERATOR_PERIOD,
            ),
        ]

    def forward(self, batch: Batch) -> torch.Tensor:
        """Generate as many images as `batch` has."""
        real = batch[0]
        if real.shape[1:] != tuple(self.settings.SHAPE):
            raise InputError(
                f"The images have the shape {list(real.shape[1:])}. Set MODEL.GAN.SHAPE to that."
            )
        return self.generator(torch.randn(len(real), self.settings.NOISE, device=real.device))

    def discriminator_loss(self, batch: Batch) -> torch.Tensor:
        with torch.no_grad():
            fake = self(batch)
        scores = self.discriminator(batch[0]), self.discriminator(fake)
        return softplus(-scores[0]).mean() + softplus(scores[1]).mean()

    def generator_loss(self, batch: Batch) -> torch.Tensor:
        fake = self(batch)
        storage, period = get_event_storage(), self.settings.IMAGE_PERIOD
        if period and (storage.iter + 1) % period == 0 and comm.is_main_process():
            storage.put_image("samples", torch.cat(list(fake[:16].detach().float()), dim=-1))
        return softplus(-self.discriminator(fake)).mean()

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, name: str, output_dir: str) -> DatasetEvaluator:
        return PixelDistance(name, output_dir)


def _mlp(*widths: int) -> Sequence[nn.Module]:
    pairs = itertools.pairwise(widths)
    return [layer for pair in pairs for layer in (nn.LeakyReLU(0.2), nn.Linear(*pair))][1:]


class PixelDistance(DatasetEvaluator):
    """The Fréchet distance between Gaussians fitted to real and to generated pixels."""

    def reset(self) -> None:
        self._pairs: list[torch.Tensor] = []

    def process(self, inputs: Batch, outputs: torch.Tensor) -> None:
        self._pairs.append(torch.stack([inputs[0].cpu(), outputs.cpu()]).flatten(2).double())

    def evaluate(self) -> dict[str, Any] | None:
        if not (pairs := list(itertools.chain(*comm.gather(self._pairs)))):
            return None
        real, fake = torch.cat(pairs, dim=1)
        covs = real.T.cov(), fake.T.cov()
        overlap = torch.linalg.eigvals(covs[0] @ covs[1]).real.clamp(min=0).sqrt().sum()
        shift = (real.mean(0) - fake.mean(0)).square().sum()
        distance = shift + covs[0].trace() + covs[1].trace() - 2 * overlap
        return {"gan": {"pixel_distance": distance.item()}}
