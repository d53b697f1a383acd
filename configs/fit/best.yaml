# `protect fit --preset best`.
_BASE_: text.yaml
TRAINER.NAME: LoRAHead
DATALOADER.TRAIN_X.BATCH_SIZE: 16
INPUT: {TRANSFORMS: [random_resized_crop, random_flip], RRCROP_SCALE: [0.6, 1.0]}
OPTIM: {NAME: adamw, LR: 0.0015, LR_SCHEDULER: one_cycle, MAX_EPOCH: 4, MAX_STEPS: -1}
TRAIN.PRINT_FREQ: 50
