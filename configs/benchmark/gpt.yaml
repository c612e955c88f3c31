# A GPT of GPT-2's smallest size, 124M parameters, in bfloat16, for a GPU.
OUTPUT_DIR: ./output/gpt_124m
SEED: 0
MODEL:
  META_ARCHITECTURE: GPT
  ARGS:
    WIDTH: 768
    DEPTH: 12
    HEADS: 12
    CONTEXT: 1024
    VOCABULARY: 50304  # the text has only bytes, but the output layer does a real one's work
DATASETS:
  TRAIN: [python_reference]
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 8
  BASE_LR: 0.0001
  WEIGHT_DECAY: 0.1
  MAX_ITER: 100
  WARMUP_ITERS: 0
  STEPS: []
  AMP:
    ENABLED: true
    DTYPE: bfloat16
