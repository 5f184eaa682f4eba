# Arithmetic that gets harder as a 135M model gets better at it.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  generator: {kind: arithmetic}
  system_prompt: Answer briefly.
rollout:
  max_new_tokens: 16
reward: math
run:
  steps: 40
  eval_every: 20
