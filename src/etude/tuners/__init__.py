"""What trains. A tuner changes a frozen network so that it starts out equal, with float32 weights to learn."""
