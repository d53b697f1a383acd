# PromptSRC's baseline: its prompts and recipe, without its constraints.
_BASE_: ../PromptSRC/vit_b16_c2_ep20_batch4_4+4ctx.yaml
TRAINER.IVLP: {N_CTX_TEXT: 4, N_CTX_VISION: 4}
