# Teach a 256M vision-language model to count circles by colour, on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  generator: {kind: shapes, levels: 1, pictures: 64, val_size: 128}
  max_pixels: 262144 # one tile of 512 x 512
  rollout_batch_size: 8
rollout:
  group_size: 16
  max_new_tokens: 8
reward: math
optim:
  lr: 3.0e-4 # a steered rate learns these replies of a few tokens more slowly
run:
  steps: 30
  eval_every: 30
