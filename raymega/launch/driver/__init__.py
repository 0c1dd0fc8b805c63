"""The driver process: it finds room on the cluster, starts workers and ranks, keeps the record, and handles faults.

`supervisor.Supervisor` is the outer loop. It adds workers to a `WorkerGroup`, and runs one `RankGroup` after another.
Every message from a worker goes through `dispatch.dispatch`.

A lost node is handled in four steps:

1. `worker_group.WorkerGroup.mark_lost` notes its workers, when Ray Train finds them dead or they fall silent.
2. `rank_group.RankGroup.run` kills the other ranks, and returns the `Fault` that `diagnosis.Diagnosis` finds.
3. `recovery.Recovery.handle_fault` records the fault, or raises if another try is pointless.
4. `supervisor.Supervisor._run_ranks` starts new ranks on the surviving workers, from the snapshot that
   `snapshots.choose_origin` finds or else from the newest checkpoint. If too few survive, it first waits for room.
"""
