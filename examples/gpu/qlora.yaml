# An 8B thinking model learns in 4 bits, on a card of 24 GB. docs/gpu.md says how far this has been checked.
model:
  path: Qwen/Qwen3-8B
  quantize: nf4
tuner: {kind: lora, rank: 16}
data:
  train_files: open-r1/DAPO-Math-17k-Processed:en@train
  val_fraction: 0.01
  system_prompt: Put your final answer in \boxed{}.
  max_prompt_length: 1024
  rollout_batch_size: 8
rollout:
  group_size: 8
  max_new_tokens: 4096
  thinking_budget: 3072 # so that a long thought still ends in an answer
reward: math
optim:
  schedule: {warmup_steps: 5}
run:
  dir: runs/qlora
  steps: 200
  eval_every: 50
