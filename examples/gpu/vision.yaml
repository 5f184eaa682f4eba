# A 3B vision-language model learns geometry from diagrams, on a card of 24 GB. docs/gpu.md says how far this has been checked.
model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
tuner: {kind: lora, rank: 16}
data:
  train_files: hiyouga/geometry3k@train
  val_files: hiyouga/geometry3k@validation
  system_prompt: Work through the problem, and put your final answer in \boxed{}.
  max_pixels: 401408 # at most 512 tokens for an image
  max_prompt_length: 1024
  rollout_batch_size: 16
rollout:
  group_size: 8
  max_new_tokens: 1024
reward: math
optim:
  schedule: {warmup_steps: 5}
run:
  dir: runs/vision
  steps: 200
  eval_every: 25
