"""HTTP over the runners' public methods."""
