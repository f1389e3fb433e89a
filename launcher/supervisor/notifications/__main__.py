"""Sends a run's last notifications: python -m gpulaunch.supervisor.notifications NAME NUMBER"""

import os
import sys

from ... import kept_code

_TRY_SECONDS = 3600

if __name__ == "__main__":
    kept_code.keep()
    if os.fork():  # Before the imports, since the supervisor waits for this process.
        os._exit(0)
    from ...common.threads import in_background
    from ...notify.sender import send_for
    from ...runs.journal import Journal
    from ...runs.record import RunFiles
    from .events import unsent
    from .notifier import urls_of

    files = RunFiles(sys.argv[1], int(sys.argv[2]))
    record = files.load()
    sending = [
        in_background(send_for, _TRY_SECONDS, url, unsent(record, index), files.notify_urls.exists)
        for index, url in enumerate(urls_of(record))
    ]
    for label, outcome in zip(record.spec.notify, sending, strict=False):
        if (reason := outcome.result()) and files.notify_urls.exists():
            Journal(record).warn(f"the last notification to {label} was given up: {reason}")
    if record.is_over:
        files.notify_urls.unlink(missing_ok=True)
