# Deep prompts in the image tower alone. Despite upstream's name for it, they have 8 tokens.
_BASE_: ../MaPLe/vit_b16_c2_ep5_batch4_2ctx.yaml
OPTIM.LR: 0.0025
TRAINER.VPT: {N_CTX_VISION: 8, PROMPT_DEPTH_VISION: 12}
