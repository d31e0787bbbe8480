"""A real Dask scheduler and worker processes, on loopback and with TLS. A test can make a worker die or fail."""

import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

from protocols.consortium.identity import Identity
from smpc._processes import free_addresses

SECRET = "a value from the data"


class Cluster:
    def __init__(self, folder):
        self.folder, self.address = folder, f"tls://{free_addresses(1)[0]}"
        identity = Identity.generate("cluster")
        (pem := folder / "cluster.pem").write_text(identity.signing_key + identity.certificate)
        self.settings = {"scheduler": self.address} | dict.fromkeys(("ca_file", "certificate", "key"), str(pem))
        self.scheduler, self.workers = self.start("scheduler"), [self.start("worker"), self.start("worker")]

    def start(self, role):
        with (self.folder / "cluster.log").open("a") as log:
            command = [sys.executable, "-m", __name__, role, self.address, self.folder]
            return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stderr=log)

    def client(self):
        import distributed

        return distributed.Client(self.address, timeout=120, security=_security(self.folder), set_as_default=False)

    def arm(self, fault):
        """The next worker to run a pass of a model suffers it: "die" or "raise"."""
        (self.folder / fault).touch()

    def close(self):
        for process in (*self.workers, self.scheduler):
            with process:
                process.kill()


def _security(folder):
    import distributed

    pem = str(folder / "cluster.pem")
    files = {f"tls_{role}_cert": pem for role in ("client", "scheduler", "worker")}
    return distributed.Security(require_encryption=True, tls_ca_file=pem, **files)


def _make_faulty(folder):
    from distributed.protocol.pickle import dumps

    from parties.site.data import partition

    def struck(fault):
        with contextlib.suppress(FileNotFoundError):
            (folder / fault).unlink()
            return True

    def faulty(loaded, digest, function, *rest, apply=partition.apply):
        if b"protocols.models" in dumps(function):  # a model's pass, however deeply it is wrapped
            if struck("die"):
                os._exit(1)
            if struck("raise"):
                raise ValueError(SECRET)
        return apply(loaded, digest, function, *rest)

    partition.apply = faulty


async def _serve(role, address, folder):
    import distributed

    common = {"security": _security(folder), "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    common |= {"protocol": "tls", "host": "127.0.0.1", "local_directory": folder}
    if role == "scheduler":
        member = distributed.Scheduler(port=int(address.rpartition(":")[2]), **common)
    else:
        _make_faulty(folder)
        member = distributed.Worker(address, nthreads=1, **common)
    async with member:
        await asyncio.to_thread(sys.stdin.read)  # ends with the test's process
        os._exit(0)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], sys.argv[2], Path(sys.argv[3])))
