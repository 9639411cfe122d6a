# distilgpt2 learns to turn a doubtful review into a warm one, scored by a sentiment classifier.
algorithm: grpo
group:
  size: 4
actor:
  model: distilbert/distilgpt2
  lora_rank: 8
  learning_rate: 7.0e-4
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
data:
  path: prompts/reviews.txt
  held_out: 0.2
generation:
  max_answer_tokens: 24
  stop_strings: [".", "!", "\n"]
  temperature: 0.7
train:
  steps: 12
  warmup_steps: 2
  batch_size: 16
