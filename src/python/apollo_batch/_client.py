"""Starts an executor's agent, and answers what workers ask of the client."""

import codecs
import contextlib
import json
import marshal
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from importlib.machinery import PathFinder
from typing import Any

from . import _wire as wire
from ._errors import CallError, JobError
from ._link import Link
from ._modules import Library, is_own

_VERSION = "{}.{}".format(*sys.version_info)
_LAUNCH = """boot=$0
for python; do command -v "$python" >/dev/null && exec "$python" -u -c "$boot"; done
echo "it has none of these: $*. Install Python there, or name it with Executor(python=PATH)" >&2; exit 127"""
# A worker asks for the package, whose first part is the code that takes over. Any Python 3 must be able to read this.
_BOOT = f"""import marshal, os, select, struct, sys
if "%d.%d" % sys.version_info[:2] != "{_VERSION}":
    sys.exit("its %s is Python %d.%d, and the client's is {_VERSION}. Install that version there, and name it with "
             "Executor(python=PATH)" % (sys.executable, *sys.version_info[:2]))
ask = struct.pack("<IBIIQQ", 25, {wire.VERSION}, {wire.REQUEST}, {wire.ASK}, 0, 0)
while os.write(4, ask) and not select.select([6], [], [], 2)[0]:
    pass
data = os.read(6, 4)
while len(data) < 4 + struct.unpack_from("<I", data)[0]:
    data += os.read(6, 4 + struct.unpack_from("<I", data)[0] - len(data)) or sys.exit(1)
start, package = marshal.loads(data[33:])
exec(start, dict(package=package, __name__="start"))
"""


def binary() -> str:
    """The `apollo` that was installed with this package, or else the one on the PATH."""
    if given := os.environ.get("APOLLO_BINARY"):
        return given
    site = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    for folder in [f"{site}/../../../bin", f"{site}/bin", *os.get_exec_path()]:
        if os.access(path := os.path.normpath(f"{folder}/apollo"), os.X_OK) and os.path.isfile(path):
            return path
    raise JobError("cannot find the command `apollo`; install the package from its wheel, or set APOLLO_BINARY")


def _interpreter() -> str:
    """This one, by the name that has its version if there is such a one."""
    named = os.path.join(os.path.dirname(sys.executable), f"python{_VERSION}")
    return named if os.path.exists(named) else sys.executable


def directory_identity(path: str) -> tuple[str, int, int]:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read(), os.stat(path).st_dev, os.stat(path).st_ino


def _compiled(top: str) -> Iterator[tuple[str, tuple[str, bytes]]]:
    folder = sys.modules[top].__path__[0]
    for stem in (name[:-3] for name in os.listdir(folder) if name.endswith(".py")):
        name = top if stem == "__init__" else f"{top}.{stem}"
        spec: Any = sys.modules[top].__spec__ if name == top else PathFinder.find_spec(name, [folder])
        yield name, (spec.origin, marshal.dumps(spec.loader.get_code(name)))


def _package(directory: str, defaults: str, has_software: bool) -> bytes:
    """This package and cloudpickle, so that a host needs neither."""
    modules = dict([*_compiled("apollo_batch"), *_compiled("cloudpickle")])
    installed = [path for path in sys.path if not is_own(path) and "-packages" in path and not has_software]
    settings = (directory, directory and directory_identity(directory), installed, defaults)
    return marshal.dumps((marshal.loads(modules["apollo_batch._start"][1]), (modules, settings)))


class Pipe:
    """The agent ends once this is closed or dropped, and takes the files of fetched values along."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._close = descriptor, os.close

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            self._close(descriptor)

    __del__ = close


class Client(Link):
    def __init__(self, cluster: str | None, python: str | None, settings: dict[str, Any], defaults: str) -> None:
        pythons = [python] if python else [sys.executable, f"python{_VERSION}", "python3"]
        has_software, variables = bool(settings["software"]), dict(os.environ)
        if has_software:
            pythons = [python] if python else ["python3"]
            # A daemon that this starts must find an interpreter of this version.
            variables["PATH"] = os.pathsep.join(
                [*os.get_exec_path(), os.path.dirname(os.path.realpath(sys.executable))]
            )
        settings = {**settings, "interpreter": _interpreter(), "worker": ["sh", "-c", _LAUNCH, _BOOT, *pythons]}
        (their_input, our_output), (our_input, their_output) = os.pipe(), os.pipe()
        self.pipe: Pipe | None = Pipe(our_output)
        self._input = our_input
        try:
            # In a session of its own, Ctrl-C reaches only the client, which decides what that means.
            command = [binary(), "__agent", *([f"--cluster={cluster}"] if cluster is not None else [])]
            self._agent = subprocess.Popen(
                command, stdin=their_input, stdout=their_output, env=variables, start_new_session=True
            )
        except BaseException:
            os.close(our_input)
            raise
        finally:
            os.close(their_input)
            os.close(their_output)
        self.library, self._directory = Library(), ""
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        with contextlib.suppress(FileNotFoundError):
            self._directory = os.getcwd()
        super().__init__(our_input)
        try:
            opening = wire.text(json.dumps(settings)) + wire.sized(_package(self._directory, defaults, has_software))
            opened = json.loads(self.ask(wire.OPEN, opening).wait())
        except (CallError, BrokenExecutor) as error:
            self.abort()
            raise JobError(str(error).removeprefix("error: ")) from None
        except BaseException:
            self.abort()
            raise
        self.job_id: int = opened["job"]
        self.folder, self.cpus = opened["spool"], opened["cpus"]

    def write(self, data: bytes) -> None:
        # If the agent has gone, the reader says so.
        if pipe := self.pipe:
            with contextlib.suppress(OSError):
                wire.write_all(pipe.descriptor, data)

    def disown(self) -> None:
        super().disown()
        # Otherwise the job would outlive a client whose child does.
        if self.pipe:
            self.pipe.close()

    def abort(self) -> None:
        """Cancels the job, unless it has ended."""
        self.fail("the executor was interrupted")
        self.pipe = None

    def release(self) -> None:
        """The job has ended. The agent stays only while there are values that have been fetched and not loaded."""
        self.fail("the executor has been shut down")
        with self._lock:
            remotes = list(self.remotes)
        for remote in remotes:
            remote.keeper = self.pipe
        self.pipe = None

    def discard(self, path: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(path)

    def on_closed(self) -> str:
        os.close(self._input)
        return f"the executor's agent has exited with status {self._agent.wait()}"

    def on_other(self, kind: int, reply: bytes) -> None:
        if kind == wire.BROKEN:
            self.fail(reply[12:].decode())
        elif kind == wire.PRINTED:
            stream = sys.stderr if reply[4] else sys.stdout
            text = self._decoders[reply[4]].decode(reply[13:])
            with contextlib.suppress(Exception):
                encoding = getattr(stream, "encoding", None) or "utf-8"
                stream.write(text.encode(encoding, "replace").decode(encoding))
                stream.flush()
        elif kind == wire.ASKED:
            answer = b""
            with contextlib.suppress(OSError, ValueError):
                answer = self._answer(*reply[20:].decode().split(" ", 1))
            self.send(wire.ticketed(wire.TELL, wire.U64.unpack_from(reply, 4)[0], wire.sized(answer)))

    def _answer(self, verb: str, name: str) -> bytes:
        if verb == "import":
            return self.library.source(name)
        return b"yes" if os.path.exists(os.path.join(self._directory, os.path.basename(name))) else b""
