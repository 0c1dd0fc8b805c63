"""Released copies of cluster/local.py import this."""

from raymega.launch.ray.local_autoscaler import autoscaling_cluster as autoscaling_cluster
