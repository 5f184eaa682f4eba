"""Where tasks come from, and how they become prompts."""
