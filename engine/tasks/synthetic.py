"""Classifiers with their own synthetic data, for measuring speed and memory."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import nn
from torch.utils.data import TensorDataset

from engine import comm
from engine.config import CfgNode
from engine.data import DatasetCatalog, build_test_loader, build_train_loader
from engine.evaluation import DatasetEvaluator
from engine.modeling import META_ARCH_REGISTRY
from engine.utils import InputError, import_extra

from .model_args import with_defaults

SYNTHETIC = "synthetic"


def _reject_other_models() -> NoReturn:
    raise InputError(
        f"The data set {SYNTHETIC!r} works only with SyntheticMLP and the SyntheticResNets, which "
        "set its shape. Name your own data in DATASETS."
    )


DatasetCatalog.register(SYNTHETIC, _reject_other_models)


class SyntheticClassifier(nn.Module):
    """A sequence of layers, trained with cross-entropy on `(input, target)` batches."""

    defaults: ClassVar[dict[str, Any]]  # of MODEL.ARGS

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the loss in training mode, and the logits in eval mode."""
        scores = self.layers(batch[0])
        return self.pipeline_loss(scores, batch[1]) if self.training else scores

    def pipeline_layers(self) -> Sequence[nn.Module]:
        return list(self.layers)

    def pipeline_loss(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(output, target)

    @classmethod
    def settings(cls, cfg: CfgNode) -> dict[str, Any]:
        """`MODEL.ARGS`, checked and completed with the defaults."""
        return with_defaults(cfg.MODEL.ARGS, cls.defaults, cls.__name__)

    @classmethod
    def input_shape(cls, settings: dict[str, Any]) -> tuple[int, ...]:
        """The shape of one sample."""
        raise NotImplementedError

    @classmethod
    def build_dataset(cls, cfg: CfgNode) -> TensorDataset:
        """Normal noise, the same in every run, with labels that a linear map can learn."""
        settings = cls.settings(cfg)
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(settings["SAMPLES"], *cls.input_shape(settings), generator=generator)
        teacher = torch.randn(inputs[0].numel(), settings["CLASSES"], generator=generator)
        return TensorDataset(inputs, (inputs.flatten(1) @ teacher).argmax(1))

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable[Any]:
        synthetic = tuple(cfg.DATASETS.TRAIN) == (SYNTHETIC,)
        return build_train_loader(cfg, dataset=cls.build_dataset(cfg) if synthetic else None)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, name: str) -> Iterable[Any]:
        dataset = cls.build_dataset(cfg) if name == SYNTHETIC else None
        return build_test_loader(cfg, name, dataset=dataset)

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, name: str, output_dir: str) -> DatasetEvaluator:
        return _Accuracy()


@META_ARCH_REGISTRY.register()
class SyntheticMLP(SyntheticClassifier):
    """`DEPTH` linear layers of `WIDTH` inputs, the last of which scores `CLASSES` classes.

    `ACTIVATION` names the class of `torch.nn` that goes between them; empty means none.
    """

    defaults: ClassVar = {
        "WIDTH": 700,
        "DEPTH": 50,
        "CLASSES": 700,  # follows WIDTH unless it is set
        "ACTIVATION": "",
        "SAMPLES": 1500,
    }

    def __init__(self, cfg: CfgNode) -> None:
        settings = self.settings(cfg)
        widths = [settings["WIDTH"]] * settings["DEPTH"] + [settings["CLASSES"]]
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise(widths):
            if layers and settings["ACTIVATION"]:
                layers.append(_build_activation(settings["ACTIVATION"]))
            layers.append(OrthogonalLinear(inputs, outputs))
        super().__init__(layers)

    @classmethod
    def settings(cls, cfg: CfgNode) -> dict[str, Any]:
        settings = super().settings(cfg)
        return {**settings, "CLASSES": cfg.MODEL.ARGS.get("CLASSES", settings["WIDTH"])}

    @classmethod
    def input_shape(cls, settings: dict[str, Any]) -> tuple[int, ...]:
        return (settings["WIDTH"],)


@META_ARCH_REGISTRY.register()
class SyntheticResNet18(SyntheticClassifier):
    """torchvision's ResNet-18 on square images of `SIZE` pixels."""

    defaults: ClassVar = {"SIZE": 64, "CLASSES": 10, "SAMPLES": 512}
    _torchvision_name: ClassVar = "resnet18"

    def __init__(self, cfg: CfgNode) -> None:
        models = import_extra("torchvision.models", "vision")
        num_classes = self.settings(cfg)["CLASSES"]
        *body, head = models.get_model(self._torchvision_name, num_classes=num_classes).children()
        super().__init__([*body, nn.Flatten(), head])

    @classmethod
    def input_shape(cls, settings: dict[str, Any]) -> tuple[int, ...]:
        return (3, settings["SIZE"], settings["SIZE"])


@META_ARCH_REGISTRY.register()
class SyntheticResNet50(SyntheticResNet18):
    """torchvision's ResNet-50, by default with ImageNet's image size and number of classes."""

    defaults: ClassVar = {"SIZE": 224, "CLASSES": 1000, "SAMPLES": 256}
    _torchvision_name: ClassVar = "resnet50"


class OrthogonalLinear(nn.Linear):
    """A linear layer with orthogonal initial weights, so gradients do not vanish in a deep MLP."""

    def reset_parameters(self) -> None:
        # QR rounds differently on several threads, so the weights would depend on the rank count.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            nn.init.orthogonal_(self.weight)
        finally:
            torch.set_num_threads(threads)
        nn.init.zeros_(self.bias)


def _build_activation(name: str) -> nn.Module:
    choices = ("ReLU", "GELU", "SiLU", "Tanh")
    if name not in choices:
        raise InputError(f"MODEL.ARGS.ACTIVATION is {name!r}. Use {', '.join(choices)} or ''.")
    return getattr(nn, name)()


class _Accuracy(DatasetEvaluator):
    def reset(self) -> None:
        self._hits: list[bool] = []

    def process(self, inputs: Sequence[torch.Tensor], outputs: torch.Tensor) -> None:
        self._hits += (outputs.argmax(1) == inputs[1]).tolist()

    def evaluate(self) -> dict[str, dict[str, float]]:
        hits = list(itertools.chain(*comm.all_gather(self._hits)))
        return {"classification": {"top1": 100 * sum(hits) / len(hits)}}
