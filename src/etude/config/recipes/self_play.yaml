# With no training file, a 135M model writes sums for itself, and learns both to solve and to write them.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  generator: {kind: proposer, form: expressions}
  system_prompt: Answer briefly.
rollout:
  max_new_tokens: 16
reward: math
run:
  steps: 20
  eval_every: 10
