"""Tagging the ranks' output and explaining a job's end. The controller and the launcher's pod both run this."""
