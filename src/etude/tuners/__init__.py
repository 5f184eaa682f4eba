"""Tuners decide which weights train. Each one subclasses `base.Tuner`."""
