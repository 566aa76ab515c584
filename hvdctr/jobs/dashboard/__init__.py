"""The web page that shows the jobs."""
