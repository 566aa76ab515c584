"""`launch --audit`, inside the user's process: it samples the first steps, and sends the samples to hvdctr.

Each framework has an adapter, which feeds `samples.py`. No rank talks to another, so the audit adds no collective.
hvdctr.workloads.reports.audit judges.
"""
