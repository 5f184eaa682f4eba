# Teach a 135M model short word problems, in a few minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm:
  length_penalty: 0.2 # or a right answer that runs on to the limit earns as much as one that ends
data:
  generator: {kind: word_problems, levels: 1, val_size: 128}
  rollout_batch_size: 8
rollout:
  group_size: 8
  max_new_tokens: 32
reward: math
run:
  steps: 40
  eval_every: 10
