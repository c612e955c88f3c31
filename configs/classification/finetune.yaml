# Fine-tunes a pretrained ResNet-18 on folders of class folders. Name your data:
#   DATASETS.TRAIN path/to/train DATASETS.TEST path/to/test
OUTPUT_DIR: output/finetune
SEED: 1

MODEL:
  META_ARCHITECTURE: ImageClassifier
  BACKBONE:
    NAME: timm/resnet18.a1_in1k
    PRETRAINED: true
  LABEL_SMOOTHING: 0.1
  CHANNELS_LAST: true

INPUT:
  SIZE: 224
  MIN_CROP_AREA: 0.5

SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 32
  MAX_EPOCHS: 10
  BASE_LR: 0.002
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 10
  CHECKPOINT_EPOCHS: 1
  MAX_TO_KEEP: 2

TEST:
  EVAL_EPOCHS: 1
