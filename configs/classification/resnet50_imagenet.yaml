# ResNet-50 on ImageNet: the classic 90 epochs on 8 GPUs. Each split is a folder of class folders.
# NOT YET RUN at this size, or on a GPU.
OUTPUT_DIR: output/resnet50_imagenet
CUDNN_BENCHMARK: true

MODEL:
  META_ARCHITECTURE: ImageClassifier
  DEVICE: cuda
  BACKBONE:
    NAME: torchvision/resnet50
  CHANNELS_LAST: true

DATASETS:
  TRAIN: [datasets/imagenet/train]
  TEST: [datasets/imagenet/val]

SOLVER:
  REFERENCE_WORLD_SIZE: 8
  IMS_PER_BATCH: 256
  BASE_LR: 0.1
  MAX_EPOCHS: 90
  LR_SCHEDULER_NAME: WarmupStepWithFixedGammaLR
  NUM_DECAYS: 2  # after 30 and 60 epochs
  CHECKPOINT_EPOCHS: 1
  MAX_TO_KEEP: 3
  AMP:
    ENABLED: true

TEST:
  EVAL_EPOCHS: 1
