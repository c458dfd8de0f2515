"""Runs `torchrun` on a free port of 127.0.0.1. By default its store binds to every address."""

import socket
import sys

from torch.distributed import TCPStore, run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # torchrun's store is also multi-tenant, so it reuses this server.
    store = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
