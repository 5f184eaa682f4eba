"""Turns a config into a plan, a tokenizer, a policy or a reward model."""
