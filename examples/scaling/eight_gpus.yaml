# Every weight of a 7B model, sharded over eight GPUs of 80 GB. It has not been run: see docs/scaling.md.
model:
  path: Qwen/Qwen2.5-7B-Instruct
tuner: full
algorithm: {kind: grpo, minibatches: 4}
data:
  train_files: openai/gsm8k:main@train
  val_files: openai/gsm8k:main@test
  max_prompt_length: 512
  rollout_batch_size: 256
rollout:
  group_size: 8
  max_new_tokens: 1024
reward: math
optim:
  lr: 1e-6
  activation_checkpointing: true
run:
  dir: runs/gsm8k-7b
  steps: 200
  eval_every: 25
  save_every: 25
  processes: 8
  shard: true
