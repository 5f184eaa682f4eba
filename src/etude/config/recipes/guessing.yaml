# A 135M model plays a game of three turns: find a number from 1 to 7, told "higher" or "lower".
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  system_prompt: ""
  rollout_batch_size: 4
rollout:
  env: {path: guessing, val_size: 32}
  max_turns: 3
  max_new_tokens: 3
run:
  steps: 30
  eval_every: 30
