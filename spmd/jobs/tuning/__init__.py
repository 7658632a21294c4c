"""The search for a job's fastest layout. Bounds prune it, guesses order it, and `estimate` has the say."""
