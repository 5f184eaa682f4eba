"""Samplers: token ids in; token ids, log-probs and a stop reason out."""
