"""A real MCP server with paged tools: `mcp_server.py [PORT]`. It misbehaves as the file `mcp-mode` says."""

import base64
import os
import sys
import time
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server

NUMBER = {"type": "integer"}
PAGES = [
    types.Tool(name="unused", input_schema={"type": "object"}),
    types.Tool(
        name="add", description="Add.", input_schema={"type": "object", "properties": {"a": NUMBER, "b": NUMBER}}
    ),
]
COUNTED = []
if "MORE_TOOLS" in os.environ:
    PAGES += [types.Tool(name=name, input_schema={"type": "object"}) for name in ("read", "fail", "count")]


def mode():
    try:
        return Path("mcp-mode").read_text()
    except FileNotFoundError:
        return ""


async def list_tools(context, parameters):
    page = int(parameters.cursor) if parameters and parameters.cursor else 0
    return types.ListToolsResult(tools=PAGES[1:] if page else PAGES[:1], next_cursor=None if page else "1")


async def call_tool(context, parameters):
    with open("mcp-calls", "a") as log:
        log.write(".")
    if "PASS_PHRASE" in os.environ and len(sys.argv) == 1:
        Path("mcp-saw-the-variable").touch()
    if mode() == "stuck once":
        Path("mcp-mode").unlink()
        await anyio.sleep(999)
    misbehave_on_stdio()
    if answer := unusual(parameters.name):
        return types.CallToolResult(content=[answer])
    total = parameters.arguments["a"] + parameters.arguments["b"]
    text = types.TextContent(type="text", text=str(total) if total >= 0 else "no negative sums")
    if Path("mcp-picture").exists():
        data = base64.b64encode(Path("mcp-picture").read_bytes()).decode()
        return types.CallToolResult(content=[text, types.ImageContent(type="image", data=data, mime_type="image/png")])
    return types.CallToolResult(content=[text], is_error=total < 0)


def unusual(name):
    if name == "fail":
        raise MCPError(-32603, "no such repository")
    if name == "count":
        COUNTED.append(1)
        return types.TextContent(type="text", text=str(len(COUNTED)))
    resource = types.TextResourceContents(uri="repo://a.txt", text="The file's text.")
    return types.EmbeddedResource(type="resource", resource=resource) if name == "read" else None


def misbehave_on_stdio():
    if mode() == "dead" and len(sys.argv) == 1:
        print("out of luck", file=sys.stderr, flush=True)
        os._exit(1)
    while mode() and len(sys.argv) == 1:  # this blocks the whole server
        os.write(WIRE, {"silent": b"", "trickling": b" ", "rubbish": b"<html>\n"}.get(mode(), b""))
        time.sleep(0.2)


async def over_http(scope, receive, send):
    if scope["type"] == "http":
        if (b"authorization", b"Bearer open-sesame") not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401})
            return await send({"type": "http.response.body"})
        if (how := mode()) in ("silent", "trickling", "rubbish"):
            if how != "silent":
                await send(
                    {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]}
                )
            while how != "rubbish":
                await anyio.sleep(0.2)
                if how == "trickling":
                    await send({"type": "http.response.body", "body": b" ", "more_body": True})
            return await send({"type": "http.response.body", "body": b"<html>"})
    return await application(scope, receive, send)


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


server, WIRE = Server("sums", on_list_tools=list_tools, on_call_tool=call_tool), os.dup(1)
if len(sys.argv) > 1:
    application = server.streamable_http_app()
    uvicorn.run(over_http, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
else:
    if mode() == "dead":
        misbehave_on_stdio()
    anyio.run(over_stdio)
