_BASE_: ../../../trainers/MaPLe_ProTeCt/vit_b16.yaml
model.arch: maple
data: {name: sun, sampler: {name: nshot, nshot: 16}}
treecut_generator.dropout_rate: 0.1
exp: ViT-B_16/few_shot/16-shot/MaPLe+ProTeCt
