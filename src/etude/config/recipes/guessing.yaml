# A 135M model plays a game of three turns, and learns to follow its advice to find a number from 1 to 7.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  system_prompt: ""
  rollout_batch_size: 4
rollout:
  env: {path: guessing, kwargs: {advice: true}, val_size: 64}
  max_turns: 3
  max_new_tokens: 3
run:
  steps: 20
  eval_every: 20
