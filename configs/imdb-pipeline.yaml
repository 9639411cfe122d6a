# distilgpt2 learns to write warm reviews from preference pairs alone: rlhf pipeline configs/imdb-pipeline.yaml
# docs/stages.md says how to make the pairs.
actor:
  model: distilbert/distilgpt2
data:
  path: imdb-pairs.jsonl
  shares: 2,4,4
  held_out: 0.15
train:
  warmup_steps: 5
pipeline:
  sft:
    actor: {learning_rate: 1.0e-4}
    train: {data_passes: 1, schedule: linear}
  reward:
    reward: {learning_rate: 1.0e-4}
    train: {data_passes: 1, schedule: linear}
    eval: {answers: 32}
  rl:
    algorithm: grpo
    group: {size: 4}
    actor: {learning_rate: 5.0e-5}
    generation: {max_answer_tokens: 40}
    train: {steps: 40, batch_size: 16}
