# ResNet-18 on 64-pixel images: mostly arithmetic. Needs the `vision` extra.
OUTPUT_DIR: ./output/resnet18
SEED: 0
MODEL:
  META_ARCHITECTURE: SyntheticResNet18
  ARGS:
    SIZE: 64
    CLASSES: 10
    SAMPLES: 512
DATASETS:
  TRAIN: [synthetic]
  TEST: [synthetic]
SOLVER:
  IMS_PER_BATCH: 64
  BASE_LR: 0.01
  MAX_ITER: 100
  WARMUP_ITERS: 0
  STEPS: []
