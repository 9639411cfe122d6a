task: rl
output_dir: tightened
seed: 1
algorithm: ppo
trust_remote_code: false
actor:
  learning_rate: 0.05
  weight_decay: 0.0
  lora_rank: 0
  lora_alpha: null
  lora_modules: null
  zero_stage: 0
  gradient_checkpointing: false
  offload_optimizer: false
  model: stored/actor
  ema: false
  ema_decay: 0.992
  special_tokens: []
critic:
  learning_rate: null
  weight_decay: 0.0
  lora_rank: 0
  lora_alpha: null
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
  convention: auto
  append_eos: null
  max_tokens: null
  timeout: 60.0
  time_limit: null
  retries: 4
  sum: []
  calibrate: true
  clip: null
  cutoff_penalty: null
  offload: false
  learning_rate: null
  weight_decay: 0.0
  lora_rank: 0
  lora_alpha: null
  lora_modules: null
  zero_stage: 0
  gradient_checkpointing: false
  offload_optimizer: false
  junk:
  - empty
  - markers
  - punctuation
  - cut_short
  - looping
  - word_salad
  - echo
  - other_answer
  junk_weight: 0.5
  margin: 0.0
data:
  path: prompts.txt
  name: null
  split: null
  column: null
  answer_column: null
  encoding: null
  max_prompt_tokens: 8
  max_tokens: null
  overlong: drop
  chat_template: true
  system_prompt: null
  template_options: {}
  whole_rows: true
  held_out: 0.1
  held_out_path: null
  shares: null
  deepspeed_chat_split: null
  deepspeed_chat_formats: true
pretrain:
  path: null
  name: null
  split: null
  column: null
  encoding: null
  coefficient: 1.0
goal:
  answer_words: null
  same_answers: null
generation:
  max_answer_tokens: 10
  min_answer_tokens: 2
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  stop_tokens: []
  stop_strings: []
  end_markers: []
train:
  steps: 60
  data_passes: null
  stop_after: null
  batch_size: 8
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
  clip_high: null
  value_clip: 0.2
  gamma: 1.0
  gae_lambda: 0.95
  entropy_bonus: 0.0
  whiten: true
group:
  size: 8
  scale: none
  average: token
  ratio: null
  kl_in: reward
  kl_correction: true
  redraws: 0
kl:
  coefficient: 0.01
  target: null
  early_stop: 0.05
guards:
  enabled: true
  probe_every: 4
  probe_answers: 32
  max_rollbacks: 3
  warn_only: []
checkpoint:
  every: 50
  keep: 1
  time_share: 0.05
eval:
  every: 100
  answers: 8
  reward: null
log:
  samples: 1
  print_answers_every: 0
  tensorboard: false
  tensorboard_dir: null
  wandb_project: null
pipeline:
  sft: {}
  reward: {}
  rl: {}
