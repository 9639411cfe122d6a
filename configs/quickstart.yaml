# distilgpt2 learns to continue a review warmly, scored by a sentiment classifier.
actor:
  model: distilbert/distilgpt2
  learning_rate: 5.0e-5
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
data:
  path: prompts/reviews.txt
  held_out: 0.2
generation:
  max_answer_tokens: 16
train:
  steps: 50
  batch_size: 12
