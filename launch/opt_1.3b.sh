#!/usr/bin/env bash
# Step 3 of DeepSpeed-Chat for OPT-1.3b. An absent or empty argument takes its default.
# Usage: opt_1.3b.sh [ACTOR] [CRITIC] [ACTOR_ZERO_STAGE] [CRITIC_ZERO_STAGE] [OUTPUT] [more flags ...]
set -u
checkout=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
source "$checkout/launch/common.sh"

take_positional 5 "$@"
shift "${#positional[@]}"
actor=${positional[0]:-AdamG012/chat-opt-1.3b-sft-deepspeed}
critic=${positional[1]:-AdamG012/chat-opt-350m-reward-deepspeed}
actor_zero_stage=${positional[2]:-3}
critic_zero_stage=${positional[3]:-3}
output=${positional[4]:-./output}

run_logged "$output" deepspeed --master_port 12346 "$checkout/launch/main.py" \
    --data_path Dahoas/rm-static \
    --data_split 2,4,4 \
    --actor_model_name_or_path "$actor" \
    --critic_model_name_or_path "$critic" \
    --per_device_generation_batch_size 1 \
    --per_device_training_batch_size 1 \
    --generation_batches 1 \
    --ppo_epochs 1 \
    --gradient_accumulation_steps 1 \
    --num_padding_at_beginning 1 \
    --max_prompt_seq_len 256 \
    --max_answer_seq_len 256 \
    --actor_learning_rate 9.65e-6 \
    --critic_learning_rate 5e-6 \
    --num_train_epochs 2 \
    --lr_scheduler_type cosine \
    --num_warmup_steps 100 \
    --actor_dropout 0.0 \
    --seed 1234 \
    --actor_zero_stage "$actor_zero_stage" \
    --critic_zero_stage "$critic_zero_stage" \
    --output_dir "$output" \
    --tensorboard_path "$output" \
    --deepspeed \
    --enable_ema \
    --enable_tensorboard \
    "$@"
