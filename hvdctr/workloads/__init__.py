"""Programs that run inside the image, and the reports on them. Python 3.6, and nothing else of ours.

A job gets this package as `hvdctr_workloads`: see hvdctr.launch.bundle. Importing a module never loads TensorFlow.
"""
