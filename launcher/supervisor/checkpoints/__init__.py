"""The supervisor's side of checkpoints: finding, backing up and restoring them.

`census.py` records which places hold a generation, and `runs/protection.py` works out from that
what a loss would cost. With --checkpoint-dir, a machine's checkpoint folder is a link to the
script's own while an attempt runs (`agent/files/script_folder.py`). Before each attempt,
checkpoints that only some machines have in other folders are set aside (`working_folders.py`).
"""
