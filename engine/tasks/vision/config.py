"""The config keys of classification and detection."""

from engine.config import define_key as key

# fmt: off
key("MODEL.CLASSES", (), "Vision: the class names, in the order of the model's outputs. Empty "
    "takes them from the training data, or with `--eval-only` from the checkpoint.", items=str)
key("MODEL.BACKBONE.NAME", "resnet50", "Vision: `mlp`, `convnet`, or an architecture of "
    "torchvision or timm. A prefix `torchvision/` or `timm/` chooses the library.")
key("MODEL.BACKBONE.PRETRAINED", False, "Vision: download the backbone's ImageNet weights, unless "
    "`MODEL.WEIGHTS` is set.")
key("MODEL.BACKBONE.NORM", "BN", "Detection: whether the backbone's BatchNorm layers are frozen.",
    choices=("BN", "FrozenBN"))
key("MODEL.BACKBONE.FREEZE_AT", 0, "Detection: freeze the backbone's layers up to stride "
    "2^FREEZE_AT; 0 freezes none.", choices=(0, 1, 2, 3, 4, 5))
key("MODEL.PRETRAINED_DETECTOR", "", "Detection: start from the COCO weights of this torchvision "
    "model, such as `maskrcnn_resnet50_fpn`, unless `MODEL.WEIGHTS` is set.")
key("MODEL.MASK_ON", False, "Detection: load masks for your own model. `MaskRCNN` always does.")
key("MODEL.FPN.STRIDES", (), "Detection: the strides of the backbone's maps that feed the pyramid. "
    "Empty takes the detector's usual ones.", items=int)
key("MODEL.FPN.OUT_CHANNELS", 256, "Detection: the feature pyramid's channels.", minimum=1)
key("MODEL.ANCHOR_GENERATOR.SCALE", 0.0, "Detection: an anchor's side, in strides of its level. "
    "0 takes the detector's usual one.", minimum=0)
key("MODEL.ANCHOR_GENERATOR.RATIOS", (0.5, 1.0, 2.0), "Detection: anchor height/width ratios.",
    items=float)
key("MODEL.RPN.PRE_NMS_TOPK_TRAIN", 2000, "R-CNN training: proposals per level.", minimum=1)
key("MODEL.RPN.POST_NMS_TOPK_TRAIN", 2000, "R-CNN training: proposals after NMS.", minimum=1)
key("MODEL.RPN.PRE_NMS_TOPK_TEST", 1000, "R-CNN inference: proposals per level.", minimum=1)
key("MODEL.RPN.POST_NMS_TOPK_TEST", 1000, "R-CNN inference: proposals after NMS.", minimum=1)
key("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 512, "R-CNN: sampled proposals per image.", minimum=1)
key("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.05, "R-CNN: a detection's minimum score.", minimum=0)
key("MODEL.ROI_BOX_HEAD.FC_DIM", 1024, "R-CNN: the width of the box head.", minimum=1)
key("MODEL.ROI_MASK_HEAD.CONV_DIM", 256, "R-CNN: the width of the mask head.", minimum=1)
key("MODEL.LABEL_SMOOTHING", 0.0, "Classification: the share of each target that is spread over "
    "all classes.", minimum=0)
key("MODEL.PIXEL_MEAN", (), "Vision: subtracted from each channel's values of 0 to 255. Empty "
    "takes the backbone's own.", items=float)
key("MODEL.PIXEL_STD", (), "Vision: each channel's divisor. Empty takes the backbone's own.",
    items=float)

key("DATASETS.IMAGE_ROOT", "", "Detection: the folder of a COCO file's images, if they are not "
    "near the file.", per_machine=True)

key("INPUT.RANDOM_FLIP", "horizontal", "Vision: the direction of random flips in training.",
    choices=("none", "horizontal", "vertical", "both"))
key("INPUT.PIXEL_RANGE", (), "Vision: the values of black and white in images that are not 8-bit, "
    "such as `[0, 4095]`. Empty takes the usual ones of the pixels' type.", items=float)
key("INPUT.FORMAT", "RGB", "Classification: read images in colour or in grey.",
    choices=("RGB", "L"))
key("INPUT.SIZE", 224, "Classification: the side of the square input.", minimum=1)
key("INPUT.MIN_CROP_AREA", 0.08, "Classification, image files: the minimum share of an image that "
    "a random crop keeps; 1 does not crop at random.", minimum=0)
key("INPUT.TEST_CROP", 0.875, "Classification, image files: the share of the short side that the "
    "central crop keeps in evaluation; 0 squeezes the whole image into the square.", minimum=0)
key("INPUT.AUTO_AUGMENT", "", "Classification, image files: a torchvision augmentation policy.",
    choices=("", "TrivialAugmentWide", "RandAugment", "AutoAugment"))
key("INPUT.MAX_SHIFT", 0, "Classification, images in memory: pad by this many pixels and crop at "
    "random.", minimum=0)
key("INPUT.MIN_SIZE_TRAIN", (800,), "Detection: each training image's short side is one of these.",
    items=int)
key("INPUT.MAX_SIZE_TRAIN", 1333, "Detection: the maximum long side in training.", minimum=1)
key("INPUT.MIN_SIZE_TEST", 800, "Detection: the short side in evaluation; 0 does not resize.",
    minimum=0)
key("INPUT.MAX_SIZE_TEST", 1333, "Detection: the maximum long side in evaluation.", minimum=1)

key("TEST.DETECTIONS_PER_IMAGE", 100, "Detection: how many detections of an image are kept and "
    "scored. At the default, `MODEL.ARGS` may set it, and `RetinaNet` keeps 300.", minimum=1)
# fmt: on


def flip_axes(random_flip: str) -> tuple[int, ...]:
    """The axes of a (..., height, width) array that a value of `INPUT.RANDOM_FLIP` flips."""
    return {"none": (), "horizontal": (-1,), "vertical": (-2,), "both": (-1, -2)}[random_flip]
