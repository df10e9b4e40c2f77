"""Single measurements. Each file is a program of its own."""
