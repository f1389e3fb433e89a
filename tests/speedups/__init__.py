"""What spares the suite's processes the same start-up work, while they run the same code.

Commands are forked from a process that has done their imports (`forking.py`). So no module of the
launcher may read the environment as it is imported.
"""

import shutil
from pathlib import Path


def add_quick_torch_import(packages):
    """Put quick_torch_import.py in the site-packages of an environment that a test has made."""
    shutil.copy(Path(__file__).with_name("quick_torch_import.py"), packages)
    (packages / "quick_torch_import.pth").write_text("import quick_torch_import\n")
