# A small model learns to finish "Anna has a kite. Tom has a drum. The drum belongs to" with the right name.
# The reward is the accuracy. Always picking one of the two names at random would score 0.5.
algorithm: grpo
group:
  size: 4
actor:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 16
  learning_rate: 5.0e-4
reward:
  function: rewards.py:names_the_owner
data:
  path: prompts/owners.jsonl
  chat_template: false
  held_out: 0.2
generation:
  max_answer_tokens: 3
  stop_tokens: [".", ",", "\n"]
  temperature: 0.7
kl:
  coefficient: 0
train:
  steps: 60
  batch_size: 16
eval:
  every: 0
  answers: 128
