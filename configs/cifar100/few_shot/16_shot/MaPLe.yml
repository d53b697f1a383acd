_BASE_: ../../../trainers/MaPLe_ProTeCt/vit_b16.yaml
model.arch: maple
data: {name: cifar100, sampler: {name: nshot, nshot: 16}}
exp: ViT-B_16/few_shot/16_shot/MaPLe
# The authors' file leaves the scheduler off, so the warm-up's rate holds to the end.
optim: {lr: 0.001, use_scheduler: false}
