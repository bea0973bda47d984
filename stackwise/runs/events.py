"""The bytes of TensorBoard's event files.

tensorboardX's own writer works in a thread, and reaches buckets by other means than fsspec.
"""

import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def new_file(folder: Path) -> Path:
    """Returns a name for the next event file. TensorBoard reads them in the order of names."""
    number = len(list(folder.glob("events.*")))  # A quick restart is within the same second.
    return folder / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{number:04}"


def start(step: int) -> bytes:
    """Returns a file's first events, which make TensorBoard drop earlier files' from `step` on."""
    return _event(file_version="brain.Event:2") + _event(step=step, session_log={"status": "START"})


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    """Returns an event for each value, by its tag."""
    from tensorboardX.summary import scalar

    return b"".join(_event(step=step, summary=scalar(tag, x)) for tag, x in values.items())


def _event(**fields: Any) -> bytes:
    """Returns a TFRecord: the event's length and the event, each followed by its checksum."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(event)), event
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
