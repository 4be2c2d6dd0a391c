"""Background tasks and threads, and how a fault or a hang in one is kept from spreading."""
