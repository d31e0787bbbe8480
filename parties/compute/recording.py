"""A compute party that also writes down all that it receives and opens, for `smpc demo` and for tests.

Two parties' records together hold the sites' values. So this is a program of its own, and no setting of the daemon.
"""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import NamedTuple

import msgpack

from parties import daemon
from parties.channel import MemberLink
from parties.compute.hub import JobNetwork
from parties.compute.jobs import PartyJobs
from protocols.arrays import Array
from protocols.consortium.messages import Frame, decode_frame
from protocols.sharing.field import as_integers

PROGRAM = ("-m", "parties.compute.recording")
RECORD_NAME = "record.msgpack"


class Transcript(NamedTuple):
    received: list[tuple[str, Frame]]
    """Each frame, with its sender."""
    opened: list[tuple[str, list[int]]]
    """Each label, with the field elements opened under it."""


def read_record(folder: Path) -> Transcript:
    record = Transcript([], [])
    with (folder / RECORD_NAME).open("rb") as file:
        for kind, name, content in msgpack.Unpacker(file, max_buffer_size=0):
            if kind == "received":
                record.received.append((name, decode_frame(content)))
            else:
                record.opened.append((name, [int(value) for value in content]))
    return record


def main() -> None:
    from parties.compute.server import serve

    with Path(sys.argv[1]).with_name(RECORD_NAME).open("ab", buffering=0) as file:

        class RecordingNetwork(JobNetwork):
            def opened(self, label: str, values: Array) -> None:
                file.write(msgpack.packb(("opened", label, [str(value) for value in as_integers(values).ravel()])))
                super().opened(label, values)

        class RecordingJobs(PartyJobs):
            network_type = RecordingNetwork

            def received(self, link: MemberLink, frame: Frame) -> None:
                file.write(msgpack.packb(("received", link.member, frame.encode())))
                super().received(link, frame)

        daemon.main(functools.partial(serve, jobs_type=RecordingJobs))


if __name__ == "__main__":
    main()
