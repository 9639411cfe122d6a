# DeepSpeed-Chat's OPT-1.3b settings for four GPUs, under which its actor collapsed.
# Start with: deepspeed --module rlhf train configs/opt-1.3b.yaml
seed: 1234
actor:
  model: AdamG012/chat-opt-1.3b-sft-deepspeed
  learning_rate: 9.65e-6
  zero_stage: 3
  ema: true
critic:
  model: AdamG012/chat-opt-350m-reward-deepspeed
  learning_rate: 5.0e-6
  zero_stage: 3
reward:
  model: AdamG012/chat-opt-350m-reward-deepspeed
data:
  path: Dahoas/rm-static
  deepspeed_chat_split: "2,4,4"
  chat_template: false
  max_prompt_tokens: 256
generation:
  max_answer_tokens: 256
train:
  data_passes: 2
  batch_size: 4
  dtype: fp16
  schedule: cosine
  warmup_steps: 100
log:
  tensorboard: true
