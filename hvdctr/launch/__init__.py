"""The way of a job: JobSpec, workers, their facts, Plan, attempt, Result. lifecycle.py has it from end to end."""
