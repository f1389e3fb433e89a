"""Moving a run's supervisor to a controller, and what keeps it going there.

The controller runs the same supervisor, in a $GPULAUNCH_HOME of its own, and starts it as any
successor is started. The stage in `controller.json` (`runs/controller/location.py`) says who may
act. Each stage is saved before its work, so a kill at any point is picked up.

- PREPARING: the client supervises. The controller boots, installs, gets the run's inputs, and
  proves that it can rent and log in (`preparing.py`, `proof.py`).
- COPYING: nobody supervises. The supervisor's parent starts a process that only sends the records.
  On a failure the client goes on (`handover.py`, `state.py`).
- STARTING: the controller is asked to accept, until it confirms or is known to be gone
  (`handover.py`, `service.py`).
- HANDED_OVER: the client's folders are a mirror (`runs/controller/mirror.py`). Commands that write
  run on the controller, so every lock stays on one computer.
- RELEASED: the client supervises again. If the run goes on, it shuts the controller out, reads the
  newest replica of the records from the machines, and prepares another (`takeback.py`).

A rented controller is a job of one machine, with its own ledger and tags (`clouds/controllers.py`),
so nothing that releases the job's machines can end it.
"""
