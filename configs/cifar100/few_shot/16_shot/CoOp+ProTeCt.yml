_BASE_: ../../../trainers/CoOp_ProTeCt/vit_b16.yaml
model.arch: coop
data: {name: cifar100, sampler: {name: nshot, nshot: 16}}
treecut_generator.dropout_rate: 0.1
exp: ViT-B_16/few_shot/16-shot/CoOp+ProTeCt
