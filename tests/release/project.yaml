IMPORTS: [tests.release.project]
HOOKS:
  - {NAME: RandomWalk}
  - {NAME: EMA, decay: 0.5}
  # The error falls, so with `max` the best model is an early one, which a resumed run must keep.
  - {NAME: BestCheckpointer, val_metric: fit/error, mode: max}
  # For the same reason, this halves the rate at every second evaluation.
  - {NAME: ReduceLROnPlateau, metric: fit/error, mode: max, patience: 2, factor: 0.5}
SEED: 3
LOG_PERIOD: 4
MODEL:
  META_ARCHITECTURE: ScaleAndShift
  DEVICE: cpu
DATASETS:
  TRAIN: [integers_train]
  TEST: [integers_test]
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 8
  MAX_ITER: 32
  BASE_LR: 0.125
  MOMENTUM: 0.5
  WEIGHT_DECAY: 0.0625
  WARMUP_ITERS: 0
  STEPS: [24]
  GAMMA: 0.5
  CHECKPOINT_PERIOD: 6
  MAX_TO_KEEP: 2
TEST:
  EVAL_PERIOD: 4
