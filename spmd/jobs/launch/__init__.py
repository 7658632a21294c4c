"""A job as the command that starts it in a framework, and what each framework cannot run."""
