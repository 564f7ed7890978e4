"""torchrun, with its store bound to loopback: python loopback_torchrun.py NODE PORT COMMAND...

torchrun's own server would listen on every interface. It shares one that its process already has on that port.
"""

import socket
import sys

from torch.distributed import TCPStore, run

node, port, *command = sys.argv[1:]
if node == "0":
    listener = socket.create_server(("127.0.0.1", int(port))).detach()
    store = TCPStore("127.0.0.1", int(port), is_master=True, multi_tenant=True, master_listen_fd=listener)
machines = ["--nnodes", "2", "--node-rank", node, "--nproc-per-node", "1"]
run.main([*machines, "--master-addr", "127.0.0.1", "--master-port", port, "--no-python", *command])
