# DAPT at 8 or 16 shots. The rate and the loss weights default to those of the dataset's file in datasets/.
_BASE_: ../dassl.yaml
OPTIM.MAX_EPOCH: 200
