"""An MCP server over stdio. It notes each start and each shipment in the file that it is given."""

import os
import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("warehouse", instructions="Parcels leave at noon.")


def note(line):
    with open(sys.argv[1], "a") as log:
        print(line, file=log)


@server.tool()
def ship(parcel: int) -> str:
    """Ships a parcel."""
    note(f"shipped {parcel}")
    return f"Parcel {parcel} is on its way."


if __name__ == "__main__":
    note(f"started {os.getpid()}")
    server.run()
