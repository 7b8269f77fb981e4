"""The operating system process behind a `dw` command: its signals, logs, hash seed and children.

`dw worker` runs a `WorkerSpec` in its own process, or in the `ChildWorker` processes of a
`Supervisor`. `dw dev` runs one under a `Reloader`. This package is separate from `driftway.worker`
because a command needs it before importing the engine, and most commands never import the engine.
"""
