"""Turns messages into tokens and loss masks by a chat template, and finds the tool calls in a reply."""
