# A 1.5B model learns school maths with LoRA, on a card of 24 GB. docs/gpu.md says how far this has been checked.
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
tuner: {kind: lora, rank: 16}
data:
  train_files: openai/gsm8k:main@train
  val_files: openai/gsm8k:main@test
  system_prompt: Work through the problem, and put your final answer in \boxed{}.
  max_prompt_length: 512
  rollout_batch_size: 32
rollout:
  group_size: 8
  max_new_tokens: 1024
reward: math
optim:
  schedule: {warmup_steps: 5}
run:
  dir: runs/maths
  steps: 200
  eval_every: 25
