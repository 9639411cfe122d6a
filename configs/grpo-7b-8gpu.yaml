# A 7B model learns school maths by GRPO, with all its weights, on eight 80 GB cards.
# It passes `rlhf check --on 8x80GB`. It has not been run on a GPU, or with these weights and data.
# By that estimate it needs up to 945 GB of disk, and 31 GB of host memory: see docs/memory.md.
# Start with: deepspeed --module rlhf train configs/grpo-7b-8gpu.yaml
output_dir: runs/grpo-7b-8gpu
algorithm: grpo
actor:
  model: Qwen/Qwen2.5-7B-Instruct
  zero_stage: 2
  gradient_checkpointing: true
reward:
  function: rewards.py:ends_on_the_right_number
data:
  path: openai/gsm8k
  name: main
  system_prompt: Reason step by step, and end with the number that answers the question.
generation:
  max_answer_tokens: 1024
train:
  steps: 300
  batch_size: 256
