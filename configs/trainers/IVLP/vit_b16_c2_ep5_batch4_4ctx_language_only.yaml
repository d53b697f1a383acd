# Deep prompts in the text tower alone.
_BASE_: vit_b16_c2_ep5_batch4_2+2ctx.yaml
OPTIM.LR: 0.0025
TRAINER.IVLP: {N_CTX_TEXT: 4, N_CTX_VISION: 0, PROMPT_DEPTH_VISION: 0}
