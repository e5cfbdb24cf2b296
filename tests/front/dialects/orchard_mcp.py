"""An MCP server on standard input and output, with one tool."""

import json
import sys

TOOL = {
    "name": "count_quinces",
    "description": "Count the quinces in the orchard.",
    "inputSchema": {"type": "object", "properties": {}},
    "annotations": {"readOnlyHint": True},
}
SERVER = {"capabilities": {"tools": {}}, "serverInfo": {"name": "orchard", "version": "1"}}
RESULTS = {
    "initialize": {"protocolVersion": "2025-06-18", **SERVER},
    "tools/list": {"tools": [TOOL]},
    "tools/call": {"content": [{"type": "text", "text": "Seven quinces."}]},
}

for message in map(json.loads, sys.stdin):
    if "id" in message:
        result = RESULTS.get(message["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "No such method"}}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
