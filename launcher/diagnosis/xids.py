"""The NVIDIA driver's error reports in the kernel's log."""

import re
from collections.abc import Sequence

# NVIDIA's codes for failing hardware. Others, such as 13, 31, 43 and 45, a program can cause.
# For 94, a contained error, NVIDIA's advice is only to restart the program.
_HARDWARE_XIDS = {
    48: "an uncorrectable ECC error",
    62: "a halted micro-controller",
    64: "a failure to retire bad memory",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    95: "an uncontained ECC error",
    119: "its system processor timed out",
    120: "an error of its system processor",
    140: "an unrecovered ECC error",
}
# NVLink 5 also reports errors that it has recovered from, and calls those "Nonfatal".
_NVLINK_5_XIDS = range(144, 151)
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([^)]*)\): (\d+)")
_GPU_ROW = re.compile(r"^(\d+), *(\S+), *0*([0-9a-f]{4,}:\w\w:\w\w)\.\d", re.I | re.M)


def of_hardware(lines: Sequence[str]) -> tuple[str, str] | None:
    """Return what is wrong with a GPU, and the line that says so."""
    for line in lines:
        if found := _XID.search(line):
            code = int(found[2])
            is_fatal_link = code in _NVLINK_5_XIDS and re.search(r"\bFatal\b", line)
            if what := "a fatal NVLink error" if is_fatal_link else _HARDWARE_XIDS.get(code):
                return f"GPU {found[1]} reported Xid {code}: {what}", line
    return None


def of_own_gpus(lines: Sequence[str], buses: str, chosen: str | None) -> list[str]:
    """Return the kernel's lines, less the Xids of GPUs that are known not to be `chosen`.

    `buses` are nvidia-smi's rows of index, UUID and bus. A GPU that has dropped out has none.
    """
    if chosen is None:
        return list(lines)
    names = set(filter(None, chosen.split(",")))
    rows = _GPU_ROW.findall(buses)
    own = {bus.lower() for index, uuid, bus in rows if names & {index, uuid}}
    # Only when the rows account for all of ours is an address that they lack another's.
    has_all = len(own) == len(names)
    others = {bus.lower() for _, _, bus in rows if own} - own

    def is_anothers(line: str) -> bool:
        bus = found[1].lower().partition(".")[0] if (found := _XID.search(line)) else None
        return bus is not None and (bus in others or (has_all and bus not in own))

    return [line for line in lines if not is_anothers(line)]
