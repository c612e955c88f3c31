# A five-layer convolutional network on Fashion-MNIST, in minutes on a CPU. The paths are those of
# Debian's package dataset-fashion-mnist.
OUTPUT_DIR: output/fashion_mnist
SEED: 1
LOG_PERIOD: 200

MODEL:
  META_ARCHITECTURE: ImageClassifier
  BACKBONE:
    NAME: convnet
  ARGS:
    stages: [[32], [64, 64], [128, 128]]
    dropout: 0.2
  LABEL_SMOOTHING: 0.1
  CHANNELS_LAST: true

DATASETS:
  TRAIN: [/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz]
  TEST: [/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz]

INPUT:
  FORMAT: L
  SIZE: 28
  TEST_CROP: 0
  RANDOM_FLIP: horizontal

SOLVER:
  IMS_PER_BATCH: 128
  MAX_EPOCHS: 8
  BASE_LR: 0.05
  NESTEROV: true
  WEIGHT_DECAY: 0.001
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 400
  AMP:
    ENABLED: true  # turn this off on a CPU without bfloat16 instructions
    DTYPE: bfloat16

TEST:
  IMS_PER_BATCH: 100
