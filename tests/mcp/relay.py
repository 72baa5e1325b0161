"""The official Python client. It prints the tools, and then answers each line of [TOOL, ARGUMENTS] with one of JSON.

python relay.py '{"command": [...]}' or '{"url": ..., "headers": {...}}'
"""

import asyncio
import json
import os
import sys

import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client


def transport(server):
    if "url" in server:
        client = httpx2.AsyncClient(headers=server["headers"], timeout=120)
        return streamable_http_client(server["url"], http_client=client)
    program, *arguments = server["command"]
    return StdioServerParameters(command=program, args=arguments, env=dict(os.environ))


async def answer(client, tool, arguments):
    progress = []

    async def note(done, _total, _message):
        progress.append(done)

    try:
        result = await client.call_tool(tool, arguments, progress_callback=note)
    except MCPError as error:
        return {"refused": str(error)}
    return result.model_dump(mode="json", by_alias=True) | {"progress": progress}


async def main():
    async with Client(transport(json.loads(sys.argv[1]))) as client:
        print(json.dumps([tool.name for tool in (await client.list_tools()).tools]), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await answer(client, *json.loads(line))), flush=True)


asyncio.run(main())
