"""Generation. Start at `engine.py`: each step is planned by the scheduler, run by the model runner, and sampled."""
