import pytest
import torch
from torchvision import models

from engine.config import get_cfg
from engine.modeling import build_model
from engine.tasks.classification import ClassificationEvaluator
from engine.utils import InputError


def classifier(name, *overrides):
    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.META_ARCHITECTURE", "ImageClassifier", "MODEL.DEVICE", "cpu"])
    cfg.merge_from_list(["MODEL.CLASSES", ["a", "b", "c"], "INPUT.SIZE", 32])
    cfg.merge_from_list(["MODEL.BACKBONE.NAME", name, *overrides])
    return build_model(cfg)


@pytest.mark.parametrize(
    "choice",
    [
        ("mlp", "INPUT.FORMAT", "L"),
        ("convnet", "INPUT.SIZE", 27),
        ("squeezenet1_1", "MODEL.ARGS.dropout", 0.1),
        ("test_vit", "MODEL.ARGS.img_size", 32),
        ("timm/test_resnet",),
    ],
    ids=lambda choice: choice[0],
)
def test_any_network_takes_grey_or_colour_bytes_of_any_size(choice):
    model = classifier(*choice)
    for channels in (1, 3):
        batch = torch.randint(256, (2, channels, 28, 28), dtype=torch.uint8), torch.tensor([0, 2])
        assert model.train()(batch)["loss_cls"].isfinite()
        assert model.eval()(batch).shape == (2, 3)


def test_pretrained_network_keeps_all_but_its_head(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    published = models.squeezenet1_1().state_dict()
    cached = tmp_path / "hub/checkpoints" / models.SqueezeNet1_1_Weights.DEFAULT.url.split("/")[-1]
    cached.parent.mkdir(parents=True)
    torch.save(published, cached)
    own = classifier("squeezenet1_1", "MODEL.BACKBONE.PRETRAINED", True).network.state_dict()
    differing = {key for key in own if not own[key].equal(published[key])}
    assert differing == {"classifier.1.weight", "classifier.1.bias"}
    cached.write_text("<html>")
    with pytest.raises(InputError, match="Cannot get the pretrained weights of squeezenet1_1"):
        classifier("squeezenet1_1", "MODEL.BACKBONE.PRETRAINED", True)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (("mpl",), "Did you mean mlp"),
        (("resnet50.IMAGENET1K_V9",), "Did you mean resnet50.IMAGENET1K_V"),
        (("mlp", "MODEL.ARGS.width", [4]), "Did you mean widths"),
        (("mlp", "MODEL.ARGS.widths", 4), "mlp cannot be built"),
        (("mobilenet_v3_small", "MODEL.ARGS.droput", 0.1), "Did you mean dropout"),
        (("test_resnet", "MODEL.ARGS.drop_path", 0.1), "Did you mean drop_path_rate"),
        (("mlp", "MODEL.BACKBONE.PRETRAINED", True), "no pretrained weights"),
        (("mlp", "MODEL.PIXEL_STD", [1.0]), "needs 3 of each"),
        (("mlp", "MODEL.CLASSES", ["a", "a"]), "names a twice"),
        (("mlp", "MODEL.CLASSES", ["a"]), "The only class is 'a'"),
        (("mlp", "INPUT.TEST_CROP", 224), "Use a share from 0 to 1"),
        (("convnet", "MODEL.ARGS.dropout", "half"), "Give a value like 0.0"),
        (("test_vit3",), "cannot take INPUT.SIZE 32"),
    ],
)
def test_mistakes_in_the_config_are_refused(choice, message):
    with pytest.raises(InputError, match=message):
        classifier(*choice)


def test_scores_agree_with_counting_by_hand():
    generator = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(50, 10, generator=generator), torch.arange(50) % 7
    evaluator = ClassificationEvaluator("digits_test")
    for part in (slice(20), slice(20, None)):
        evaluator.process((None, labels[part]), logits[part])
    places = [
        sum(value > row[label] for value in row) for row, label in zip(logits, labels, strict=True)
    ]
    expected = {f"top{k}": 2 * sum(int(place < k) for place in places) for k in (1, 5)}
    expected |= {f"top1-{c}": 100 * places[c::7].count(0) / len(places[c::7]) for c in range(7)}
    assert evaluator.evaluate() == {"classification": pytest.approx(expected)}
