_BASE_: ../../../trainers/CoOp_ProTeCt/vit_b16.yaml
model.arch: coop
data: {name: sun, sampler: {name: nshot, nshot: 16}}
exp: ViT-B_16/few_shot/16_shot/CoOp
