# A small Faster R-CNN that learns a few hundred images in minutes on a CPU. Name your data:
#   DATASETS.TRAIN path/to/train.json DATASETS.TEST path/to/test.json
OUTPUT_DIR: output/faster_rcnn_small
SEED: 1

MODEL:
  META_ARCHITECTURE: FasterRCNN
  BACKBONE:
    NAME: timm/resnet18.a1_in1k
    PRETRAINED: true
    NORM: FrozenBN
    FREEZE_AT: 2
  FPN:
    STRIDES: [8, 16, 32]
    OUT_CHANNELS: 64
  ANCHOR_GENERATOR:
    SCALE: 3
  ROI_BOX_HEAD:
    FC_DIM: 512
  ROI_MASK_HEAD:  # for MODEL.META_ARCHITECTURE MaskRCNN
    CONV_DIM: 32
  ARGS:
    rpn_pre_nms_top_n_train: 500
    rpn_post_nms_top_n_train: 300
    rpn_pre_nms_top_n_test: 500
    rpn_post_nms_top_n_test: 300
    box_batch_size_per_image: 128
  CHANNELS_LAST: true

INPUT:
  MIN_SIZE_TRAIN: [256, 288]
  MAX_SIZE_TRAIN: 480
  MIN_SIZE_TEST: 288
  MAX_SIZE_TEST: 480

SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 4
  MAX_ITER: 400
  BASE_LR: 0.0005
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 40
  CHECKPOINT_PERIOD: 100
  MAX_TO_KEEP: 2
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_TYPE: full_model
    CLIP_VALUE: 5
