# Sourced by the launchers of models with an MTP head. `draft_args FLAGS...` sets DRAFT_ARGS, with which the engines draft
# with that head and the trainer keeps it up with the policy. That changes neither what is sampled nor what is learnt.
# It is left empty with MTP=0, and if --hf-checkpoint is a folder whose weights lack the head.

draft_args() {
    local folder= previous= word
    for word in "$@"; do
        if [[ $previous == --hf-checkpoint ]]; then folder=$word; fi
        if [[ $word == --hf-checkpoint=* ]]; then folder=${word#*=}; fi
        previous=$word
    done
    DRAFT_ARGS=()
    if [[ ${MTP:-1} == 0 ]]; then return; fi
    local files=("$folder"/*.safetensors)  # each begins with its tensors' names
    if [[ -n $folder && -f ${files[0]:-} ]] && ! grep -aq 'mtp\.fc\.weight"' <(head -qc 16M -- "${files[@]}"); then
        echo "$folder has no MTP head, so the engines decode without a draft." >&2
        return
    fi
    DRAFT_ARGS=(
        --mtp-num-layers 1
        --enable-mtp-training
        --sglang-speculative-algorithm EAGLE
        --sglang-speculative-num-steps 3
        --sglang-speculative-eagle-topk 1
        --sglang-speculative-num-draft-tokens 4
    )
}
