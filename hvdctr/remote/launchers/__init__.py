"""Starting ranks without MPI: each host starts its own, with the variables that their framework reads.

This is here, and not with the controller's launchers, since on Kubernetes a pod has to work it out.
"""
