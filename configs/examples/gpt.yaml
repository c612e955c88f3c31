# A small GPT that learns the text of Python's help(). For a text of your own, add
#   DATASETS.TRAIN book.txt DATASETS.TEST book.txt
# Of a text that is in both lists, the last tenth is held out.
OUTPUT_DIR: ./output/gpt
SEED: 0
MODEL:
  META_ARCHITECTURE: GPT
  ARGS:
    WIDTH: 128
    DEPTH: 4
    HEADS: 4
    CONTEXT: 64
DATASETS:
  TRAIN: [python_reference]
  TEST: [python_reference]
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 24
  BASE_LR: 0.003
  WEIGHT_DECAY: 0.1
  LR_SCHEDULER_NAME: WarmupCosineLR
  MAX_ITER: 600
  WARMUP_ITERS: 50
  CHECKPOINT_PERIOD: 200
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_TYPE: full_model
TEST:
  EVAL_PERIOD: 200
