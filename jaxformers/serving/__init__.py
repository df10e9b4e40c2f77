"""HTTP over the runners. Start at `app.py`."""
