_BASE_: ../../../trainers/MaPLe_ProTeCt/vit_b16_imagenet.yaml
model.arch: maple
data: {name: imagenet, sampler: {name: nshot, nshot: 16}}
treecut_generator.dropout_rate: 0.1
exp: ViT-B_16/few_shot/16-shot/MaPLe+ProTeCt
