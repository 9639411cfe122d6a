#!/usr/bin/env bash
# Step 1 of DeepSpeed-Chat for OPT-1.3b. An absent or empty argument takes its default.
# Usage: step1_opt_1.3b.sh [OUTPUT] [ZERO_STAGE] [more flags ...]
set -u
checkout=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
source "$checkout/launch/common.sh"

take_positional 2 "$@"
shift "${#positional[@]}"
output=${positional[0]:-./output_step1}

run_logged "$output" deepspeed "$checkout/launch/step1.py" \
    --data_path Dahoas/rm-static Dahoas/full-hh-rlhf Dahoas/synthetic-instruct-gptj-pairwise \
    yitingxie/rlhf-reward-datasets \
    --data_split 2,4,4 \
    --model_name_or_path facebook/opt-1.3b \
    --per_device_train_batch_size 8 \
    --max_seq_len 512 \
    --learning_rate 9.65e-6 \
    --weight_decay 0 \
    --num_train_epochs 16 \
    --lr_scheduler_type cosine \
    --num_warmup_steps 0 \
    --seed 1234 \
    --zero_stage "${positional[1]:-2}" \
    --output_dir "$output" \
    --tensorboard_path "$output" \
    --enable_tensorboard \
    "$@"
