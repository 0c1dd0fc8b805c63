# A cluster to rehearse on: Ray's real autoscaler, whose nodes are processes of this machine.
# Start it with `python cluster/local.py`, not `ray up`. That script also sets the token and the time to save.
cluster_name: raymega-local
max_workers: 2
upscaling_speed: 10.0
idle_timeout_minutes: 0.25

provider:
  type: external
  module: ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider
  launch_multiple: true  # or it starts one node when asked for two
  use_node_id_as_ip: true
  disable_node_updaters: true
  disable_launch_config_check: true

head_node_type: ray.head.default  # the provider knows its head by this name
available_node_types:
  ray.head.default:
    resources: {CPU: 0}
    max_workers: 0
    node_config: {}
  worker:
    resources: {CPU: 1, object_store_memory: 104857600}
    min_workers: 0
    max_workers: 2
    node_config: {}

# The provider has no defaults for these, and runs no command.
auth: {}
file_mounts: {}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
