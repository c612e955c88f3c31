import pytest
import torch
from torch import nn

from engine import DefaultTrainer
from engine.config import get_cfg
from engine.data import DatasetCatalog
from engine.modeling import build_model
from engine.utils import InputError


def config(name, *overrides):
    cfg = get_cfg()
    cfg.merge_from_file(f"benchmark/{name}.yaml")
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", *overrides])
    return cfg


def test_the_deep_mlp_has_its_stated_size_and_builds_on_meta():
    with torch.device("meta"):
        model = build_model(config("deep_mlp"))
    assert [layer.weight.shape for layer in model.pipeline_layers()] == [(700, 700)] * 50
    assert all(parameter.is_meta for parameter in model.parameters())


def test_gradients_reach_the_first_of_fifty_layers():
    cfg = config("deep_mlp", "MODEL.ARGS.WIDTH", 32)
    model = build_model(cfg)
    model(next(iter(DefaultTrainer.build_train_loader(cfg)))).backward()
    first, last = (model.layers[index].weight.grad.norm() for index in (0, -1))
    assert first / last == pytest.approx(1, abs=0.01)


def test_the_resnet_computes_what_torchvisions_does():
    from torchvision.models import resnet18

    torch.manual_seed(0)
    ours = build_model(config("resnet18")).eval()
    torch.manual_seed(0)
    theirs = resnet18(num_classes=10).eval()
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(nn.Sequential(*ours.pipeline_layers())(images), theirs(images))


def test_the_labels_can_be_learned(tmp_path):
    cfg = config("tiny_mlp", "OUTPUT_DIR", str(tmp_path), "SOLVER.MAX_ITER", 200)
    assert DefaultTrainer(cfg).train()["classification"]["top1"] > 60


def test_other_models_are_told_why_they_cannot_have_the_data():
    with pytest.raises(InputError, match="works only with SyntheticMLP"):
        DatasetCatalog.get("synthetic")
