# A small MLP on Fashion-MNIST with random flips: the step is so short that loading shows. The path
# is that of Debian's package dataset-fashion-mnist.
OUTPUT_DIR: ./output/fashion_mlp
SEED: 0
MODEL:
  META_ARCHITECTURE: ImageClassifier
  BACKBONE:
    NAME: mlp
DATASETS:
  TRAIN: [/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz]
INPUT:
  FORMAT: L
  SIZE: 28
  RANDOM_FLIP: horizontal
SOLVER:
  IMS_PER_BATCH: 128
  BASE_LR: 0.01
  MAX_EPOCHS: 1
  WARMUP_ITERS: 0
  STEPS: []
