# Teach a 135M model to write small functions that pass their tests. It needs Linux, for the sandbox.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  generator: {kind: functions, val_size: 64}
  rollout_batch_size: 4
rollout:
  max_new_tokens: 40
reward: code
run:
  steps: 20
  eval_every: 20
