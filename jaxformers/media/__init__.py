"""Sound and images: reading users' files, and turning them into a model's arguments."""
