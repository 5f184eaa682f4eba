"""An OpenAI-compatible endpoint over Etude's engine, for `etude serve` and for agents in training.

The web server's thread only checks a request and queues it as a `Job`. The thread that owns the engine takes the jobs,
renders and samples them, and sends each one its answer.
"""
