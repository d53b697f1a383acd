# CoCoOp as ProGrad's authors ran it: the context starts from the dataset's template.
_BASE_: vit_b16_c4_ep10_batch1.yaml
MODEL.BACKBONE.NAME: RN50
TRAINER.COCOOP.CTX_INIT: true
