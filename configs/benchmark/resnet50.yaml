# ResNet-50 on 224-pixel images in bfloat16, for a GPU. Needs the `vision` extra.
OUTPUT_DIR: ./output/resnet50
SEED: 0
MODEL:
  META_ARCHITECTURE: SyntheticResNet50
DATASETS:
  TRAIN: [synthetic]
  TEST: [synthetic]
SOLVER:
  IMS_PER_BATCH: 128
  BASE_LR: 0.001
  MAX_ITER: 100
  WARMUP_ITERS: 0
  STEPS: []
  AMP:
    ENABLED: true
    DTYPE: bfloat16
