import pytest
import torch
from torchvision.models import detection

from engine.config import get_cfg
from engine.modeling import build_model
from engine.utils import InputError

KINDS = ["FasterRCNN", "MaskRCNN", "RetinaNet", "FCOS"]
CLASSES = ("MODEL.CLASSES", ["bolt", "nut"])


def sample(objects):
    target = {
        "boxes": torch.tensor([[8.0, 8, 40, 30]])[:objects],
        "labels": torch.tensor([2])[:objects],
        "masks": torch.ones(objects, 48, 64, dtype=torch.uint8),
    }
    image = torch.randint(256, (3, 48, 64), dtype=torch.uint8)
    return {"image": image, "height": 480, "width": 640, "target": target}


def assert_every_gradient(model, batch):
    model.zero_grad()
    loss = sum(model(batch).values())
    loss.backward()
    assert loss.isfinite()
    assert not [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None]


@pytest.mark.parametrize("kind", KINDS)
def test_every_parameter_gets_a_gradient_even_without_objects(tiny_cfg, kind):
    """DDP would otherwise wait for this rank for ever."""
    model = build_model(tiny_cfg(*CLASSES, kind=kind))
    assert_every_gradient(model, [sample(1), sample(0)])
    assert_every_gradient(model, [sample(0)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_are_float32_in_the_original_image_under_autocast(tiny_cfg, kind, device):
    threshold = "box_score_thresh" if kind.endswith("RCNN") else "score_thresh"
    cfg = tiny_cfg(*CLASSES, f"MODEL.ARGS.{threshold}", 0.0, "MODEL.DEVICE", device, kind=kind)
    batch = [sample(1)]
    batch[0]["image"] = batch[0]["image"].to(device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        (output,) = build_model(cfg).eval()(batch)
    assert output["boxes"].dtype == torch.float32
    assert 64 < output["boxes"].max() <= 640
    assert set(output["labels"].tolist()) <= {1, 2} and output["classes"] == ("bolt", "nut")
    if kind == "MaskRCNN":
        assert output["masks"].shape[1:] == (1, 480, 640)


@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenet_v3_small", "regnet_x_400mf", "timm/test_efficientnet"]
)
def test_backbones_of_both_libraries(tiny_cfg, name):
    cfg = tiny_cfg(*CLASSES, "MODEL.BACKBONE.NAME", name, kind="FasterRCNN")
    assert_every_gradient(build_model(cfg), [sample(1)] * 2)


def test_frozen_layers_stay_as_they_are(tiny_cfg):
    frozen = ("MODEL.BACKBONE.NORM", "FrozenBN", "MODEL.BACKBONE.FREEZE_AT", 2)
    model = build_model(tiny_cfg(*CLASSES, *frozen, "MODEL.BACKBONE.NAME", "resnet18")).train()
    body = model.detector.backbone.body
    before = {key: value.clone() for key, value in body.state_dict().items()}
    assert_every_gradient(model, [sample(1)])
    torch.optim.SGD(model.parameters(), lr=1).step()
    changed = {key for key, value in body.state_dict().items() if not value.equal(before[key])}
    convolutions = {"0.conv1", "0.conv2", "0.downsample.0", "1.conv1", "1.conv2"}
    assert changed == {f"layer2.{name}.weight" for name in convolutions}


def test_default_mask_rcnn_has_the_weights_of_torchvisions_published_one():
    cfg = get_cfg()
    cfg.merge_from_list(
        ["MODEL.META_ARCHITECTURE", "MaskRCNN", "MODEL.CLASSES", [*map(str, range(90))]]
    )
    with torch.device("meta"):
        own = build_model(cfg).detector.state_dict()
        published = detection.maskrcnn_resnet50_fpn(weights_backbone=None).state_dict()
    assert {k: v.shape for k, v in own.items()} == {k: v.shape for k, v in published.items()}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("MODEL.ARGS.box_score_tresh", 0.1), "Did you mean box_score_thresh"),
        (("MODEL.ARGS.min_size", 100), "min_size is not a setting of MaskRCNN"),
        (("MODEL.BACKBONE.NAME", "resnet81"), "Did you mean resnet18"),
        (("MODEL.BACKBONE.NAME", "timm/test_vit"), "cannot be a detector's backbone"),
        (("MODEL.FPN.STRIDES", [8, 32]), r"not \[8, 32\]"),
        (("MODEL.PRETRAINED_DETECTOR", "maskrcnn_resnet50"), "Did you mean maskrcnn_resnet50_fpn"),
        (("MODEL.DTYPE", "bfloat16"), "set SOLVER.AMP.ENABLED instead"),
        (("MODEL.CLASSES", []), "DATASETS.TRAIN is empty"),
    ],
)
def test_mistakes_in_the_config_are_refused(tiny_cfg, overrides, message):
    with pytest.raises(InputError, match=message):
        build_model(tiny_cfg(*CLASSES, *overrides))


@pytest.mark.parametrize("kind", KINDS)
def test_the_config_sets_how_many_detections_are_kept(tiny_cfg, kind):
    prefix = "MODEL.ARGS.box_" if kind.endswith("RCNN") else "MODEL.ARGS."
    key, argument = "TEST.DETECTIONS_PER_IMAGE", f"{prefix}detections_per_img"

    def build(*settings):
        return build_model(tiny_cfg(*CLASSES, f"{prefix}score_thresh", 0.0, *settings, kind=kind))

    for settings in ([key, 3], [argument, 3], [key, 3, argument, 3]):
        with torch.no_grad():
            (output,) = build(*settings).eval()([sample(1)])
        assert len(output["boxes"]) == output["max_detections"] == 3
    default = build().detector
    kept = getattr(default, "roi_heads", default).detections_per_img
    assert kept == (300 if kind == "RetinaNet" else 100)
    with pytest.raises(InputError, match=f"{key} is 3, but {argument} is 4"):
        build(key, 3, argument, 4)
    with pytest.raises(InputError, match=f"{argument} is 0"):
        build(argument, 0)
