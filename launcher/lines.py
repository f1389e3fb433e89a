"""From the bytes that a program writes to lines that are safe to show."""

import codecs
import re

LONGEST_LINE = 1 << 20
MOST_KEPT = 256 << 20

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class LineSplitter:
    """Splits a program's output into printable lines.

    Of a line that redraws itself with carriage returns, only the last state is kept.
    """

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._open = ""

    def feed(self, data: bytes) -> list[str]:
        """Return the lines that `data` completes. One that is too long comes in parts."""
        *done, rest = (self._open + self._decoder.decode(data)).split("\n")
        # One return before the text marks a line that redraws; one after it may yet start a redraw.
        before = "\r" if "\r" in rest else ""
        after = "\r" if rest.endswith("\r") else ""
        self._open = before + _last_state(rest) + after
        if len(self._open) > LONGEST_LINE:
            done.append(self._open)
            self._open = ""
        return [printable(_last_state(line)) for line in done]

    def finish(self) -> list[str]:
        """Return the last line, if it had no line end."""
        self._open += self._decoder.decode(b"", final=True)
        return self.feed(b"\n") if self._open else []

    @property
    def progress(self) -> str:
        """The present state of a line that is redrawing itself."""
        return printable(_last_state(self._open)) if "\r" in self._open else ""


class OutputBuffer:
    """A command's output in memory. Past the limit its start goes, and a line says so."""

    def __init__(self) -> None:
        self.size = 0  # Of all that came.
        self._end = bytearray()

    def extend(self, data: bytes) -> None:
        self.size += len(data)
        self._end += data
        del self._end[:-MOST_KEPT]

    def __bytes__(self) -> bytes:
        lost = self.size - len(self._end)
        note = f"[gpulaunch: the first {lost:,} bytes of this output were not kept]\n"
        return note.encode() + self._end if lost else bytes(self._end)

    def text(self) -> str:
        return bytes(self).decode(errors="replace")


def printable(text: str) -> str:
    """Remove colours and cursor moves, and spell out other control characters."""
    if text.isprintable():
        return text
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", _ESCAPE_SEQUENCE.sub("", text))


def last_lines(data: bytes) -> str:
    """Return the end of a command's output, quoted for an error message."""
    splitter = LineSplitter()
    lines = [*splitter.feed(data[-65536:]), *splitter.finish()]
    return "\n".join(f"| {line[:500]}" for line in lines[-20:])


def _last_state(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]
