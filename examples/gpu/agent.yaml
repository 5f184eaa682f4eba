# A 4B model learns to use a calculator inside an agent of the OpenAI Agents SDK, on a card of 24 GB.
# It needs `pip install openai-agents`. docs/gpu.md says how far this has been checked.
model:
  path: Qwen/Qwen3-4B-Instruct-2507
tuner: {kind: lora, rank: 16}
data:
  train_files: openai/gsm8k:main@train
  val_files: openai/gsm8k:main@test[:256]
  system_prompt: Use the calculator for all arithmetic, and put your final answer in \boxed{}.
  max_prompt_length: 512
  rollout_batch_size: 16
rollout:
  agent: ../agents/calculator_agent.py:run
  group_size: 8
  max_turns: 8
  max_new_tokens: 512
  max_episode_tokens: 4096
reward: math
optim:
  schedule: {warmup_steps: 5}
run:
  dir: runs/agent
  steps: 100
  eval_every: 25
