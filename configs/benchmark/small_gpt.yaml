# A GPT of 0.8M parameters in float32, for a CPU: many small operations, and AdamW's update.
OUTPUT_DIR: ./output/small_gpt
SEED: 0
MODEL:
  META_ARCHITECTURE: GPT
  ARGS:
    WIDTH: 128
    DEPTH: 4
    HEADS: 4
    CONTEXT: 128
DATASETS:
  TRAIN: [python_reference]
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 16
  BASE_LR: 0.0001
  WEIGHT_DECAY: 0.1
  MAX_ITER: 100
  WARMUP_ITERS: 0
  STEPS: []
