# A 7B model learns school maths by GRPO, with LoRA on 4-bit weights, on one 24 GB card.
# It passes `rlhf check --on 24GB`. It has not been run on a GPU, or with these weights and data.
# By that estimate it needs up to 66 GB of disk, and 23 GB of host memory: see docs/memory.md.
# Needs: pip install ".[quantize]"
output_dir: runs/grpo-7b-qlora
algorithm: grpo
actor:
  model: Qwen/Qwen2.5-7B-Instruct
  lora_rank: 16
  quantize: nf4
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
  batch_size: 32
