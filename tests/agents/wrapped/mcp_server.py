"""An MCP server over stdio. It notes each shipment in the file that it is given, and dies after parcel 13."""

import os
import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("warehouse", instructions="Parcels leave at noon.")


@server.tool()
def ship(parcel: int) -> str:
    """Ships a parcel."""
    with open(sys.argv[1], "a") as log:
        print("shipped", parcel, file=log)
    if parcel == 13:
        os._exit(1)
    return f"Parcel {parcel} is on its way."


if __name__ == "__main__":
    server.run()
