# A small MLP on 1,797 handwritten digits that ship with Hookline. It trains in seconds on a CPU.
OUTPUT_DIR: output/digits
SEED: 1
LOG_PERIOD: 50

MODEL:
  META_ARCHITECTURE: ImageClassifier
  BACKBONE:
    NAME: mlp
  ARGS:
    widths: [128, 128]
  LABEL_SMOOTHING: 0.1

DATASETS:
  TRAIN: [digits_train]
  TEST: [digits_test]

INPUT:
  FORMAT: L
  SIZE: 8
  TEST_CROP: 0
  RANDOM_FLIP: none

DATALOADER:
  NUM_WORKERS: 0

SOLVER:
  IMS_PER_BATCH: 96  # 1, 2, 3, 4, 6 or 8 ranks can share it
  MAX_ITER: 400
  BASE_LR: 0.15
  NESTEROV: true
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 20

TEST:
  IMS_PER_BATCH: 120
