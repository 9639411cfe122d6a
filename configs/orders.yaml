# A chatty model learns to pick one fact out of a note about an order. docs/tutorial.md goes through it.
algorithm: grpo
group: {size: 4}
actor: {model: HuggingFaceTB/SmolLM2-135M-Instruct, lora_rank: 16, learning_rate: 5.0e-4}
reward: {function: "rewards.py:correct"}
data: {path: prompts/orders.jsonl, held_out: 0.2, system_prompt: Be brief.}
goal: {answer_words: [1, 2]}
generation: {max_answer_tokens: 8}
train: {steps: 40, batch_size: 16, warmup_steps: 2}
