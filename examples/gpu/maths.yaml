# A 1.5B model with LoRA on one GPU of 24 GB or more. It has not been run: see docs/scaling.md.
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
tuner: {kind: lora, rank: 16}
data:
  train_files: openai/gsm8k:main@train
  val_files: openai/gsm8k:main@test
  max_prompt_length: 512
  rollout_batch_size: 32
rollout:
  group_size: 8
  max_new_tokens: 512
reward: math
optim: {lr: 2e-5}
run:
  dir: runs/gsm8k-1.5b
  steps: 200
  eval_every: 25
