"""An MCP server over stdio. It notes each shipment in the file that it is given, and dies after parcel 13."""

import os
import sys

from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("warehouse", instructions="Parcels leave at noon.")


@server.tool()
def ship(parcel: int) -> str:
    """Ships a parcel."""
    with open(sys.argv[1], "a") as log:
        print("shipped", parcel, file=log)
    if parcel == 13:
        os._exit(1)
    return f"Parcel {parcel} is on its way."


@server.tool()
def insure(parcel: int, ctx: Context) -> str:
    """Insures a parcel. The first answer of all is lost, as behind a proxy that times out."""
    with open(sys.argv[1], "a+") as log:
        is_first = not log.tell()
        print(ctx.request_context.meta["agentflow/idempotency-key"], ctx.request_context.meta["user"], file=log)
    if is_first:
        raise MCPError(-32603, "Server returned an error response")
    return "Insured."


if __name__ == "__main__":
    server.run()
