model:
  path: /tmp/format-1-lag/model
  adapter: null
  dtype: float32
  device: cpu
  fast_path: true
  image_cache_gb: 1.0
tuner:
  freeze_llm: false
  freeze_vit: true
  freeze_aligner: true
  target_modules:
  - all-linear
  target_regex: null
  modules_to_save: []
  dropout: 0.0
  rank: 1
  alpha: 32.0
  use_rslora: false
  use_dora: false
  kind: lora
  init: default
algorithm:
  kind: grpo
  loss: null
  ratio: null
  weighting: null
  clip_low: null
  clip_high: null
  refills: null
  length_penalty: null
  kl_in: null
  dual_clip: null
  cispo_cap: 5.0
  entropy_coef: 0.0
  mask_cut_off: false
  minibatches: 1
  epochs: 1
  mismatch_cap: 2.0
  kl_coef: 0.0
  kl_estimator: null
  kl_target: null
  kl_horizon: 10
  reference:
    decay: 1.0
    every: 1
  advantage: null
data:
  train_files:
  - path: /tmp/format-1-lag/train.jsonl
    weight: null
  val_files: []
  val_fraction: 0.0
  layout: null
  prompt_key: null
  answer_key: null
  image_key: null
  image_dir: null
  image_urls:
    allow: false
    max_mb: 20.0
    timeout: 30.0
  min_pixels: null
  max_pixels: null
  encoding: null
  delimiter: null
  system_prompt: null
  format_prompt: null
  chat_template: auto
  chat_template_kwargs: {}
  max_prompt_length: 1024
  max_reply_length: 1024
  overlong: drop
  shuffle: false
  rollout_batch_size: 4
  val_batch_size: -1
  generator:
    share: 0.5
    val_size: 2
    levels: null
    curriculum: adaptive
    start_level: 0
    raise_at: 0.7
    lower_at: 0.1
    window: 8
    kind: arithmetic
  selection: all
  explore: 0.1
  solved_at: 1.0
rollout:
  group_size: 2
  max_new_tokens: 6
  temperature: 1.0
  top_k: null
  top_p: 1.0
  stop: []
  max_logprob_gap: 0.5
  tools: []
  env: null
  max_turns: 4
  max_episode_tokens: null
  turn_timeout: 30.0
  max_result_chars: 2000
  advance: together
  max_lag: 1
  engine:
    kind: native
    cache_gb: 2.0
    max_batch: 256
reward:
- path: /tmp/format-1-lag/digits.py:reward
  name: null
  weight: 1.0
  kwargs: {}
  convention: auto
  timeout: null
  concurrency: null
  in_process: true
  as_messages: false
optim:
  lr: 0.003
  schedule:
    warmup_steps: 0
    warmup_lr_init: 0.0
    kind: constant
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  micro_batch_tokens: 1536
  activation_checkpointing: false
run:
  dir: /tmp/format-1-lag/lagging-run
  steps: 2
  epochs: null
  seed: 0
  eval_every: 10
  save_every: 10
  keep_last: 2
  best_metric: val/reward
  best_mode: max
  early_stop_patience: null
  trackers: []
  processes: 1
  shard: false
  ray: null
