"""Carries out what a user asks for: to train, check, evaluate, chat or export."""
