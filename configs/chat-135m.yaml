# A small chat model learns to finish its answer within the limit, without saying too little.
# Its pad token is its end token, and the reward pays for stopping: both invite a collapse.
actor:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 16
critic:
  lora_rank: 16
reward:
  function: rewards.py:complete_answer
data:
  path: prompts/tasks.txt
  max_prompt_tokens: 96
  held_out: 0.2
generation:
  max_answer_tokens: 48
train:
  steps: 250
  batch_size: 4
eval:
  every: 0
