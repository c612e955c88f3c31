# A 64-64-10 network: there is next to no arithmetic, so the engine's own cost shows.
OUTPUT_DIR: ./output/tiny_mlp
SEED: 0
MODEL:
  META_ARCHITECTURE: SyntheticMLP
  ARGS:
    WIDTH: 64
    DEPTH: 2
    CLASSES: 10
    ACTIVATION: ReLU
    SAMPLES: 6400
DATASETS:
  TRAIN: [synthetic]
  TEST: [synthetic]
SOLVER:
  IMS_PER_BATCH: 64
  BASE_LR: 0.01
  MAX_ITER: 2000
  WARMUP_ITERS: 0
  STEPS: []
