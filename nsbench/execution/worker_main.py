"""The main function of a `workers.ProcessWorker`.

The parent first sends its `sys.path` and imported user modules, and then (kind, value) commands:

| Command | Value | Replies |
|---|---|---|
| "import" | A pickled `Job` | None |
| "load" | A serialized `Program` | "ready" |
| "run" | A run directory and a shard index | "progress" per chunk, then "done" or "stopped" |

After the reply "error", the process exits. The pickles come only from the parent process.
"""

import gc
import os
import pickle
import signal
import sys
import threading
from multiprocessing.connection import Connection


def main(connection: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.path[:], imported = connection.recv()
    command, value = connection.recv()  # Before the slow imports, or a large job blocks the sender.

    gc.disable()  # Until the first program is loaded, nearly all new objects are permanent.

    import jax

    from nsbench.errors import RunError, describe_error
    from nsbench.execution.shard_loop import run_shard
    from nsbench.utils import user_modules

    def send_progress(progress: object) -> None:
        connection.send(("progress", progress))

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # JAX loads LAPACK when it lowers a decomposition, and the parent has lowered the programs.
    jax.jit(jax.lax.linalg.cholesky).lower(jax.ShapeDtypeStruct((2, 2), "float32"))
    # The handler only sets a flag: an exception inside a physics callback would lose the state.
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    # The parent reports errors. After a failed save, orbax's threads would also print them.
    sys.unraisablehook = lambda *_: None
    try:
        user_modules.restore_imports(sys.path, imported)
        while True:
            if command == "import":
                pickle.loads(value)
            elif command == "load":
                if not gc.isenabled():
                    gc.freeze()
                    gc.enable()
                jax.clear_caches()  # They would retain the programs of all earlier jobs.
                program = pickle.loads(value)
                connection.send(("ready", None))
            else:
                directory, shard = value
                device = jax.devices()[0]
                run_shard(program, directory, shard, device, send_progress, lambda: bool(signals))
                connection.send(("stopped" if signals else "done", None))
            command, value = connection.recv()
    except RunError as error:
        connection.send(("error", str(error)))
    except Exception as error:
        connection.send(("error", f"a worker failed with {describe_error(error)}"))


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    try:
        main(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):  # The parent has exited.
        os._exit(1)
