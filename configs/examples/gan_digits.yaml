# A GAN that draws handwritten digits: two networks, two optimizers.
OUTPUT_DIR: ./output/gan_digits
SEED: 0
MODEL:
  META_ARCHITECTURE: GAN
DATASETS:
  TRAIN: [digits_train]
  TEST: [digits_test]
SOLVER:
  OPTIMIZER: Adam
  OPTIMIZER_ARGS:
    betas: [0.5, 0.999]
  IMS_PER_BATCH: 96
  BASE_LR: 0.002
  WEIGHT_DECAY: 0.0
  LR_SCHEDULER_NAME: WarmupCosineLR
  MAX_ITER: 3000
  WARMUP_ITERS: 0
  CHECKPOINT_PERIOD: 1000
TEST:
  EVAL_PERIOD: 1000
