# PPO teaches an 82M model to go on with film reviews warmly, with a sentiment classifier as the reward.
model:
  path: distilbert/distilgpt2
algorithm:
  kind: ppo
  kl_coef: 0.02
data:
  generator: {kind: reviews, val_size: 64}
  rollout_batch_size: 32
rollout:
  group_size: 1
  max_new_tokens: 12
reward: distilbert/distilbert-base-uncased-finetuned-sst-2-english
run:
  steps: 24
  eval_every: 12
