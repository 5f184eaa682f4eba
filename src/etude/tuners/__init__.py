"""What trains. Each tuner is a `base.Tuner`."""
