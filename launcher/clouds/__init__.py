"""Where machines come from.

To add a cloud:

1. If it rents machines, implement `Service` (`rented/service.py`) in a new folder, with the file
   names of `aws/`. Failover, the ledger, limits and clean-up come with `rented/`. For any other,
   implement `Cloud` (`base.py`).
2. Say what it can do in `capabilities.py`. Code outside `clouds/`, `spec/` and `compat/` asks only
   that, and reaches a cloud through `registry.py`.
3. Add it to `registry.py`, and its name to `PAID_CLOUDS` (`spec/rental.py`) or `CLOUDS`
   (`spec/run.py`). Run scripts/schema.py and scripts/reference.py.
4. Describe its metadata service in `SERVICES` (`common/metadata.py`). Without that, its machines
   never see a spot notice.
5. Add its package and its SDK to pyproject.toml.
6. Simulate it in tests/testbed/, and add it to `CLOUDS` in tests/support.py. The tests of money,
   failover and recovery then run on it.

Two clouds import the agent: `local`, to end a machine's processes, and `rented/`, to boot a machine
with the watchdog.
"""
