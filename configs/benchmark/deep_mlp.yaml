# 50 layers of Linear(700, 700): 98 MB of gradients for little arithmetic, so communication shows.
OUTPUT_DIR: ./output/deep_mlp
SEED: 0
MODEL:
  META_ARCHITECTURE: SyntheticMLP
  ARGS:
    WIDTH: 700
    DEPTH: 50
    SAMPLES: 1500
DATASETS:
  TRAIN: [synthetic]
  TEST: [synthetic]
SOLVER:
  IMS_PER_BATCH: 128
  BASE_LR: 0.001
  MAX_ITER: 100
  WARMUP_ITERS: 0
  STEPS: []
