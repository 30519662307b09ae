"""One object for each kind of parallelism: what a device holds and sends under it."""
