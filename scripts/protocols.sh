# The protocols behind every experiment script. They read DATA, OUTPUT and SEEDS from the environment,
# and a script's arguments after its own are KEY VALUE settings. A finished run is skipped, another resumed.
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
DATA=${DATA:-data}
OUTPUT=${OUTPUT:-output}
SEEDS=${SEEDS:-1 2 3}
SHOTS=16
SETTINGS=()
W= VARIANT= # parts of folder names, set by the scripts that have them
OTHER_DATASETS="caltech101 oxford_pets stanford_cars oxford_flowers food101 fgvc_aircraft sun397 dtd eurosat ucf101"
IMAGENET_VARIANTS="imagenetv2 imagenet_sketch imagenet_a imagenet_r"

# arguments "NAME..." "$@": assign the script's arguments to those names, and the rest to SETTINGS.
arguments() {
    local names=$1 name
    shift
    for name in $names; do
        (($#)) || { echo "usage: $0 $names [KEY VALUE ...]" >&2; exit 2; }
        printf -v "$name" %s "$1"
        shift
    done
    SETTINGS=("$@")
}

# context_arguments "$@": those of CoOp's main.sh, which describe the context.
context_arguments() {
    arguments "DATASET CFG CTP NCTX SHOTS CSC" "$@"
    VARIANT=/nctx${NCTX}_csc${CSC}_ctp$CTP
    SETTINGS=(TRAINER.COOP.N_CTX "$NCTX" TRAINER.COOP.CSC "$CSC" TRAINER.COOP.CLASS_TOKEN_POSITION "$CTP" "${@:7}")
}

# run FOLDER [FLAG ...] [KEY VALUE ...]: one run of TRAINER with recipe CFG on DATASET, with SEED.
run() {
    local folder=$1 recipes=$REPO/configs/trainers/${RECIPES:-$TRAINER} dataset=$REPO/configs/datasets/$DATASET.yaml
    shift
    if [[ ! -f $dataset ]]; then
        echo "error: there is no dataset '$DATASET'. Choose from:" $(basename -s .yaml "$REPO"/configs/datasets/*) >&2
        exit 2
    fi
    protect train --root "$DATA" --seed "$SEED" --trainer "$TRAINER" --output-dir "$OUTPUT/$folder" \
        --dataset-config-file "$dataset" --config-file "$recipes/$CFG.yaml" "$@" ${SETTINGS[@]+"${SETTINGS[@]}"}
}

# each_seed FOLDER COMMAND...: run the command for every seed, then summarise the folder.
each_seed() {
    local summarised=$1
    shift
    for SEED in $SEEDS; do "$@"; done
    protect results "$OUTPUT/$summarised"
}

recipe() { echo "$TRAINER/${CFG}_${SHOTS}shots${VARIANT:-}"; }
base_to_new_folder() { echo "base2new/$1/$DATASET/shots_$SHOTS${W:+_$W}/$TRAINER/$CFG/seed$SEED"; }

few_shot() { run "$DATASET/$(recipe)/seed$SEED" DATASET.NUM_SHOTS "$SHOTS"; }

# evaluate FOLDER MODEL [KEY VALUE ...]
evaluate() { run "$1" --eval-only --model-dir "$2" DATASET.NUM_SHOTS "$SHOTS" "${@:3}"; }

# from_imagenet [MODEL]: another dataset or domain, under the model trained on ImageNet.
from_imagenet() { evaluate "evaluation/$(recipe)/$DATASET/seed$SEED" "${1:-$OUTPUT/imagenet/$(recipe)/seed$SEED}"; }

train_base() { run "$(base_to_new_folder train_base)" DATASET.NUM_SHOTS "$SHOTS" DATASET.SUBSAMPLE_CLASSES base; }

# test_half base|new [MODEL]
test_half() {
    local trained=$OUTPUT/$(base_to_new_folder train_base)
    evaluate "$(base_to_new_folder "test_$1")" "${2:-$trained}" DATASET.SUBSAMPLE_CLASSES "$1"
}

# test_new_into FOLDER: with another folder in OUTPUT's place for the test.
test_new_into() {
    local trained=$OUTPUT/$(base_to_new_folder train_base)
    OUTPUT=$1 test_half new "$trained"
    protect results "$(dirname "$trained")" "$1/$(dirname "$(base_to_new_folder test_new)")"
}

test_new() { test_new_into "$OUTPUT"; }

test_both_halves() { for half in base new; do test_half $half "$DIR/base/seed$SEED"; done; }

# protect_paper METHOD "$@": the ProTeCt paper's recipe. TRAINER=METHOD trains its baseline under the same one.
protect_paper() {
    RECIPES=$1_ProTeCt
    TRAINER=${TRAINER:-$RECIPES}
    arguments "DATASET SHOTS" "${@:2}"
    CFG=vit_b16
    [[ $DATASET == imagenet ]] && CFG=vit_b16_imagenet
    # Other settings make another experiment, which gets a folder of its own.
    ((${#SETTINGS[@]} == 0)) || VARIANT=_$(printf '%s\n' "${SETTINGS[@]}" | cksum | cut -d' ' -f1)
    each_seed "$DATASET/$(recipe)" few_shot
}
