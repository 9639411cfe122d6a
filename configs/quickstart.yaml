# distilgpt2 learns to continue a review warmly, scored by a sentiment classifier.
actor:
  model: distilbert/distilgpt2
  learning_rate: 2.0e-5
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
data:
  path: prompts/reviews.txt
  held_out: 0.2
generation:
  max_answer_tokens: 20
train:
  steps: 60
  batch_size: 16
