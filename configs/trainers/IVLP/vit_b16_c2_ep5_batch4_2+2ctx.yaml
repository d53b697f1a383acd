# Independent prompts in both towers, as MaPLe's authors ran them.
_BASE_: ../MaPLe/vit_b16_c2_ep5_batch4_2ctx.yaml
TRAINER.IVLP: {PROMPT_DEPTH_TEXT: 12, PROMPT_DEPTH_VISION: 12}
