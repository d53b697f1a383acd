# `protect fit --trainer NAME`, for a method whose step costs the same at any batch size.
DATALOADER:
  TRAIN_X: {BATCH_SIZE: 2048, DROP_LAST: true}
  NUM_WORKERS: 8
OPTIM:
  NAME: adam
  ADAM_FP16_MOMENT: false
  LR: 0.004
  WEIGHT_DECAY: 0.0
  LR_SCHEDULER: cosine
  SCHEDULE_EVERY_BATCH: true
  MAX_EPOCH: 150
  MAX_STEPS: 150
TRAINER:
  PROTECT: {CUT_PER_IMAGE: true, LAMBDA: 0.0, PATH_WEIGHT: 0.3, LEAF_WEIGHT: 0.5}
TRAIN: {TENSORBOARD: false, PROGRESS_BAR: true}
TEST: {NO_TEST: true}
