"""A training job from a config: its model, its estimate, and the search for its best layout."""
