# Teach a 135M model to hand long arithmetic to a tool, and to report what comes back.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  generator: {kind: long_arithmetic, val_size: 64}
  rollout_batch_size: 4
rollout:
  tools: [calculator]
  max_turns: 2
  max_new_tokens: 32
reward: math
run:
  steps: 24
  eval_every: 24
