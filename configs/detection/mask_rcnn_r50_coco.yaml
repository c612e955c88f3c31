# Mask R-CNN with ResNet-50 and a feature pyramid on COCO: the usual "1x" schedule on 8 GPUs.
# NOT YET RUN at this size, or on a GPU.
OUTPUT_DIR: output/mask_rcnn_r50_coco

MODEL:
  META_ARCHITECTURE: MaskRCNN
  DEVICE: cuda
  BACKBONE:
    NAME: torchvision/resnet50.IMAGENET1K_V1
    PRETRAINED: true
    NORM: FrozenBN
    FREEZE_AT: 2

DATASETS:
  TRAIN: [datasets/coco/annotations/instances_train2017.json]
  TEST: [datasets/coco/annotations/instances_val2017.json]

INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]

SOLVER:
  REFERENCE_WORLD_SIZE: 8
  IMS_PER_BATCH: 16
  BASE_LR: 0.02
  MAX_ITER: 90000
  STEPS: [60000, 80000]
  MAX_TO_KEEP: 3
  AMP:
    ENABLED: true
