output_dir: full
seed: 1
actor:
  learning_rate: 0.5
  weight_decay: 0.0
  lora_rank: 0
  lora_modules: null
  zero_stage: 0
  gradient_checkpointing: false
  offload_optimizer: false
  model: stored/actor
  ema: true
  ema_decay: 0.992
  special_tokens: []
critic:
  learning_rate: null
  weight_decay: 0.0
  lora_rank: 0
  lora_modules: null
  zero_stage: 0
  gradient_checkpointing: false
  offload_optimizer: false
  model: null
reference:
  model: null
  offload: false
reward:
  model: stored/reward
  function: null
  url: null
  name: null
  weight: 1.0
  label: null
  text: auto
  append_eos: null
  max_tokens: null
  timeout: 60.0
  retries: 4
  sum: []
  calibrate: true
  clip: null
  cutoff_penalty: null
  offload: false
data:
  path: prompts.txt
  name: null
  split: null
  column: null
  encoding: null
  max_prompt_tokens: 8
  overlong: drop
  chat_template: true
  held_out: 0.1
  deepspeed_chat_split: null
pretrain:
  path: null
  name: null
  split: null
  column: null
  encoding: null
  coefficient: 1.0
generation:
  max_answer_tokens: 10
  min_answer_tokens: 2
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  stop_tokens: []
  end_markers: []
train:
  steps: 8
  data_passes: null
  stop_after: null
  batch_size: 4
  micro_batch_tokens: null
  dtype: auto
  schedule: constant_with_warmup
  warmup_steps: 2
  max_grad_norm: 1.0
  gather_for_rollout: null
  fast_path: true
ppo:
  epochs: 1
  minibatches: 1
  clip: 0.2
  value_clip: 0.2
  gamma: 1.0
  gae_lambda: 0.95
  entropy_bonus: 0.0
  whiten: true
kl:
  coefficient: 0.1
  target: 1.0
  early_stop: 0.05
guards:
  enabled: true
  probe_every: 50
  probe_answers: 16
  max_rollbacks: 3
checkpoint:
  every: 4
  keep: 1
eval:
  every: 4
  answers: 8
log:
  samples: 2
  print_answers_every: 0
  tensorboard: false
  tensorboard_dir: null
  wandb_project: null
